"""Each CUDA primitive that orders plan with, against its twin on the CPU."""

import decimal
import math

import numpy as np
import pyarrow as pa
import pytest
import xxhash

from gpu_shuffle.backends.cuda import draws
from gpu_shuffle.backends.cuda.backend import CudaBackend
from gpu_shuffle.orders.races import log_table, race_sampler
from gpu_shuffle.rows import from_arrow, offsets_of
from tests.backends.cuda.test_kernels import assert_twins, cpu, opened


@pytest.fixture
def cuda(gpu):
    yield from opened()


def test_a_digest_is_xxh3_at_every_length_around_a_stripe_and_a_block(cuda):
    values = np.random.default_rng(0).integers(0, 2**32, 70_001, np.uint32)
    uploaded = cuda.upload(values)
    for count in [*range(290), *range(490, 530), 70_001]:
        expected = xxhash.xxh3_64_hexdigest(count.to_bytes(8, "little") + values[:count].tobytes())
        assert cuda.digest(uploaded[:count]) == expected, count


def test_a_digest_of_several_arrays(cuda):
    arrays = [np.arange(333, dtype=np.int32), np.arange(0), np.arange(500) / 7, -np.arange(77)]
    assert cuda.digest(*cuda.upload_all(arrays)) == cpu.digest(*arrays)


@pytest.mark.parametrize("largest", [0, 3, 2**32 - 1])
def test_sorting_runs(cuda, largest):
    rng = np.random.default_rng(0)
    bounds = offsets_of([1, 700, 2, 1, 1300, 40])
    keys, index = rng.integers(0, largest + 1, 3000).astype(np.uint32), rng.permutation(3000)[: bounds[-1]]

    def work(backend):
        arrays = backend.upload_all([index.copy(), bounds, keys])
        backend.sort_runs(*arrays)
        return arrays[:1]

    assert_twins(cuda, work)


@pytest.mark.parametrize(("max_rows", "max_cells"), [(1, 99), (7, 40), (50, 9), (300, 2**62), (10**6, 10**6)])
def test_cutting_runs(cuda, max_rows, max_cells):
    rng = np.random.default_rng(0)
    bounds = offsets_of([1, 70_000, 2, 1, 1300, 40])
    arrays = [rng.permutation(bounds[-1]), bounds, rng.integers(0, 10, bounds[-1]).astype(np.uint32)]
    found = cuda.cut_runs(*cuda.upload_all(arrays), max_rows, max_cells)
    np.testing.assert_array_equal(found, cpu.cut_runs(*arrays, max_rows, max_cells), strict=True)


@pytest.mark.parametrize("steps", [[2**60], [0, 2**59, 0, 0, 2**59 + 1, 0], [2**50] * 2047, [1, 0, 2, 1, 0, 3]])
def test_sampling(cuda, monkeypatch, steps):
    monkeypatch.setattr(draws, "_MAX_POINTS", 700)

    def work(backend):
        sample = backend.sampler(backend.upload(np.cumsum(steps)))
        return [sample(1, 0), sample(3000, 2**63 - 1)]

    assert_twins(cuda, work)


WEIGHTS = np.array([0.0, 5e-324, 1e-310, -0.0, 1.7e308, *np.random.default_rng(0).lognormal(0, 9, 2000), 0.0])


def test_a_races_times_to_the_last_bit(cuda):
    def work(backend):
        pairs = backend.race(*backend.upload_all([WEIGHTS, log_table()]), 1025, 0, 0, 12345)
        return [backend.smallest(pairs, 2003)]

    assert_twins(cuda, work)


@pytest.mark.parametrize(("weights", "count"), [(WEIGHTS, 2003), (WEIGHTS, 5), (WEIGHTS[5:-1], 2000), (np.ones(1), 1)])
def test_drawing_without_replacement(cuda, weights, count):
    assert_twins(cuda, lambda backend: [race_sampler(backend, backend.upload(weights))(count, 7)])


PICKS = np.random.default_rng(0).integers(0, 5, 300)


@pytest.mark.parametrize(
    "values",
    [
        pa.array([-1, 0, 127, -128, 5], pa.int8()),
        pa.array([2**64 - 1, None, 0, 2**63, 1], pa.uint64()),
        pa.array([True, False, None, True, True]),
        pa.array([0.0, -0.0, math.nan, 1e-45, None], pa.float32()),
        pa.array(np.float16([0, 1, math.nan, 1, 3])),
        pa.array(["", None, "é", "a" * 40, "a" * 41], pa.large_string()),
        pa.array([decimal.Decimal(n) for n in (0, -1, 2**64 - 1, 2**64)] + [None], pa.decimal128(30, 2)),
        pa.nulls(5, pa.large_string()),
        pa.nulls(5, pa.date32()),
    ],
    ids=lambda values: str(values.type),
)
def test_dictionary_encoding(cuda, values):
    items = from_arrow(values.take(PICKS))
    codes, dictionary = cuda.dictionary_encode(items.map(cuda.upload), values.type)
    expected_codes, expected = cpu.dictionary_encode(items, values.type)
    np.testing.assert_array_equal(cuda.download(codes), expected_codes, strict=True)
    assert (dictionary.type, repr(dictionary.to_pylist())) == (values.type, repr(expected.to_pylist()))
    assert repr(expected.take(expected_codes).to_pylist()) == repr(values.take(PICKS).to_pylist())


def test_strings_that_share_a_hash_get_their_own_codes(cuda, monkeypatch):
    monkeypatch.setattr(CudaBackend, "hash_items", lambda backend, items: backend.xp.zeros(items.size, np.uint64))
    values = pa.array(["b", None, "a", "b"], pa.large_string())
    codes, dictionary = cuda.dictionary_encode(from_arrow(values).map(cuda.upload), values.type)
    assert (cuda.download(codes).tolist(), dictionary.to_pylist()) == ([0, 2, 1, 0], ["b", "a", None])
