from collections import UserList

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from gpu_shuffle.orders.schedule import Batching
from tests.orders.planning import plans
from tests.support.ranks import joined, steps_of


def log_normal(rows, sigma):
    return np.random.default_rng(0).lognormal(3.5, sigma, rows).astype(np.int64).clip(1, 512)


def batches(plan):
    return np.split(plan.index, plan.bounds[1:-1])


def waste(plan, lengths):
    return 1 - lengths.sum() / (np.maximum.reduceat(lengths[plan.index], plan.bounds[:-1]) @ np.diff(plan.bounds))


@pytest.mark.parametrize("max_tokens", [None, 3000])
@pytest.mark.parametrize("sigma", [0.3, 0.5, 0.7, 1.0])
def test_log_normal_lengths_need_under_five_percent_of_padding(sigma, max_tokens):
    lengths = log_normal(100_000, sigma)
    (plan,) = plans(gs.ByLength("a", max_tokens=max_tokens), {"a": lengths}, batch_size=4096 if max_tokens else 64)
    assert waste(plan, lengths) < 0.05


def test_two_keys_keep_both_columns_tight():
    rng, source = np.random.default_rng(1), log_normal(100_000, 0.5)
    lengths = {"a": source, "b": (source * rng.lognormal(0, 0.25, len(source))).astype(np.int64)}
    (one,), (both,) = (plans(gs.ByLength(keys), lengths, batch_size=64) for keys in ("a", ["a", "b"]))
    assert waste(one, lengths["b"]) > 0.35
    assert max(waste(both, own) for own in lengths.values()) < 0.15


def test_any_setting_gives_every_row_once_longest_first_and_within_the_limits():
    rng = np.random.default_rng(0)
    for seed in range(300):
        size, longest = rng.integers(1, 400), rng.choice([1, 5, 3000, 2**31])
        lengths = {key: rng.integers(0, longest, size) for key in "abc"[: 1 + seed % 3]}
        batch_size, pool = (int(rng.choice([1, 2, 7, 32, 2**40])) for _ in range(2))
        max_tokens = int(rng.integers(longest, 6 * longest)) if seed % 2 else None
        order = gs.ByLength(list(lengths), pool=pool, max_tokens=max_tokens)
        (plan,) = plans(order, lengths, batch_size=batch_size, seed=seed)
        sizes = np.diff(plan.bounds)
        assert sorted(plan.index) == list(range(size))
        assert 0 < sizes.min() <= sizes.max() <= batch_size
        assert max_tokens or set(sizes[:-1]) <= {batch_size}
        for batch in batches(plan):
            assert (np.diff(lengths["a"][batch]) <= 0).all()
            assert not max_tokens or all(len(batch) * own[batch].max() <= max_tokens for own in lengths.values())


def test_one_pool_is_a_full_sort_and_pools_of_one_are_random_batches():
    lengths = {"a": np.arange(6400) * 1000}
    (whole,), (single,) = (plans(gs.ByLength("a", pool=pool), lengths, batch_size=64) for pool in (100, 1))
    assert {np.ptp(batch) for batch in batches(whole)} == {63}
    assert min(np.ptp(batch) for batch in batches(single)) > 4800


def test_batches_come_in_no_order_of_length_and_change_each_epoch():
    lengths = log_normal(50_000, 0.5)
    first, second = plans(gs.ByLength("a"), {"a": lengths}, 2, batch_size=16)
    widths = lengths[first.index[first.bounds[:-1]]]
    assert abs(np.corrcoef(widths[1:], widths[:-1])[0, 1]) < 0.08
    assert len({frozenset(batch) for batch in batches(first)} & {frozenset(batch) for batch in batches(second)}) < 10


def test_drop_last_keeps_full_batches_and_drops_rows_of_all_lengths():
    dropped = []
    for plan in plans(gs.ByLength("a"), {"a": np.arange(105)}, 200, batch_size=10):
        assert plan.schedule(Batching(10, 1, True)).tail.tolist() == list(range(0, 101, 10))
        dropped += plan.index[100:].tolist()
    assert (min(dropped), max(dropped)) == (0, 104)
    assert 42 < np.mean(dropped) < 62


