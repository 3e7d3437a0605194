"""Workers and schedulers that die under an outside trainer."""

import os
import signal
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from itertools import islice

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
from distributed.comm import tcp

import gpu_shuffle as gs
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.cluster.client import ClusterClient
from gpu_shuffle.engines.cluster.messages import PLUGIN, LostError
from gpu_shuffle.engines.cluster.worker.shard import Shard
from gpu_shuffle.sources.parquet.row_groups import RowGroup
from tests.engines.cluster import cases, support
from tests.support import data

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SCHEDULER = """
import asyncio, distributed
async def serve():
    async with distributed.Scheduler(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0") as s:
        async with distributed.Worker(s.address, host="127.0.0.1", nthreads=1, memory_limit=None):
            print(s.address, flush=True)
            await s.finished()
asyncio.run(serve())
"""


@pytest.fixture(scope="module")
def _doomed():
    # That long after a death the cluster closes the nanny, should its worker happen to be down again.
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}), support.local_cluster(2) as client:
        yield client


@pytest.fixture
def client(_doomed):
    """Its nannies replace the workers that a test kills."""
    _doomed.wait_for_workers(2, timeout=support.PATIENCE)
    yield _doomed
    support.wait_until_empty(_doomed)


def patience(time):
    return dask.config.set({"distributed.comm.timeouts.connect": time})


def kill_a_holder(client):
    """Kill the worker that holds the most."""
    worker = max(support.held(client).items(), key=lambda item: sum(item[1].values()))[0]
    os.kill(client.run(os.getpid, workers=[worker])[worker], signal.SIGKILL)
    return worker


@contextmanager
def scheduler_process():
    with subprocess.Popen([sys.executable, "-c", SCHEDULER], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.mark.parametrize("kind", ["parquet", "table", "dask"])
def test_killing_a_worker_costs_no_rows(client, tmp_path, kind):
    frame = pd.DataFrame({"key": np.arange(4000), "word": [f"w{i}" for i in range(4000)]})
    expected = cases.epochs(frame, gs.Resident(), count=2)
    sources = {"parquet": data.write(tmp_path, frame, files=6), "table": frame, "dask": dd.from_pandas(frame, 6)}
    with client.as_current():
        loader = gs.Loader(sources[kind], 32, engine=gs.Cluster(client, num_reducers=12), device="cpu")
    with loader:
        batches = iter(loader)
        begun = list(islice(batches, 20))
        kill_a_holder(client)
        assert [data.exact([*begun, *batches]), data.exact(list(loader))] == expected


def _die_in_the_third_answer(dask_worker, when):
    answers, take, write = [], Shard.take, tcp.TCP.write

    def taking(self, *arguments):
        answers.append(None)
        if len(answers) == 3 and when == "gathering":
            os.kill(os.getpid(), signal.SIGKILL)
        return take(self, *arguments)

    async def writing(self, message, **options):
        if len(answers) >= 3 and isinstance(message, dict) and "items" in message:
            await self.stream.write(struct.pack("Q", 1 << 20) + bytes(1000))  # The start of a longer message.
            os.kill(os.getpid(), signal.SIGKILL)
        return await write(self, message, **options)

    Shard.take, tcp.TCP.write = taking, writing


@pytest.mark.parametrize(
    ("when", "order", "room"), [("gathering", gs.Shuffle(), 10**9), ("sending", gs.Stratified("small"), 0)]
)
def test_a_worker_killed_while_it_answers_costs_no_rows(client, tmp_path, when, order, room):
    source, options = (
        data.write(tmp_path, data.mixed_table(2000), files=6),
        {"order": order, "columns": ["key", "word"]},
    )
    doomed = min(client.nthreads())
    client.run(_die_in_the_third_answer, when=when, workers=[doomed])
    with support.with_room(client, on_host=room):
        found = cases.epochs(source, gs.Cluster(client, num_reducers=8), **options)
    assert found == cases.epochs(source, gs.Resident(), **options)
    assert doomed not in client.nthreads()


@pytest.mark.parametrize("how", ["moved", "no plugin"])
def test_a_shard_that_is_gone_though_dask_holds_its_key_is_loaded_again(client, tmp_path, how):
    source = data.keys(tmp_path, 2000, files=4)
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(gs.Loader(source, 32, engine=gs.Cluster(client), rank=r, world_size=2, device="cpu"))
            for r in range(2)
        ]
        assert sorted(key for rank in ranks for key in data.columns(rank)["key"]) == list(range(2000))
        one, other = sorted(client.nthreads())
        if how == "moved":  # As by `rebalance`, or when a worker is about to retire.
            (key,) = (key for key in client.has_what()[one] if key.startswith("gpu_shuffle_shard"))
            client.sync(client.scheduler.replicate, keys=[key], n=1, workers=[other])
            client.local.sync(client.local.scheduler.delete_worker_data, one, [key], "test")
        else:
            client.sync(getattr(client.rpc(one), "plugin-remove"), name=PLUGIN)
        support.wait_until(lambda: sorted(map(bool, support.shard_bytes(client))) == [False, True])
        for _ in range(2):
            assert sorted(key for rank in ranks for key in data.columns(rank)["key"]) == list(range(2000))
        assert support.on_shards(client, lambda _: 1) == [[1], [1]]  # The ranks share the new one too.


