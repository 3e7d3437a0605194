import numpy as np
import pytest

import gpu_shuffle as gs
from gpu_shuffle.orders.schedule import Geometry
from tests.orders.planning import plans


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
        assert plan.schedule(Geometry(10, 1, True)).tail.tolist() == list(range(0, 101, 10))
        dropped += plan.index[100:].tolist()
    assert (min(dropped), max(dropped)) == (0, 104)
    assert 42 < np.mean(dropped) < 62
