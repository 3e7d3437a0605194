"""Each CUDA kernel against its twin on the CPU, bit for bit."""

import mmap
from fractions import Fraction
from itertools import pairwise, product

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from gpu_shuffle.backends import blocks
from gpu_shuffle.backends.choice import Device
from gpu_shuffle.backends.cpu.backend import CpuBackend
from gpu_shuffle.backends.cuda import jit, values
from gpu_shuffle.backends.cuda import rows as row_kernels
from gpu_shuffle.backends.mixtures import Leaf, Mixture
from gpu_shuffle.backends.permutation import MAX_SIZE, Permutation, Runs
from gpu_shuffle.common import dtypes
from gpu_shuffle.rows import Block, Lists, Slot, Vector, from_arrow, offsets_of
from gpu_shuffle.rows.jagged import KeyedRows
from gpu_shuffle.rows.layout import layout_of
from gpu_shuffle.rows.tokens import Part
from gpu_shuffle.rows.vectors import Lookup
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.sources.scan import DOCUMENTS
from tests.backends.cpu.test_rows import random_input, random_slots
from tests.simulation import arrays
from tests.simulation.machine import POISON, Allocation
from tests.support.corpora import RANGES, documents

cpu = CpuBackend()


def opened():
    backend = Device.choose("cuda").open(1)
    with backend.background():
        yield backend


@pytest.fixture
def cuda(gpu):
    yield from opened()


@pytest.fixture
def simulated(machine):
    yield from opened()


