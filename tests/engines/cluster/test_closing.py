"""A loader that is closed at an awkward moment leaves no error in anybody's log."""

import asyncio
import logging
import threading
from concurrent.futures import CancelledError

import distributed
import pytest

import gpu_shuffle as gs
from gpu_shuffle.engines.cluster.messages import PLUGIN
from gpu_shuffle.sources.parquet.row_groups import RowGroup
from tests.engines.cluster import cases, support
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


def _slow_first_load(self, *arguments, read=RowGroup.read_stored, first={}):  # noqa: B006 - It lasts as long as the worker.
    """The first shard to be loaded goes on until its loader has closed."""
    (worker,) = distributed.Worker._instances
    if not first:
        (key,) = worker.plugins[PLUGIN].supplies.keys
        first["task"] = worker.slow_task = worker.state.tasks[key]
        support.wait_until(lambda: first["task"].state == "cancelled")
    return read(self, *arguments)


def test_closing_stops_a_load_and_the_next_loader_begins_it_again(client, tmp_path, complaints):
    source, read = data.keys(tmp_path, 100, files=100), f"{RowGroup.__module__}.RowGroup.read_stored"
    with support.patched(client, read, _slow_first_load), support.counting_decodes(client) as decodes:
        with gs.Loader(source, 100, device="cpu", engine=gs.Cluster(client)) as first:
            first.start()
            support.wait_until(lambda: all(client.run(lambda dask_worker: hasattr(dask_worker, "slow_task")).values()))
        support.wait_until_empty(client)
        assert len(decodes()) < 100
        with gs.Loader(source, 100, device="cpu", engine=gs.Cluster(client)) as second:
            assert sorted(next(iter(second))["key"].tolist()) == list(range(100))
    assert complaints() == []


def _stop_once(self, stopped=[]):  # noqa: B006 - It lasts as long as the worker.
    if not stopped and threading.current_thread().name == "gpu_shuffle-decode":
        stopped.append(True)
        self.has_stopped = True
        raise CancelledError


def test_a_load_that_stopped_as_another_loader_asked_for_it_is_supplied_again(client, tmp_path, complaints):
    source = data.keys(tmp_path, 100, files=2)
    with (
        support.patched(client, "gpu_shuffle.engines.cluster.worker.tasks._WhileWanted.check", _stop_once),
        support.counting_requests(client) as seen,
    ):
        assert cases.epochs(source, gs.Cluster(client)) == cases.epochs(source, gs.Resident())
        assert seen()["Supply"] == 4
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
