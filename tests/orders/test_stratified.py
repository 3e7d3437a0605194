import itertools
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from tests.orders.planning import assert_frequencies, epoch, epochs

SKEWED = np.random.default_rng(0).permutation(np.repeat(np.arange(1000), 1 + 3000 // np.arange(1, 1001)))


def worst_drift(classes, shares):
    """The most that any class is off its share, in any stretch of the sequence."""
    worst = 0
    for label, share in enumerate(np.divide(shares, np.sum(shares))):
        at = np.flatnonzero(classes == label)
        before = np.arange(len(at)) - share * at
        worst = max(worst, np.ptp([0, *before, *(before + 1 - share), len(at) - share * len(classes)]))
    return worst


@pytest.mark.parametrize("num_samples", [None, 777, 30_011])
@pytest.mark.parametrize("kind", ["natural", "balanced", "mapping"])
def test_a_thousand_skewed_classes_stay_within_two_rows_in_every_stretch(kind, num_samples):
    wanted = {"natural": np.bincount(SKEWED), "balanced": np.ones(1000), "mapping": np.bincount(SKEWED) ** 0.5}[kind]
    shares = {"natural": None, "balanced": "balanced", "mapping": dict(enumerate(wanted))}[kind]
    for index in epochs(gs.Stratified("c", shares=shares, num_samples=num_samples), {"c": SKEWED}, 2):
        assert len(index) == (num_samples or len(SKEWED))
        assert worst_drift(SKEWED[index], wanted) < 2


def test_any_shares_stay_within_two_rows_and_use_each_row_before_repeating_one():
    rng = np.random.default_rng(1)
    for seed in range(200):
        sizes = rng.integers(1, rng.choice([2, 5, 40]), rng.integers(1, 12))
        classes = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
        wanted = [rng.integers(0, 5, len(sizes)), rng.random(len(sizes)), 10.0 ** rng.integers(-20, 1, len(sizes))]
        shares, count = wanted[seed % 3] + np.eye(len(sizes))[0], int(rng.integers(1, 300))
        index = epoch(gs.Stratified("c", shares=dict(enumerate(shares)), num_samples=count), {"c": classes}, seed=seed)
        assert len(index) == count
        assert worst_drift(classes[index], shares) < 2 + 1e-9
        assert shares[classes[index]].all()
        for label, size in enumerate(sizes):
            own = index[classes[index] == label]
            assert all(len(set(own[i : i + size])) == len(own[i : i + size]) for i in range(0, len(own), size))


def test_natural_shares_give_every_row_once():
    assert sorted(epoch(gs.Stratified("c"), {"c": SKEWED})) == list(range(len(SKEWED)))


@pytest.mark.parametrize(
    ("shares", "counts"), [((0.7, 0.3), [420, 180]), ((1 / 6, 5 / 6), [100, 500]), ((3, 0), [600, 0])]
)
def test_round_shares_give_round_counts(shares, counts):
    classes = np.arange(600) % 2
    for index in epochs(gs.Stratified("c", shares=dict(enumerate(shares))), {"c": classes}, 5):
        assert np.bincount(classes[index], minlength=2).tolist() == counts


def test_a_class_is_shuffled_uniformly_and_afresh_each_time_it_is_used_up():
    index = epoch(gs.Stratified("c", num_samples=4 * 12_000), {"c": [0] * 4}).reshape(-1, 4)
    counts = Counter(map(tuple, index.tolist()))
    assert_frequencies([counts[order] for order in itertools.permutations(range(4))], [500] * 24)


def test_a_rare_row_is_as_likely_at_one_position_as_another():
    places = [index.argmin() for index in epochs(gs.Stratified("c"), {"c": [1] + [0] * 19}, 1000)]
    assert_frequencies(np.bincount(places), [50] * 20)


def test_short_epochs_give_rare_classes_their_share_on_average():
    classes = np.repeat(np.arange(12), 1 + 100 // np.arange(1, 13) ** 2)
    drawn = np.concatenate(epochs(gs.Stratified("c", num_samples=1), {"c": classes}, 2000))
    assert_frequencies(np.bincount(classes[drawn]), 2000 * np.bincount(classes) / len(classes))


def test_equal_classes_do_not_take_turns_in_a_fixed_order():
    classes = np.arange(1000) % 10
    turns = classes[epoch(gs.Stratified("c"), {"c": classes})]
    assert len(set(itertools.pairwise(turns.tolist()))) > 90


@pytest.mark.parametrize(
    ("values", "type"),
    [
        ([True, False, None], pa.bool_()),
        (["a", "é", None], pa.string()),
        ([b"a", b"", None], pa.binary()),
        ([2**64 - 1, 0, None], pa.uint64()),
        ([0.5, 0.0, None], pa.float16()),
        ([5, 7, None], pa.date32()),
        ([5, 7, None], pa.decimal128(5, 2)),
    ],
    ids=str,
)
def test_classes_of_any_type_and_nulls_can_be_given_shares(values, type):
    column = pa.array(values * 10, type)
    order = gs.Stratified("c", shares=dict(zip(column[:3].to_pylist(), (1, 2, 3), strict=True)))
    with gs.Loader(pa.table({"c": column}), 30, columns=["_row"], order=order, device="cpu") as loader:
        assert np.bincount(next(iter(loader))["_row"] % 3).tolist() == [5, 10, 15]


def test_nan_is_the_null_class_and_both_zeros_are_one_class():
    index = epoch(gs.Stratified("c", shares={0: 1, None: 3}), {"c": [0.0, -0.0, np.nan, None] * 10})
    assert np.count_nonzero(index % 4 < 2) == 10


def test_a_class_may_first_appear_late_and_after_nulls():
    column = [None] * 1000 + ["late"] * 1000 + ["last"]
    index = epoch(gs.Stratified("c", shares="balanced", num_samples=30), {"c": column})
    assert np.bincount(index // 1000).tolist() == [10, 10, 10]
