"""Workers and schedulers that die under an outside trainer."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import islice

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest

import gpu_shuffle as gs
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.cluster.client import ClusterClient, LostError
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
    with support.local_cluster(2) as client:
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
