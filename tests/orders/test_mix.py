from fractions import Fraction
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from gpu_shuffle.backends.choice import host_backend
from gpu_shuffle.backends.mixtures import turns_in
from gpu_shuffle.engines import scheduler
from gpu_shuffle.orders.mix import MixedPlan
from tests.support import data
from tests.support.ranks import joined, steps_of

SPACING = 10**6


def sources(*sizes):
    """A row's key tells its source."""
    return gs.concat([pa.table({"key": number * SPACING + np.arange(size)}) for number, size in enumerate(sizes)])


def random_mix(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, [4, 40, 700][seed % 3], 1 + seed % 7).tolist()
    shares = [
        None,
        rng.random(len(sizes)).tolist(),
        rng.integers(0, 5, len(sizes)).tolist(),
        (1e-3 ** rng.random(len(sizes))).tolist(),
    ][seed % 4]
    return sizes, shares if shares and any(shares) else None, int(rng.integers(50, 900))


def stream(sizes, order, epochs=1, first=0, **options):
    with gs.Loader(sources(*sizes), 64, order=order, **{"device": "cpu"} | options) as loader:
        loader.set_epoch(first)
        return [np.array(data.columns(loader)["key"]) for _ in range(epochs)]


def plan_of(sizes, order, epoch=0):
    return gs.Loader(sources(*sizes), 1, order=order, device="cpu")._planner.plan(epoch)