def test_a_frame_that_comes_out_differently_after_a_loss_is_an_error(client, tmp_path):
    frame = dd.from_map(lambda _: pd.DataFrame({"x": np.random.default_rng().random(99)}), range(4), meta={"x": float})
    with client.as_current():
        loader = gs.Loader(frame, 32, engine=gs.Cluster(client), device="cpu")
    with loader:
        dead = kill_a_holder(client)
        support.wait_until(lambda: dead not in client.nthreads())
        with pytest.raises(RuntimeError, match=r"came out differently.*to_parquet"):
            list(loader)
    client.wait_for_workers(2, timeout=support.PATIENCE)
    frame.to_parquet(tmp_path, write_index=False)
    with gs.Loader(tmp_path, 32, engine=gs.Cluster(client), device="cpu") as loader:
        loader.start()
        kill_a_holder(client)
        assert sorted(data.columns(loader)["x"]) == sorted(pd.read_parquet(tmp_path)["x"])


def test_a_partition_that_cannot_be_computed_again_is_an_error(client):
    parts = [client.scatter(pd.DataFrame({"x": np.arange(99)}), [one], hash=False) for one in client.nthreads()]
    with client.as_current():
        loader = gs.Loader(dd.from_delayed(parts, meta={"x": int}), 32, engine=gs.Cluster(client), device="cpu")
    del parts
    with loader:
        dead = kill_a_holder(client)
        support.wait_until(lambda: dead not in client.nthreads())
        with pytest.raises(RuntimeError, match=r"could not compute it again.*to_parquet"):
            list(loader)


def _die_once_the_other_has_loaded(self, *_):
    time.sleep(3)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_loss_while_loading_costs_only_that_workers_shard(client, tmp_path):
    source, (doomed, survivor) = data.keys(tmp_path, 4000, files=6), sorted(client.nthreads())
    cases.epochs(source, gs.Cluster(client))  # Their imports would outlast the doomed worker.
    support.wait_until_empty(client)
    client.run(support._count_decodes, workers=[survivor])
    client.run(setattr, RowGroup, "read_stored", _die_once_the_other_has_loaded, workers=[doomed])
    assert cases.epochs(source, gs.Cluster(client)) == cases.epochs(source, gs.Resident())
    assert set(client.run(support._decodes, workers=[survivor])[survivor].values()) == {1}
    client.run(support._stop_counting, workers=[survivor])


def test_survivors_take_over_and_an_empty_cluster_is_an_error(tmp_path):
    source = data.keys(tmp_path, 4000, files=6)
    expected = cases.epochs(source, gs.Resident(), count=2)
    with (
        support.local_cluster(2) as client,
        gs.Loader(source, 32, engine=gs.Cluster(client, num_reducers=8), device="cpu") as loader,
    ):
        assert data.exact(list(loader)) == expected[0]
        client.local.scale(1)
        support.wait_until(lambda: len(client.nthreads()) == 1)
        assert data.exact(list(loader)) == expected[1]
        client.local.scale(0)
        support.wait_until(lambda: not client.nthreads())
        with patience("5s"), pytest.raises(RuntimeError, match="no workers for 5 s"):
            list(loader)
        client.local.scale(1)
        client.wait_for_workers(1, timeout=support.PATIENCE)
        loader.set_epoch(0)
        assert data.exact(list(loader)) == expected[0]


@pytest.mark.parametrize(("blow", "message"), [(signal.SIGKILL, "scheduler at"), (signal.SIGSTOP, "not answered")])
def test_losing_the_scheduler_is_an_error_and_another_resumes(client, tmp_path, blow, message):
    source = data.keys(tmp_path, 4000, files=2)
    with (
        scheduler_process() as (process, address),
        distributed.Client(address, set_as_default=False) as doomed,
        gs.Loader(source, 32, engine=gs.Cluster(doomed, num_reducers=20), device="cpu") as loader,
    ):
        batches = iter(loader)
        given = [next(batches)]
        process.send_signal(blow)
        with patience("2s"), pytest.raises(ConnectionError, match=message):
            given.extend(batches)
        process.kill()
        state = loader.state_dict()
    with gs.Loader(source, 32, engine=gs.Cluster(client), device="cpu") as loader:
        loader.load_state_dict(state)
        assert [data.exact([*given, *loader])] == cases.epochs(source, gs.Resident(), count=1)


def test_any_error_from_a_call_to_a_worker_that_has_left_counts_as_a_loss(client):
    async def fail():
        raise KeyError("as the scheduler does when a worker leaves during a scatter")

    link = ClusterClient(client)
    with pytest.raises(KeyError):
        link.call(fail, link.workers(Stop()), Stop())
    with pytest.raises(LostError, match="left the cluster"):
        link.call(fail, ["tcp://127.0.0.1:1"], Stop())
