import itertools
import math
from collections import Counter

import numpy as np
import pytest

import gpu_shuffle as gs
from tests.orders.planning import assert_frequencies, epoch, epochs

WEIGHTS = np.random.default_rng(0).lognormal(0, 1, 500)


@pytest.mark.parametrize("scale", [1, 1e-315, 1e305])
def test_frequencies_follow_the_weights_at_any_scale(scale):
    index = epoch(gs.Weighted("w", num_samples=1_000_000), {"w": WEIGHTS * scale})
    assert_frequencies(np.bincount(index), len(index) * WEIGHTS / WEIGHTS.sum())


def test_the_frequency_test_notices_weights_that_are_a_little_off():
    index = epoch(gs.Weighted("w", num_samples=1_000_000), {"w": WEIGHTS**1.02})
    with pytest.raises(AssertionError):
        assert_frequencies(np.bincount(index), len(index) * WEIGHTS / WEIGHTS.sum())


def test_draws_are_independent_of_their_neighbours_and_of_other_epochs():
    weights = np.arange(1, 9)
    one, other = epochs(gs.Weighted("w", num_samples=200_000), {"w": weights}, 2)
    for first, second in ((one[::2], one[1::2]), (one, other)):
        assert_frequencies(np.bincount(8 * first + second), len(first) * np.outer(weights, weights) / 36**2)


@pytest.mark.parametrize("scale", [1, 1e-309, 1e305])
def test_without_replacement_each_row_is_drawn_by_its_weight_among_those_left(scale):
    weights = np.array([1, 2, 3.5, 6])
    counts = Counter(map(tuple, epochs(gs.Weighted("w", replacement=False), {"w": weights * scale}, 4000)))
    orders = list(itertools.permutations(range(4)))
    chances = [
        math.prod(weights[row] / weights[list(order[i:])].sum() for i, row in enumerate(order)) for order in orders
    ]
    assert_frequencies([counts[order] for order in orders], 4000 * np.array(chances))


def test_a_small_sample_without_replacement_follows_the_weights():
    weights = np.tile(np.arange(1, 21), 25_000)
    drawn = epochs(gs.Weighted("w", num_samples=2000, replacement=False), {"w": weights}, 10)
    assert [len(set(index)) for index in drawn] == [2000] * 10
    assert_frequencies(np.bincount(np.concatenate(drawn) % 20), 20_000 * np.arange(1, 21) / 210)


def test_without_replacement_far_heavier_rows_come_first():
    weights = [1e-300, 1, 5e-324, 1e308, 1e100]
    assert epoch(gs.Weighted("w", replacement=False), {"w": weights}).tolist() == [3, 4, 1, 0, 2]


@pytest.mark.parametrize("replacement", [True, False])
def test_rows_of_weight_zero_never_come(replacement):
    index = epoch(gs.Weighted("w", replacement=replacement), {"w": [0, 1, -0.0, 0, 2, 0] * 500})
    assert set(index % 6) == {1, 4}
    assert len(index) == (3000 if replacement else 1000)


@pytest.mark.slow
@pytest.mark.parametrize("replacement", [True, False])
def test_rows_past_2_to_the_24_are_drawn(replacement):
    weights = np.ones(2**24 + 1000, np.float32)
    weights[2**24 :] = 2**40
    index = epoch(gs.Weighted("w", num_samples=500, replacement=replacement), {"w": weights})
    assert index.min() >= 2**24
    assert len(set(index)) > 350