@pytest.mark.parametrize("seed", range(28))
def test_every_prefix_has_the_shares_and_no_row_repeats_before_its_source_is_used_up(seed):
    sizes, shares, samples = random_mix(seed)
    epochs = stream(sizes, gs.Mix(shares, num_samples=samples), 5, seed=seed)
    wanted = np.array(shares or sizes) / sum(shares or sizes)
    for keys in epochs:
        counts = np.cumsum(keys[:, None] // SPACING == np.arange(len(sizes)), axis=0)
        assert np.abs(counts - np.arange(1, samples + 1)[:, None] * wanted).max() <= np.ceil(np.log2(len(sizes)))
    keys = np.concatenate(epochs)
    for number, size in enumerate(sizes):
        rows = keys[keys // SPACING == number] % SPACING
        cycles = [rows[first : first + size].tolist() for first in range(0, len(rows), size)]
        assert all(len(set(cycle)) == len(cycle) and max(cycle) < size for cycle in cycles)
        assert size < 12 or len(set(map(tuple, cycles))) == len(cycles)


@pytest.mark.parametrize("epoch", [0, 1, 10**15])
def test_by_default_an_epoch_has_every_row_once(epoch):
    sizes = [7, 300, 1, 41, 13]
    one, other = stream(sizes, gs.Mix(), 2, epoch)
    assert sorted(one) == sorted(other) == [n * SPACING + row for n, size in enumerate(sizes) for row in range(size)]
    assert one.tolist() != other.tolist() != stream(sizes, gs.Mix(), 1, epoch + 1, seed=1)[0].tolist()


def test_sources_of_one_size_are_shuffled_apart_and_every_order_is_as_likely():
    (keys,) = stream([4, 4], gs.Mix(num_samples=8 * 4800))
    one, other = (keys[keys // SPACING == number].reshape(-1, 4) % SPACING for number in range(2))
    counts = np.unique(one, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert ((counts - 200) ** 2 / 200).sum() < 60  # Chi-squared with 23 degrees of freedom.
    assert 140 < (one == other).all(axis=1).sum() < 260


@pytest.mark.parametrize("seed", range(8))
def test_any_ranks_device_and_engine_give_the_same_stream(monkeypatch, device, engine, seed):
    monkeypatch.setattr(scheduler, "_STRETCH_ROWS", 100)
    sizes, shares, samples = random_mix(seed)
    order, world_size = gs.Mix(shares, num_samples=samples), 1 + seed % 3
    (expected,) = stream(sizes, order, 1, seed)
    steps = steps_of(sources(*sizes), 7, world_size, epoch=seed, order=order, device=device, engine=engine)
    assert joined(steps) == expected.tolist()


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("in_flight", [1, 3])
def test_stretches_follow_each_other_through_epochs(monkeypatch, drop_last, in_flight):
    monkeypatch.setattr(scheduler, "_STRETCH_ROWS", 100)
    order, engine = gs.Mix([3, 1], num_samples=1001), gs.Buckets(max_concurrent_epochs=in_flight)
    found, expected = (stream([3, 150], order, 3, engine=one, drop_last=drop_last) for one in (engine, None))
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("seed", range(14))
@pytest.mark.parametrize("start", [0, 10**12, 2**60 - 1000])
def test_the_inverse_finds_exactly_the_positions_of_a_row(seed, start):
    sizes, shares, samples = random_mix(seed)
    plan, host = plan_of(sizes, gs.Mix(shares, num_samples=2**60), seed**16), host_backend()
    rows, stretch = plan.rows_at(host, start + np.arange(samples)), plan.within(start, start + samples)
    for first, stop in [(0, sum(sizes)), (sum(sizes) // 3, sum(sizes) // 2 + 1)]:
        parts = [part.positions_of(host, first, stop) for part in stretch.cut_for(range(first, stop), 100)]
        found = sorted((position, first + row) for part in parts for row, position in zip(*part, strict=True))
        assert found == [(start + place, row) for place, row in enumerate(rows) if first <= row < stop]
        assert max(len(own) for own, _ in parts) < 200


def test_the_shares_hold_at_the_end_of_a_long_epoch():
    shares, size = [0.123456789, 1e-9, 1 / 3, 7], 10**12
    plan = plan_of([1] * 4, gs.Mix(shares, num_samples=size))
    exact = [Fraction(str(share)) for share in shares]
    for share, (_, turns, _) in zip(exact, turns_in(plan.table, range(size), range(4)), strict=True):
        assert abs(len(turns) - size * share / sum(exact)) < 2


def test_a_seek_to_the_last_step_does_no_more_work_than_one_to_the_first(monkeypatch, device, engine):
    monkeypatch.setattr(scheduler, "_STRETCH_ROWS", 1000)
    planned, within = [], MixedPlan.within
    monkeypatch.setattr(MixedPlan, "within", lambda plan, *ends: planned.append(ends) or within(plan, *ends))
    sizes, order = [500, 70], gs.Mix([1, 2], num_samples=10**12)
    across = plan_of(sizes, gs.Mix([1, 2], num_samples=2 * 10**12)).rows_at(host_backend(), 10**12 + np.arange(-50, 50))
    expected = np.where(across < 500, across, across - 500 + SPACING).tolist()
    with gs.Loader(sources(*sizes), 50, order=order, device=device, engine=engine) as loader:
        assert len(loader) == 2 * 10**10
        loader.seek(0, len(loader) - 1)
        assert [*data.batches(loader), *data.batches(islice(loader, 1))] == [expected[:50], expected[50:]]
        assert loader.state_dict()["epoch"] == 1
    assert all(stop - first <= 1000 for first, stop in planned)


def test_it_resumes_on_other_ranks(engine):
    source, options = sources(30, 200), {"order": gs.Mix([2, 1], num_samples=600), "engine": engine, "device": "cpu"}
    with gs.Loader(source, 10, rank=1, world_size=2, **options) as loader:
        loader.set_epoch(2)
        list(islice(loader, 7))
        state = loader.state_dict()
    assert (
        joined(steps_of(source, 4, 3, state=state, **options))
        == joined(steps_of(source, 9, 1, epoch=2, **options))[140:]
    )
    with pytest.raises(ValueError, match="belongs to another loader: order is Mix"):
        steps_of(source, 4, 1, state=state, **options | {"order": gs.Mix([1, 1], num_samples=600)})
    with pytest.raises(ValueError, match="is not the one that the state"):
        steps_of(sources(200, 30), 4, 1, state=state, **options)
    assert steps_of(source, 4, 1, state=state, **options | {"order": gs.Mix([0.5, 0.25], num_samples=600)})


def test_the_order_never_changes():
    order = gs.Mix([0.7, 0.2, 0.1], num_samples=12)
    assert stream([50, 3, 1000], order, 1, 5, seed=42)[0].tolist() == [
        41,
        1000000,
        28,
        39,
        2000924,
        26,
        24,
        8,
        1000001,
        6,
        19,
        1000002,
    ]
    assert order.fingerprint() == "Mix(shares={0: 7/10, 1: 1/5, 2: 1/10}, num_samples=12)"


def test_a_source_whose_share_is_0_is_not_loaded(tmp_path, engine, decodes):
    def refuse(text):
        raise AssertionError("It was tokenized.")

    used, unused = (data.write(tmp_path / name, {"input": [[number] * 2] * 5}) for number, name in enumerate("ab"))
    corpora = {"b": unused, "text": gs.Windows({"x": ["x"]}, "x", 2, tokenizer=refuse), "none": pa.table({}), "a": used}
    order = gs.Mix({"a": 1, "b": 0, "text": 0, "none": 0}, num_samples=7)
    with gs.Loader(
        gs.concat(corpora), 4, columns=["input", "_source"], order=order, engine=engine, device="cpu"
    ) as loader:
        assert data.columns(loader) == {"input": [[0, 0]] * 7, "_source": [3] * 7}
    assert {where for where, _ in decodes} == {str(used / "part-0.parquet")}
    assert len(gs.Loader(gs.concat([used, unused]), 1, order=gs.Mix([1, 0]))) == 10


def test_a_split_or_join_of_a_concat_can_be_mixed(engine):
    part = gs.split(sources(100, 100, 100), [0.5, 0.5])[0]
    keys = data.columns(gs.Loader(part, 8, order=gs.Sequential(), device="cpu"))["key"]
    source = gs.join(part, {"key": np.array(keys), "double": 2 * np.array(keys)}, on="key")
    with gs.Loader(source, 8, order=gs.Mix([1, 0, 1], num_samples=400), engine=engine, device="cpu") as loader:
        found = data.columns(loader)
    assert set(found["key"]) == {key for key in keys if key // SPACING != 1}
    assert (sum(key < SPACING for key in found["key"]), found["double"]) == (200, [2 * key for key in found["key"]])


@pytest.mark.parametrize(
    ("shares", "options", "message"),
    [
        ({"web": 1, "cod": 1, "none": 0}, {}, "shares has 'cod', which is not the name .* Did you mean 'code'"),
        ({"web": 1, "none": 0}, {}, "nothing for source 'code'. To leave it out, give it a share of 0"),
        ({"web": 1, "code": -0.5, "none": 0}, {}, "source 'code' must be finite and not negative, got -0.5"),
        ([1, float("nan"), 0], {}, "source 1 must be finite"),
        ([1, "2", 0], {}, "source 1 must be a number"),
        ([1, 1, 2], {}, "Source 'none' of the concat has no rows, but a share of 2"),
        ([1, 1], {}, "2 items for 3 sources"),
        ([0, 0, 0], {}, "must have a positive share"),
        ("balanced", {}, "must be a list, or a dict"),
        (None, {"num_samples": 1e12}, "num_samples must be an integer"),
    ],
)
def test_bad_shares_are_named(shares, options, message):
    table = pa.table({"key": [1]})
    with pytest.raises((TypeError, ValueError), match=message):
        gs.Loader(gs.concat({"web": table, "code": table, "none": table[:0]}), 1, order=gs.Mix(shares, **options))


def test_it_needs_a_concat():
    with pytest.raises(ValueError, match=r"Mix needs a concat .* Pass concat\(\[...\]\)"):
        gs.Loader(pa.table({"key": [1]}), 1, order=gs.Mix())
    with pytest.raises(ValueError, match="Give concat a dict"):
        gs.Loader(sources(1), 1, order=gs.Mix({"web": 1}))


@pytest.mark.parametrize("samples", [None, 9])
def test_an_unused_source_keeps_its_row_numbers_and_has_no_say_in_the_columns(samples):
    unused = gs.split(pa.table({"key": np.arange(10) / 2, "other": range(10)}), [0.5, 0.5])[0]
    source, order = gs.concat([unused, pa.table({"key": [2**60 + 1]})]), gs.Mix([0, 1], num_samples=samples)
    assert data.columns(gs.Loader(source, 9, order=order, device="cpu")) == {"key": [2**60 + 1] * (samples or 6)}
    assert set(data.columns(gs.Loader(source, 9, columns=["_row"], order=order, device="cpu"))["_row"]) == {5}


def test_an_unused_dask_frame_is_not_computed():
    frame = pytest.importorskip("dask.dataframe").from_map(lambda _: 1 / 0, [0], meta={"key": int})
    assert len(gs.Loader(gs.concat([frame, pa.table({"key": [1]})]), 1, order=gs.Mix([0, 1], num_samples=3))) == 3