def assert_twins(cuda, work):
    """`work(backend)` gives a list of the back end's arrays."""
    for expected, found in zip(work(cpu), map(cuda.download, work(cuda)), strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(dtypes.as_bits(found), dtypes.as_bits(expected))


def test_runs(cuda):
    cases = [(0, 0, 0, 1), (5, 1000, 0, 1), (3, 7, 21, 300), (2**40, 3, 2**33, 5)]
    assert_twins(cuda, lambda backend: [backend.runs(*case) for case in cases])


@pytest.mark.parametrize("inverse", [False, True])
def test_permutations(cuda, inverse):
    def work(backend):
        for size in (1, 2, 5, 255, 256, 257, 4097, 10**6, 2**32 - 1, 2**32 + 1, 10**15, MAX_SIZE):
            indices = backend.upload(np.array([size - 1, *np.random.default_rng(0).integers(0, size, 300)]))
            backend.permute(Permutation.keyed(size, 7, size % 5), indices, inverse=inverse)
            yield indices

    assert_twins(cuda, work)


@pytest.mark.parametrize("sizes", [[1], [3, 2**40], [1, 300, 2, 10**6, 77]])
def test_mixing(cuda, sizes):
    rng = np.random.default_rng(0)
    leaves = [Leaf(range(*ends), int(rng.integers(2**63))) for ends in pairwise(offsets_of(sizes).tolist())]
    mixture = Mixture.of(leaves, list(map(Fraction, rng.random(len(sizes)))))
    positions = np.concatenate([np.arange(5000), rng.integers(0, MAX_SIZE, 300), [MAX_SIZE - 1]])

    def work(backend):
        for turn in (0, 2**100 + 1):
            backend.mix(backend.upload(mixture.table(turn)), rows := backend.upload(positions.copy()))
            yield rows

    assert_twins(cuda, work)


@pytest.mark.parametrize("length", [1, 31, 1100])
def test_token_matrices(cuda, length):
    rng = np.random.default_rng(length)

    def work(backend):
        for words, starts in stored:
            matrices = backend.empty((len(Part), len(starts), length), np.int64)
            backend.token_matrices(backend.upload(words), backend.upload(starts), list(Part), matrices)
            yield matrices

    stored = []
    for (low, high), kind in product([(0, 1), *RANGES], (gs.Windows, gs.Packs)):
        table = pa.table({name: documents(rng, 30, 1 + length // 3, low, high) for name in "ab"})
        source = (
            gs.Windows(table, "a", length)
            if kind is gs.Windows
            else gs.Packs(table, ["a", "b"], length, train_on="b", too_long="split")
        )
        (rows,) = open_source(source).read(DOCUMENTS)
        stored.append((rows.values.to_numpy(), rng.permutation(rows.offsets.to_numpy()[:-1])))
    assert_twins(cuda, work)


def test_an_index_outside_the_permutation_ends_and_is_left_alone(cuda):
    indices = cuda.upload(np.array([-1, 1, 2**40]))
    cuda.permute(Permutation.keyed(1, 0, 0), indices)
    assert cuda.download(indices).tolist() == [-1, 1, 2**40]


@pytest.mark.parametrize("dtype", [np.uint32, np.int64])
def test_inverting_places(cuda, dtype):
    places = np.random.default_rng(0).permutation(3000).astype(dtype)
    for backend in (cpu, cuda):
        index = backend.empty(3000, np.int64)
        assert backend.invert(backend.upload(places), index)
        assert backend.download(index).tolist() == np.argsort(places).tolist()
        assert not backend.invert(backend.upload(np.maximum(places, 1)), index)
        assert not backend.invert(backend.upload(places[1:]), index)


def packed(backend, slots, inputs):
    inputs = backend.upload_all(inputs)
    layout = blocks.fitting_layout(layout_of(slots, (None,) * len(inputs)), inputs)
    block = Block(layout, backend.empty((len(inputs[0]), layout.words), np.uint64))
    backend.pack(layout, inputs, block.words)
    return block


@pytest.mark.parametrize("seed", range(12))
def test_packing_joining_taking_and_gathering(cuda, monkeypatch, seed):
    if seed % 2:  # A grid too small for the work, as very many rows or matrices make it.
        monkeypatch.setattr(jit, "_MAX_BLOCKS", 2)
        monkeypatch.setattr(jit, "_MAX_LAYERS", 2)

    def work(backend):
        rng = np.random.default_rng(seed)
        slots = random_slots(rng)
        parts = [
            packed(backend, slots, [random_input(rng, slot, (n, w)) for slot in slots for w in slot.input_widths])
            for n in (1, 40, 0, 70)
        ]
        yield from (part.words for part in parts)
        joined = blocks.concatenate(backend, parts)
        for count in (0, 1, 601 if joined.layout.words < 500 else 17):
            rows = backend.upload(rng.integers(0, len(joined), count))
            yield backend.take_rows(joined.words, rows)
            for once in (False, True):
                yield from joined.layout.slot_views(backend.gather(joined.layout, joined.words, rows, once=once), count)

    assert_twins(cuda, work)


@pytest.mark.parametrize(("dtype", "shape"), [("u1", ()), ("f2", ()), ("f4", (3,)), ("i8", ()), ("u8", (2,))])
def test_lists(cuda, dtype, shape):
    def work(backend):
        rng = np.random.default_rng(0)
        offsets = offsets_of(np.array([0, 0, 900, *rng.integers(0, 4, 200), 0]))
        items = rng.integers(0, 256, (offsets[-1], *shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]
        lists = Lists(*backend.upload_all([items, offsets]))
        for rows in ([], [0, 1], [2], [0, *rng.integers(0, 204, 500), 203]):
            yield from blocks.take_lists(backend, lists, backend.upload(np.array(rows, np.int64)))

    assert_twins(cuda, work)


@pytest.mark.parametrize(
    "slots",
    [
        (Slot("int64"), Slot("float32", (768,), (768,))),
        (Slot("float32", (100,), (100,)), Slot("float64", (2,), (2,))),
        (Slot("int16", (8,), (8,)), Slot("int32", (6,), (2, 4)), Slot("uint8", (301,), (301,)), Slot("bool")),
        (Slot("int64", (300,), (300,)), Slot("int32", (5000,), (5000,)), Slot("float16", (3,), (3,))),
        (Slot("int32"),) * 300,
    ],
    ids=["unaligned", "aligned", "narrow", "wide", "too many for a kernel"],
)
def test_computed_rows_are_gathered_in_any_layout(cuda, slots):
    shuffle = Permutation.keyed(300, 1, 2)
    cases = [Runs(0, 0), Runs(3, 70), Runs(2, 1, 3, 50), Runs(7, 7, 21, 13, shuffle), Runs(0, 300, 0, 1, shuffle)]

    def work(backend):
        rng = np.random.default_rng(0)
        inputs = [
            rng.integers(-99, 99, (300, width)).astype(slot.dtype) for slot in slots for width in slot.input_widths
        ]
        block = packed(backend, slots, inputs)
        for rows in cases:
            yield from block.layout.slot_views(backend.gather(block.layout, block.words, rows), len(rows))

    assert_twins(cuda, work)


def test_the_reciprocal_divides_exactly_as_far_as_it_is_used():
    most = row_kernels._MAX_COMPUTED_ROWS
    for length in (1, 2, 3, 7, 1024, 25_000, 2**31 - 1, 2**31 + 1, most):
        reciprocal, last = row_kernels._computed(Runs(0, length))[2], (most - 1) // length * length
        for i in {0, length - 1, max(0, last - 1), last, most - 1}:
            assert (i + 1) * reciprocal >> 64 == i // length


@pytest.mark.parametrize("largest", [1, 40, 3000])
def test_the_offsets_and_widths_of_batches(cuda, largest):
    def work(backend):
        rng = np.random.default_rng(0)
        sizes = rng.integers(1, largest + 1, 30)
        lengths = rng.integers(0, 50, sizes.sum()) * (rng.random(sizes.sum()) < 0.5)
        offsets, bounds = backend.upload_all([offsets_of(lengths), offsets_of(sizes)])
        yield from (backend.batch_offsets(offsets, bounds), backend.longest(offsets, bounds))
        yield backend.repeat(backend.runs(-5, len(lengths), 0, 1), offsets, int(lengths.sum()))

    assert_twins(cuda, work)


def awkward_values(source):
    """All values of a narrow type. Of a wide one: random bits, and ties and their neighbours at every magnitude."""
    carrier, rng = dtypes.carrier(source), np.random.default_rng(0)
    bits = 8 * carrier.itemsize
    if bits <= 16:
        return np.arange(2 if source == "bool" else 2**bits).astype(f"u{carrier.itemsize}").view(carrier)
    random = rng.integers(0, 2**bits, 20_000, np.uint64)
    if source == "float64":  # Most doubles are far outside the narrower types.
        random[::2] = (rng.random(10_000) * 2.0 ** rng.integers(-155, 135, 10_000)).view(np.uint64)
    elif source not in dtypes.FLOATS:
        random[::2] >>= rng.integers(0, bits, 10_000, np.uint64)
    place = rng.integers(0, bits, len(random), np.uint64)
    ties = (random >> place | 1) << place
    special = np.array([0, 1, 2 ** (bits - 1), 2**bits - 1, dtypes.INFINITY_BITS.get(source, 2)], np.uint64)
    every = [random, ties, ties + 1, ties - 1, special, special + 1, special - 1, special ^ 2 ** (bits - 1)]
    return np.concatenate(every).astype(f"u{carrier.itemsize}").view(carrier)


@pytest.mark.parametrize("source", dtypes.NAMES)
def test_casts_round_alike_and_keep_denormals(cuda, source):
    given = awkward_values(source)
    assert_twins(cuda, lambda backend: [backend.cast_to_float(backend.upload(given), source, t) for t in dtypes.FLOATS])


def texts(backend, items):
    return from_arrow(pa.array(items, pa.large_binary())).map(backend.upload)


def test_hashes(cuda):
    rng = np.random.default_rng(0)
    strings, numbers = [rng.bytes(size) for size in [*range(100), 1000]], rng.integers(-(2**63), 2**63 - 1, 300)

    def work(backend):
        yield from (backend.hash_items(texts(backend, items)) for items in (strings, [b""], []))
        yield backend.hash_items(Vector(300, values=backend.upload(numbers)))

    assert_twins(cuda, work)


def test_a_look_up_tells_apart_strings_whose_hashes_collide(cuda):
    def codes(known, wanted):
        directory, hashes, places = cuda.upload_all([np.array([0, 3, 3]), np.array([4, 5, 5], "u8"), np.arange(3)])
        wanted_hashes = cuda.upload(np.array([5, 5, 5, 5, 2**63], "u8"))
        return cuda.download(
            cuda.look_up([Lookup(63, directory, hashes, places, known)], wanted, wanted_hashes)
        ).tolist()

    assert codes(texts(cuda, ["x", "ab", "ac"]), texts(cuda, ["ac", "ab", "abc", "x", "ab"])) == [3, 2, 0, 0, 0]
    assert codes(*(Vector(n, values=cuda.runs(0, n, 0, 1)) for n in (3, 5))) == [2, 2, 2, 2, 0]


def test_masks(cuda):
    for count, first in product((4, 8, 513), (0, 3)):
        valid = np.random.default_rng(count).random(count) < 0.5
        mask = values.pack_mask(cuda.upload(valid))
        expected = np.packbits(valid, bitorder="little").tobytes()
        assert cuda.download(mask).tobytes() == expected.ljust(-(-count // 512) * 64, b"\0")
        assert cuda.download(values.unpack_mask(mask, first, count - first)).tolist() == valid[first:].tolist()


def test_an_array_that_is_not_contiguous_is_refused(cuda):
    with pytest.raises(ValueError, match="not contiguous"):
        cuda.permute(Permutation.keyed(9, 0, 0), cuda.runs(0, 8, 0, 1)[::2])


def test_rows_and_list_items_past_2_to_the_32_are_reached(simulated):
    rows = 2**32 + 8
    no_reserve = 0x4000  # Pages that are never touched take no memory.
    pages = np.frombuffer(mmap.mmap(-1, 8 * rows, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve), np.uint8)
    pages.view(np.uint64)[-3:] = 11, 12, 13
    words = arrays.ndarray((rows, 1), np.uint64, arrays.MemoryPointer(Allocation(8 * rows, 0, buffer=pages), 0))
    last, layout = simulated.runs(rows - 3, 3, 0, 1), layout_of((Slot("int64"),), (None,))
    found = [
        simulated.take_rows(words, last),
        layout.slot_views(simulated.gather(layout, words, last), 3)[0],
        blocks.take_lists(simulated, Lists(words, simulated.runs(rows - 3, 1, 3, 2)), simulated.runs(0, 1, 0, 1))[0],
    ]
    assert [simulated.download(array).ravel().tolist() for array in found] == [[11, 12, 13]] * 3


@pytest.mark.parametrize("dtype", ["int8", "int64"])
@pytest.mark.parametrize("sizes", [[1], [700, 3, 300]])
def test_keys_of_two_tables_are_laid_out_as_on_the_cpu(cuda, sizes, dtype):
    rng, rows, tables = np.random.default_rng(0), sum(sizes), []
    for keys, longest in (([3, 0, 5], [40, 2]), ([4, 1, 2], [])):
        counts = np.column_stack([rng.integers(0, most + 1, rows) for most in [*longest, 1, 1, 1][:3]])
        offsets = np.append(0, counts[:, : len(longest)].sum(axis=1).cumsum())
        items, scalars = (rng.integers(0, 99, shape, dtype) for shape in (offsets[-1], (rows, 3 - len(longest))))
        tables.append(KeyedRows(np.array(keys), len(longest), counts.astype(np.uint32), items, offsets[:-1], scalars))
    bounds = np.cumsum([0, *sizes])
    *found, edges = cuda.key_major([KeyedRows(*one[:2], *cuda.upload_all(one[2:])) for one in tables], bounds)
    expected = cpu.key_major(tables, bounds)
    assert [array.tolist() for array in (*map(cuda.download, found), edges)] == [array.tolist() for array in expected]


def test_a_warp_writes_32_neighbouring_elements_of_each_output(simulated, machine, monkeypatch):
    backend, count = simulated, 200
    numbers, shuffled = backend.upload_all([np.arange(count + 1) % 100, np.random.default_rng(0).permutation(count)])
    offsets, text = backend.runs(0, count + 1, 0, 1), texts(backend, [b"abc"] * count)
    scalars = packed(backend, (Slot("int8"), Slot("int64")), [np.ones(count, np.int8), np.arange(count) << 55])
    matrices = [packed(backend, (Slot(t, (3,), (3,)),), [np.ones((count, 3), t)]) for t in ("int32", "float32")]
    vectors = packed(backend, (Slot("float32", (768,), (768,)),), [np.ones((3, 768), np.float32)])
    hashes, wide = backend.hash_items(text), backend.xp.zeros((count, 5), np.uint64)
    lookup = Lookup(63, backend.xp.zeros(3, np.int64), hashes, offsets, text)
    words, copied = backend.empty(scalars.words.shape, np.uint64), backend.empty(count, np.int64)
    inputs = backend.upload_all([np.ones(count, np.int8), np.arange(count) << 55])

    machine.threads_run = 32
    backend.pack(scalars.layout, inputs, words)
    backend.copy_lists(numbers, shuffled, offsets, count, copied, offsets)
    outputs = [
        *(words, backend.runs(0, 3, 5, count), backend.take_rows(wide, shuffled)),
        *(backend.list_offsets(offsets, shuffled)[0], backend.cast_to_float(numbers, "int64", "float16")),
        *(backend.hash_items(text), backend.look_up([lookup], text, hashes)),
        *scalars.layout.slot_views(backend.gather(scalars.layout, scalars.words, shuffled), count),
    ]
    monkeypatch.setattr(jit, "_MAX_LAYERS", 1)  # So that the first warp is also the first of the matrix.
    outputs += [m.layout.slot_views(backend.gather(m.layout, m.words, shuffled, once=True), count)[0] for m in matrices]
    for output in outputs:
        assert written(backend, output) == list(range(32))
    assert written(backend, copied) == list(range(count))  # A whole tile.
    assert written(backend, backend.gather(vectors.layout, vectors.words, Runs(0, 3)).view(np.uint32)) == list(
        range(768)
    )


def written(backend, output):
    return np.flatnonzero((backend.download(output).reshape(-1, 1).view(np.uint8) != POISON).any(axis=1)).tolist()
