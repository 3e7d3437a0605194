"""Seeded tables of random schemas, null patterns and file splits, against a plain `take`."""

import decimal
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpu_shuffle as gs
from tests.support import data, oracle

INTEGERS = [pa.from_numpy_dtype(code) for code in "bhiqBHIQ"]
FLOATS = [pa.float16(), pa.float32(), pa.float64()]
TIMES = [
    *(pa.timestamp(unit, zone) for unit, zone in [("s", None), ("ms", "UTC"), ("us", "Asia/Tokyo"), ("ns", None)]),
    *(pa.duration("s"), pa.duration("ns"), pa.date32(), pa.time32("ms"), pa.time64("us")),
]
DECIMALS = [pa.decimal128(7, 2), pa.decimal128(18, 0), pa.decimal128(38, 20), pa.decimal256(50, 3)]
TEXTS = [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]
LEAVES = [pa.bool_(), *INTEGERS, *FLOATS, *TIMES, *DECIMALS, *TEXTS]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_type(rng, depth=0):
    kind = rng.integers(8 if depth < 2 else 4)
    if kind < 4:
        return pick(rng, LEAVES[:-1] if depth else LEAVES)
    if kind == 7:
        return pa.struct({name: random_type(rng, depth + 1) for name in "xy"})
    item = random_type(rng, depth + 1)
    return [pa.list_(item), pa.large_list(item), pa.list_(item, 3)][kind - 4]


def random_nulls(rng, count):
    patterns = [np.zeros(count, bool)] * 3 + [rng.random(count) < share for share in (0.05, 0.5, 1)]
    return pick(rng, [*patterns, np.arange(count) < count // 2])


def random_array(rng, type, count):
    nulls, types = random_nulls(rng, count), pa.types
    if types.is_struct(type):
        fields = [random_array(rng, field.type, count) for field in type]
        return pa.StructArray.from_arrays(fields, type.names, mask=pa.array(nulls))
    if types.is_fixed_size_list(type):
        items = random_array(rng, type.value_type, count * type.list_size)
        return pa.FixedSizeListArray.from_arrays(items, type=type, mask=pa.array(nulls))
    if oracle.is_list(type):
        offsets = np.concatenate([[0], np.cumsum(rng.integers(0, pick(rng, [1, 3, 9]), count) * ~nulls)])
        items = random_array(rng, type.value_type, int(offsets[-1]))
        return pa.LargeListArray.from_arrays(offsets, items, mask=pa.array(nulls)).cast(type)
    if oracle.is_text(type):
        return pa.array(["aé"[n % 2] * n for n in rng.integers(0, 20, count)], pa.string(), nulls).cast(type)
    if types.is_decimal(type):
        digits = ["".join(map(str, rng.integers(0, 10, pick(rng, [3, type.precision])))) for _ in range(count)]
        return pa.array([decimal.Decimal(f"{pick(rng, '+-')}{d}e-{type.scale}") for d in digits], type, nulls)
    if types.is_boolean(type):
        return pa.array(rng.random(count) < 0.5, mask=nulls)
    if types.is_floating(type):  # Any bits at all: denormals, infinities and NaN.
        return pa.array(np.frombuffer(rng.bytes(count * type.byte_width), type.to_pandas_dtype()), mask=nulls)
    if types.is_temporal(type):
        ticks = rng.integers(0 if types.is_time(type) else -500_000, 500_000, count)
        return pa.array(ticks.astype(f"i{type.byte_width}"), mask=nulls).view(type)
    limits = np.iinfo(type.to_pandas_dtype())
    ends = sorted(int(end) for end in rng.integers(limits.min, min(limits.max, 2**63 - 1), 2, endpoint=True))
    low, high = pick(rng, [ends, (limits.min, min(limits.max, 2**63 - 1)), (ends[0], ends[0]), (0, 5)])
    return pa.array(rng.integers(low, high, count, endpoint=True), mask=nulls).cast(type)


def random_source(folder, seed):
    rng = np.random.default_rng(seed)
    rows = int(pick(rng, [1, 9, 64, 150]))
    table = pa.table({f"c{i}": random_array(rng, random_type(rng), rows) for i in range(10)})
    for index, (first, stop) in enumerate(pairwise([0, *sorted(rng.integers(0, rows + 1, rng.integers(4))), rows])):
        pq.write_table(
            table[first:stop].select(rng.permutation(table.column_names)),
            folder / f"part-{index}.parquet",
            row_group_size=pick(rng, [17, 1000]),
            compression=pick(rng, ["none", "snappy", "zstd"]),
            use_dictionary=pick(rng, [True, False]),
            write_statistics=pick(rng, [True, False]),
            data_page_version=pick(rng, ["1.0", "2.0"]),
            use_compliant_nested_type=pick(rng, [True, False]),
        )
    return table, int(pick(rng, [7, 32, 200]))


@pytest.mark.parametrize("seed", range(12))
def test_tensors(tmp_path, seed, device, engine):
    seed = 2 * seed + isinstance(engine, gs.Resident)
    oracle.check_loader(tmp_path, *random_source(tmp_path, seed), device=device, engine=engine)


@pytest.mark.parametrize("seed", range(100, 108))
def test_frames(tmp_path, seed, engine):
    seed = 2 * seed + isinstance(engine, gs.Resident)
    oracle.check_frames(tmp_path, *random_source(tmp_path, seed), device="cpu", engine=engine)


@pytest.mark.parametrize("seed", range(200, 208))
def test_slices_of_tables_in_memory(tmp_path, seed, device):
    table, batch_size = random_source(tmp_path, seed)
    table = pa.concat_tables([table, table])[len(table) // 3 :]
    oracle.check_loader(table, table, batch_size, device=device)


@pytest.mark.parametrize("seed", range(6))
def test_matrices_and_padding(tmp_path, seed, device, engine):
    rng, rows = np.random.default_rng(seed), 90
    widths = [int(width) for width in rng.integers(1, 5, 3)]
    leaves = [pick(rng, [pa.int8(), pa.int32(), pa.uint16(), pa.float64(), pa.bool_(), DECIMALS[0]]) for _ in range(4)]
    table = {f"m{i}": random_array(rng, pa.list_(leaves[i], width), rows) for i, width in enumerate(widths)}
    if table["m1"].null_count < rows:  # A width that only the rows tell.
        table["m1"] = table["m1"].cast(pa.list_(leaves[1]))
    table["ragged"] = random_array(rng, pa.list_(leaves[3]), rows)
    columns = {name: gs.Column(name, fill=1) for name in ("m0", "m1", "m2")}
    columns["stack"] = gs.Stack(list(columns), dtype="float64", fill=1)
    columns |= {"padded": gs.Padded("ragged", fill=1, max_length=4, multiple_of=3), "_row": "_row"}
    source = data.write(tmp_path, table, files=3, row_group_size=20)
    got = data.columns(gs.Loader(source, 16, columns=columns, device=device, engine=engine))

    def want(name, width):
        rows = oracle.values(table[name].take(got["_row"]))
        return [[1 if item in (None, oracle.NAN) else item for item in row or [None] * width] for row in rows]

    matrices = [want(f"m{i}", width) for i, width in enumerate(widths)]
    assert [got["m0"], got["m1"], got["m2"]] == matrices
    assert got["stack"] == [a + b + c for a, b, c in zip(*matrices, strict=True)]
    assert got["padded"] == [row[:4] for row in want("ragged", 0)]