def waste_with_waiting(plan, lengths, batching):
    """Each step lasts as long as its largest batch."""
    bounds = plan.schedule(batching).tail
    cells = np.maximum.reduceat(lengths[plan.index], bounds[:-1]) * np.diff(bounds)
    return 1 - lengths.sum() / (batching.world_size * cells.reshape(-1, batching.world_size).max(axis=1).sum())


@pytest.mark.parametrize("size", [200_000, 512 * 400 + 3])
def test_aligned_ranks_wait_little_for_each_other(size):
    lengths, wasted = log_normal(size, 0.7), []
    for aligned in (False, True):
        (plan,) = plans(gs.ByLength("a", align_ranks=aligned), {"a": lengths}, batch_size=64, world_size=8)
        wasted.append(waste_with_waiting(plan, lengths, Batching(64, 8, False)))
    assert wasted[0] > 0.5
    assert wasted[1] < 0.05


def test_aligned_ranks_have_like_lengths_under_max_tokens_too():
    lengths = log_normal(200_000, 0.7)
    (plan,) = plans(gs.ByLength("a", max_tokens=3000, align_ranks=True), {"a": lengths}, batch_size=999, world_size=8)
    widths = lengths[plan.index[plan.schedule(Batching(999, 8, False)).tail[:-1]]].reshape(-1, 8)
    assert np.mean(widths.min(axis=1) / widths.max(axis=1)) > 0.9


def test_aligning_one_rank_changes_nothing():
    lengths = {"a": log_normal(1003, 0.7)}
    (plain,), (aligned,) = (plans(gs.ByLength("a", pool=5, align_ranks=flag), lengths) for flag in (False, True))
    assert (plain.index.tolist(), plain.bounds.tolist()) == (aligned.index.tolist(), aligned.bounds.tolist())


def test_aligned_ranks_get_every_row_once_longest_first_and_drop_only_a_short_step():
    rng = np.random.default_rng(0)
    for seed in range(300):
        ranks, batch_size, max_tokens = int(rng.integers(2, 6)), int(rng.integers(2, 9)), 60 if seed % 2 else None
        size = int(rng.integers(ranks * batch_size, 300))
        lengths = {key: rng.integers(0, 20, size) for key in "ab"[: 1 + seed % 3 // 2]}
        order = gs.ByLength(list(lengths), pool=3, max_tokens=max_tokens, align_ranks=True)
        (plan,) = plans(order, lengths, batch_size=batch_size, seed=seed, world_size=ranks)
        dealt = np.split(plan.index, plan.schedule(Batching(batch_size, ranks, False)).tail[1:-1])
        assert (sorted(np.concatenate(dealt)), len(dealt) % ranks) == (list(range(size)), 0)
        assert all(0 < len(rows) <= batch_size and (np.diff(lengths["a"][rows]) <= 0).all() for rows in dealt)
        kept = np.diff(plan.schedule(Batching(batch_size, ranks, True)).tail).tolist()
        assert max_tokens or kept == [batch_size] * (size // (ranks * batch_size) * ranks)


def test_aligned_ranks_resume_only_as_they_were(device, engine):
    table = pa.table({"key": range(99), "t": [[0] * (key % 13) for key in range(99)]})
    order = gs.ByLength(UserList(["t"]), pool=2, align_ranks=True)
    options = {"columns": {"key": "key", "t": gs.Padded("t")}, "order": order, "device": device, "engine": engine}
    steps = steps_of(table, 4, 3, **options)
    assert sorted(joined(steps)) == list(range(99))
    with gs.Loader(table, 4, rank=0, world_size=3, **options) as loader:
        loader.seek(0, 2)
        state = loader.state_dict()
    assert steps_of(table, 4, 3, state=state, **options) == steps[2:]
    with pytest.raises(ValueError, match="depends on batch_size = 4 and world_size = 3"):
        steps_of(table, 4, 2, state=state, **options)
