"""What an epoch asks of the scheduler and of the workers."""

from contextlib import ExitStack
from itertools import islice

import distributed
import pytest

import gpu_shuffle as gs
from gpu_shuffle.engines.cluster.fetcher import Fetcher
from tests.engines.cluster import cases, support
from tests.engines.cluster.test_outside import loader_of
from tests.support import data

pytestmark = pytest.mark.slow

ORDERS = [gs.Shuffle(), gs.Sequential(), gs.Lanes(), gs.Stratified("small"), gs.ByLength("tokens")]
COLUMNS = {"key": "key", "tokens": gs.Padded("tokens")}


class Transitions(distributed.SchedulerPlugin):
    name = "transitions"
    count = 0

    def transition(self, *args, **kwargs):
        self.count += 1


@pytest.fixture
def transitions(client):
    """Counts every change of any task's state from now on."""
    client.register_plugin(Transitions())
    yield client.local.scheduler.plugins[Transitions.name]
    client.unregister_scheduler_plugin(Transitions.name)


def epochs_dealt(client):
    return [count for own in support.on_shards(client, lambda shard: shard.num_epochs) for count in own]


@pytest.mark.parametrize("order", ORDERS)
def test_after_loading_an_epoch_runs_no_task(client, transitions, tmp_path, order):
    source = data.write(tmp_path, data.mixed_table(2048), files=4)
    with loader_of(source, client, order=order, columns=COLUMNS) as loader:
        data.batches(loader)
        support.wait_until(lambda: not any("column" in str(key) for key in list(client.local.scheduler.tasks)))
        loading = transitions.count
        assert [sorted(data.columns(loader)["key"]) for _ in range(3)] == [list(range(2048))] * 3
        assert 0 < loading == transitions.count


@pytest.mark.parametrize("order", ORDERS)
def test_a_shard_deals_an_epoch_once_for_all_ranks(client, tmp_path, order):
    source = data.write(tmp_path, data.mixed_table(1920), files=2, row_group_size=50)
    engine = gs.Cluster(client, num_reducers=5, max_concurrent_epochs=1)
    options = {"order": order, "columns": COLUMNS, "engine": engine, "world_size": 3, "device": "cpu"}
    with support.counting_requests(client) as requests, ExitStack() as stack:
        ranks = [stack.enter_context(gs.Loader(source, 32, rank=rank, **options)) for rank in range(3)]
        for _ in range(2):
            assert sorted(key for rank in ranks for key in data.columns(rank)["key"]) == list(range(1920))
        seen, is_indexed = requests(), isinstance(order, gs.Stratified | gs.ByLength)
    deals = 2 * (2 if order.reshuffles else 1)  # Epochs that do not differ share one.
    assert (seen["dealt"], seen["excerpts"], seen["Take"]) == (deals, deals * is_indexed, 2 * 3 * 5 * 2)


def test_the_next_epoch_begins_before_this_one_ends(client, tmp_path):
    with support.counting_requests(client) as requests, loader_of(data.keys(tmp_path, 2000, files=2), client) as loader:
        data.batches(loader)
        support.wait_until(lambda: requests()["Take"] == (5 + 2) * 2)


def test_workers_keep_only_the_epochs_that_some_loader_has_in_flight(client, tmp_path):
    source = data.keys(tmp_path, 4000, files=2)
    with support.counting_requests(client) as requests, loader_of(source, client, rank=0, world_size=2) as fast:
        with loader_of(source, client, rank=1, world_size=2, buckets=5) as slow:
            stalled = iter(slow)
            first = next(stalled)["key"].tolist()
            keys = [data.columns(fast)["key"] for _ in range(6)]
            support.wait_until(lambda: epochs_dealt(client) == [4, 4])
            assert sorted([*keys[0], *first, *data.columns(stalled)["key"]]) == list(range(4000))
            support.wait_until(lambda: requests()["dealt"] == 7 * 2)
        support.wait_until(lambda: epochs_dealt(client) == [2, 2])


@pytest.mark.parametrize("order", [gs.Shuffle(), gs.Stratified("small")])
def test_ranks_in_step_keep_two_epochs_dealt_and_not_three(client, tmp_path, order):
    source, options = data.write(tmp_path, data.mixed_table(4000), files=2), {"order": order, "columns": ["key"]}
    with support.counting_requests(client) as requests, ExitStack() as stack:
        ranks = [
            stack.enter_context(loader_of(source, client, 32, 20, rank=r, world_size=2, **options)) for r in (0, 1)
        ]
        for rank in ranks:
            data.batches(rank)
        before, first = requests()["Deal"], iter(ranks[0])
        next(first)
        support.wait_until(lambda: requests()["Deal"] >= before + 2)
        assert (epochs_dealt(client), requests()["dealt"]) == ([2, 2], 2 * 2)
        second = iter(ranks[1])
        next(second)
        support.wait_until(lambda: requests()["dealt"] == 3 * 2)
        assert epochs_dealt(client) == [2, 2]


@pytest.mark.parametrize("order", [gs.Shuffle(), gs.Stratified("small")])
def test_a_silent_loaders_epochs_are_dropped_and_dealt_again_if_it_goes_on(client, tmp_path, monkeypatch, order):
    source, options = data.write(tmp_path, data.mixed_table(2000), files=2), {"order": order, "columns": ["key"]}
    monkeypatch.setattr(Fetcher, "close", lambda _: None)  # As if its process were killed.
    with (
        support.patched(client, "gpu_shuffle.engines.cluster.worker.shard._LEASE_SECONDS", 0.001),
        loader_of(source, client, buckets=30, **options) as idle,
        loader_of(source, client, seed=1, **options) as busy,
    ):
        batches = iter(idle)
        begun = list(islice(batches, 3))
        data.batches(busy), data.batches(busy), data.batches(busy)
        support.wait_until(lambda: epochs_dealt(client) == [2, 2])
        assert [data.exact([*begun, *batches])] == cases.epochs(source, gs.Resident(), 1, **options)
