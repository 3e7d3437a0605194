"""What the documented rules make of an Arrow column, worked out in plain Python."""

import math
from itertools import accumulate, pairwise

import pyarrow as pa
import pytest

import gpu_shuffle as gs
from tests.support import data

FILL = 1
NAN = "NaN"
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
types = pa.types


def is_list(type):
    return isinstance(type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(type):
    type = type.value_type if types.is_dictionary(type) else type
    return not types.is_nested(type) and ("string" in str(type) or "binary" in str(type))


def is_number(type):
    return not (types.is_nested(type) or is_text(type))


def comparable(value):
    """With NaN as something that equals itself."""
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    return NAN if isinstance(value, float) and math.isnan(value) else value


def values(array):
    """Python values, with times in microseconds, dates in days, decimals as floats and maps as lists."""
    if isinstance(array, pa.ChunkedArray):
        return [value for chunk in array.chunks for value in values(chunk)]
    type = array.type
    if types.is_dictionary(type):
        return values(array.dictionary_decode())
    if types.is_map(type):
        return values(array.cast(pa.list_(pa.struct({"key": type.key_type, "value": type.item_type}))))
    if is_list(type):
        items, ends = values(array.flatten()), accumulate(array.value_lengths().fill_null(0).to_pylist(), initial=0)
        rows = [items[first:stop] for first, stop in pairwise(ends)]
    elif types.is_struct(type):
        rows = [dict(zip(type.names, row, strict=True)) for row in zip(*map(values, array.flatten()), strict=True)]
    elif types.is_temporal(type):
        ticks = array.view(pa.int64() if type.bit_width == 64 else pa.int32()).fill_null(0).to_pylist()
        rows = ticks if types.is_date32(type) else [tick * NANOSECONDS[type.unit] // 1000 for tick in ticks]
    elif types.is_decimal(type):
        rows = [float(value or 0) for value in array.to_pylist()]
    else:
        rows = comparable(array.to_pylist())
    return [row if valid else None for row, valid in zip(rows, array.is_valid().to_pylist(), strict=True)]


def loadable(name, array):
    """For a column or each of its fields: its name, a spec, and its rows. A refused one has no spec."""
    type = array.type
    if types.is_struct(type):
        if type.names != ["type", "size", "indices", "values"]:  # Spark vectors have a test of their own.
            yield name, None, None
        for field, child in zip(type, array.flatten(), strict=True):
            yield from loadable(f"{name}.{field.name}", child)
        return
    rows, item = values(array), type.value_type if is_list(type) else type
    if shape := _regular_shape(array):
        yield name, gs.Column(name, fill=FILL), [_dense(row, shape) for row in rows]
    elif not (is_number(item) or is_text(item)):
        yield name, None, None
    elif is_text(item):
        yield name, name, rows
    elif is_list(type):
        yield name, gs.Ragged(name, fill=FILL), [_filled(row or []) for row in rows]
    elif None in rows:
        yield name, gs.Column(name, fill=FILL), _filled(rows)
    else:
        yield name, name, rows


def check_loader(source, table, batch_size=64, **options):
    """A shuffled epoch of `source` has `table`'s rows, and each column that is no tensor is refused by name."""
    cases = [case for name in table.column_names for case in loadable(name, table[name])]
    columns = {name: spec for name, spec, _ in cases if spec} | {"_row": "_row"}
    with gs.Loader(source, batch_size, columns=columns, **options) as loader:
        got = comparable(data.columns(loader))
    assert sorted(got["_row"]) == list(range(len(table)))
    for name, spec, rows in cases:
        if spec:
            assert got[name] == [rows[row] for row in got["_row"]], name
        else:
            with pytest.raises(ValueError, match=f"Column '{name}' (holds|has lists|has only null).* leave it out"):
                list(gs.Loader(source, batch_size, columns={name: gs.Column(name, fill=FILL)}, **options))


def check_frames(source, table, batch_size=64, **options):
    """`ShufflingDataset` gives `table`'s rows in a loader's order, with the same types in every frame."""
    with gs.Loader(source, batch_size, columns=["_row"], device="cpu") as loader:
        want = table.take(data.columns(loader)["_row"])
    with gs.ShufflingDataset(source, 1, 1, batch_size, 0, **options) as dataset:
        frames = list(dataset)
    assert sorted(frames[0].columns) == sorted(table.column_names)
    assert all(list(frame.dtypes) == list(frames[0].dtypes) for frame in frames)
    for field in table.schema:
        got = [row for frame in frames for row in values(_arrow(frame[field.name], field.type))]
        assert _nan_as_null(got) == _nan_as_null(values(want[field.name])), field.name


def _arrow(series, type):
    if hasattr(series, "to_arrow"):
        return series.to_arrow()
    return pa.array(series, _as_in_frames(type) if series.dtype == object else None, from_pandas=True)


def _as_in_frames(type):
    if types.is_map(type):
        return _as_in_frames(pa.list_(pa.struct({"key": type.key_type, "value": type.item_type})))
    if types.is_struct(type):
        return pa.struct({field.name: _as_in_frames(field.type) for field in type})
    if types.is_dictionary(type):
        return type.value_type
    if types.is_timestamp(type) and type.unit == "s":  # Parquet has no such unit.
        return pa.timestamp("ms", type.tz)
    return pa.list_(_as_in_frames(type.value_type)) if is_list(type) else type


def _regular_shape(array):
    """Of lists of lists of numbers, if each level has one length."""
    array, shape = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array, []
    while is_list(array.type):
        lengths = set(array.value_lengths().to_pylist()) - {None}
        if types.is_fixed_size_list(array.type):
            lengths = {array.type.list_size}
        shape.append(lengths or ({0} if {0} in shape else set()))
        array = array.flatten()
    regular = len(shape) > 1 and is_number(array.type) and all(len(lengths) == 1 for lengths in shape)
    return [lengths.pop() for lengths in shape] if regular else None


def _dense(row, shape):
    return [_dense(item, shape[1:]) for item in row or [None] * shape[0]] if shape else _filled([row])[0]


def _filled(rows):
    return [FILL if row is None or row is NAN else row for row in rows]


def _nan_as_null(value):
    if isinstance(value, dict):
        return {key: _nan_as_null(item) for key, item in value.items()}
    return [_nan_as_null(item) for item in value] if isinstance(value, list) else None if value is NAN else value
