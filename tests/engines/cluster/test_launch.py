"""Training inside the workers."""

import os
import socket
import threading
import time
import traceback
from contextlib import suppress
from itertools import islice

import distributed
import psutil
import pytest
import torch
import torch.distributed as dist

import gpu_shuffle as gs
from gpu_shuffle.engines.cluster.launch import rank
from tests.engines.cluster import cases, support
from tests.support import data

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def train(source):
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.2), []
    with gs.Loader(source, 16, engine=gs.Cluster(), device="cpu") as loader:
        for _ in range(2):
            for batch in loader:
                x = batch["key"][:, None] / 1000
                optimizer.zero_grad()
                (model(x) - (3 * x + 1)).square().mean().backward()
                optimizer.step()
                seen += batch["key"].tolist()
    return [parameter.item() for parameter in model.parameters()], seen


def run_on(source, state, steps):
    """This rank's next batches, and the state after them."""
    with gs.Loader(source, 8, engine=gs.Cluster(num_reducers=4), device="cpu") as loader:
        loader.load_state_dict(state)
        return data.batches(islice(loader, steps)), loader.state_dict()


def count_rows(source):
    with gs.Loader(source, 5000, engine=gs.Cluster(), device="cpu") as loader:
        rows = sum(len(batch["key"]) for _ in range(3) for batch in loader)
        dist.barrier()
    return rows


def describe(greeting):
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total)
    listening = {one.laddr.ip for one in psutil.Process().net_connections() if one.status == psutil.CONN_LISTEN}
    variables = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    return greeting, distributed.get_worker().address, total.item(), variables, listening


def fail_in_rank_one(source, others):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    loader = gs.Loader(source, 4, engine=gs.Cluster(), device="cpu")
    next(iter(loader))
    dist.barrier()
    if dist.get_rank() == 1:
        raise FloatingPointError("The loss is NaN.")
    while True:
        if others == "in a collective":
            model(torch.ones(1)).backward()
        else:
            data.batches(loader)


def hang_or_fail():
    dist.barrier()
    if dist.get_rank() == 0:
        time.sleep(3600)
    time.sleep(2)  # For rank 0 to get where no exception can reach it.
    raise FloatingPointError


def die_in_rank_one():
    if dist.get_rank() == 1:
        os._exit(1)
    dist.barrier()


def test_ranks_form_a_group_on_loopback_and_leave_it(client):
    workers = sorted(client.nthreads())
    for _ in range(2):
        assert gs.launch(client, describe, "hello") == [
            ("hello", worker, 3, [str(rank), "2", str(rank)], {"127.0.0.1"}) for rank, worker in enumerate(workers)
        ]
    assert not any(client.run(lambda: "RANK" in os.environ or dist.is_initialized()).values())


def test_an_address_will_do(client):
    assert gs.launch(client.scheduler.address, dist.get_rank) == [0, 1]


def test_any_number_of_workers_equals_resident_and_resumes_from_another(tmp_path):
    folder, keys = cases.write_sources(tmp_path), data.keys(tmp_path / "keys", 1000, files=6)
    with gs.Loader(keys, 5, engine=gs.Buckets(), device="cpu") as loader:
        expected = data.columns(loader)["key"]
        loader.set_epoch(0)
        seen, state = data.columns(islice(loader, 3))["key"], loader.state_dict()
    with support.local_cluster(1) as client:
        for workers in (1, 2, 3, 4):
            client.local.scale(workers)
            client.wait_for_workers(workers, timeout=support.PATIENCE)
            assert gs.launch(client, cases.differing, folder) == [[]] * workers
            batches, states = zip(*gs.launch(client, run_on, keys, state, 9), strict=True)
            seen += [key for step in zip(*batches, strict=True) for batch in step for key in batch]
            state = states[0]
            assert states == (state,) * workers
    with gs.Loader(keys, 11, engine=gs.Resident(), device="cpu") as loader:
        loader.load_state_dict(state)
        assert seen + data.columns(loader)["key"] == expected


