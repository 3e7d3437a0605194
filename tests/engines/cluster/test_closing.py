"""A loader that is closed at an awkward moment leaves no error in anybody's log."""

import asyncio
import logging
import threading

import pytest

import gpu_shuffle as gs
from gpu_shuffle.engines.cluster import tasks
from tests.engines.cluster import support
from tests.support import data

pytestmark = pytest.mark.slow


@pytest.fixture
def complaints(client, caplog, monkeypatch):
    """Gives a function that returns what the loader, the client, the scheduler and the workers have warned of."""

    def of_workers():
        return {line for lines in client.get_worker_logs().values() for level, line in lines if level == "ERROR"}

    monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)
    earlier = of_workers()
    return lambda: [*(of_workers() - earlier), *(r.message for r in caplog.records if r.levelno >= logging.WARNING)]


def _delay_first_load(dask_worker):
    """The shard's task misses its fragments, and says so only when another loader has asked for the shard."""
    find = tasks._pickled_fragments

    def late(name):
        tasks._pickled_fragments = find
        task = dask_worker.state.tasks[dask_worker.get_current_task()]
        dask_worker.load_stage = "begun"
        support.wait_until(lambda: task.state == "cancelled" and not any(name in key for key in list(dask_worker.data)))
        try:
            return find(name)
        finally:
            dask_worker.load_stage = "missed"
            support.wait_until(lambda: task.state != "cancelled")

    tasks._pickled_fragments, dask_worker.load_stage = late, None


def test_the_next_loader_takes_over_a_shard_that_was_starting(client, tmp_path, complaints):
    def all_have(stage):
        return set(client.run(lambda dask_worker: dask_worker.load_stage).values()) == {stage}

    source = data.keys(tmp_path, 100, files=2)
    client.run(_delay_first_load)
    with gs.Loader(source, 100, device="cpu", engine=gs.Cluster(client)) as first:
        first.start()
        support.wait_until(lambda: all_have("begun"))
    support.wait_until(lambda: all_have("missed"))
    with gs.Loader(source, 100, device="cpu", engine=gs.Cluster(client)) as second:
        assert sorted(next(iter(second))["key"].tolist()) == list(range(100))
    assert complaints() == []


def test_results_on_their_way_are_not_released_under_dask(client, tmp_path, complaints, monkeypatch):
    begun, ended, gather = threading.Event(), threading.Event(), client._gather_remote

    async def slow(*arguments):
        begun.set()
        await asyncio.sleep(0.5)
        try:
            return await gather(*arguments)
        finally:
            ended.set()

    monkeypatch.setattr(client, "_gather_remote", slow)
    with gs.Loader(data.keys(tmp_path, 100, files=2), 100, device="cpu", engine=gs.Cluster(client)) as loader:
        loader.start()
        assert begun.wait(support.PATIENCE)
    assert ended.wait(support.PATIENCE)
    assert complaints() == []