def test_ddp_ends_with_the_same_weights_and_decodes_once(client, tmp_path):
    source = data.keys(tmp_path, 1001, files=2, row_group_size=100)
    with support.counting_decodes(client) as decodes:
        (weights, seen), (other_weights, other_seen) = gs.launch(client, train, source)
        assert list(decodes().values()) == [1] * 11
    assert weights == other_weights
    assert weights == pytest.approx([3, 1], abs=0.7)
    assert sorted(seen + other_seen) == sorted(2 * list(range(1001)))


def test_no_rows_pass_through_the_scheduler_or_the_caller(client, tmp_path):
    source = data.write(tmp_path, support.wide_table(100_000), files=4)
    gs.launch(client, dist.barrier)  # Heartbeats count too, so importing torch is done first.
    with support.counting_traffic(client) as received:
        assert gs.launch(client, count_rows, source) == [150_000, 150_000]
    assert 0 < sum(received.values()) < 8e6  # The rows are 26 MB an epoch.


@pytest.mark.parametrize("others", ["in a collective", "in a loop"])
def test_one_failure_stops_all_and_reaches_the_caller(client, tmp_path, others):
    workers = client.nthreads()
    with pytest.raises(FloatingPointError, match="The loss is NaN") as caught:
        gs.launch(client, fail_in_rank_one, data.keys(tmp_path, 400, files=2), others)
    shown = "".join(traceback.format_exception(caught.value))
    assert "in fail_in_rank_one" in shown
    assert "Raised in rank 1" in shown
    assert gs.launch(client, dist.get_world_size) == [2, 2]
    assert client.nthreads() == workers


def test_a_workers_first_use_of_ddp_does_not_keep_the_group(tmp_path):
    with support.local_cluster(2) as client:
        workers = client.nthreads()
        with pytest.raises(FloatingPointError):
            gs.launch(client, fail_in_rank_one, data.keys(tmp_path, 400, files=2), "in a collective")
        assert client.nthreads() == workers


def test_exiting_is_an_error_and_spares_the_worker(client):
    def leave():
        raise SystemExit(3)

    with pytest.raises(RuntimeError, match=r"SystemExit\(3\)"):
        gs.launch(client, leave)


def test_a_second_launch_is_refused_while_one_runs(client):
    def nested():
        with pytest.raises(RuntimeError, match="in a torch process group already"):
            gs.launch(None, print)
        dist.barrier()
        return dist.get_rank()

    assert gs.launch(client, nested) == [0, 1]


def test_a_stuck_rank_is_restarted_and_a_dead_one_is_named():
    with support.local_cluster(2) as client:
        stuck, other = sorted(client.nthreads())
        with pytest.raises(FloatingPointError):
            gs.launch(client, hang_or_fail)
        client.wait_for_workers(2, timeout=support.PATIENCE)
        assert (stuck in client.nthreads(), other in client.nthreads()) == (False, True)
        with pytest.raises(RuntimeError, match="Rank 1 was lost"):
            gs.launch(client, die_in_rank_one)
        client.wait_for_workers(2, timeout=support.PATIENCE)
        assert gs.launch(client, dist.get_rank) == [0, 1]
        support.wait_until_empty(client)


def test_a_rank_that_is_starting_threads_gets_the_interruption_itself():
    def start_threads(begun):
        with suppress(rank._Stopped):
            begun.set()
            while True:
                threading.Thread(daemon=True).start()

    for turn in range(300):
        begun = threading.Event()
        thread = threading.Thread(target=start_threads, args=[begun], daemon=True)
        thread.start()
        begun.wait()
        time.sleep(turn % 3 / 1000)
        rank._raise_in(thread.ident, rank._Stopped)
        thread.join(5)
        assert not thread.is_alive(), turn


def test_a_worker_in_the_first_ranks_process_does_not_lose_its_listener():
    threads = distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", **support.LOOPBACK)
    with support.connected(threads) as sharing:
        address = sharing.submit(rank.register, "launch", True).result().store_address
        sharing.submit(rank.register, "launch", False).result()
        socket.create_connection(address).close()
        sharing.run(rank.stop, "launch")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
