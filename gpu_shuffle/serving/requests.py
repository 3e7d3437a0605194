"""The rows that an `Encoder` is given, as columns."""

import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from datetime import date, datetime
from functools import lru_cache
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.common import arrow_types, checks
from gpu_shuffle.sources.fields import MAP_FIELDS, null_items, with_items
from gpu_shuffle.sources.fragments import ROW
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.sources.schemas import conform

WHERE = "the rows"

_FEW_ROWS = 16
_PYTHON_TYPES = {bool: "bool", int: "int64", float: "double", str: "large_string", bytes: "large_binary"}

_plain = lru_cache(256)(arrow_types.plain)


class Wanted(NamedTuple):
    """The columns that some specs read."""

    names: Sequence[str]
    whole: Collection[str]
    assumed: Mapping[str, pa.DataType]
    """For where the values show no type."""
    ids: Mapping[str, pa.DataType]
    """Those that get codes, each with the type for its numbers: uint64 where its vocabulary has that."""


class Request:
    """Python's values leave the null type wherever they show no other."""

    def __init__(self, rows: Any, wanted: Wanted) -> None:
        columns, self._wanted = _columns(rows, wanted), wanted
        self.count = len(columns[wanted.names[0]])
        self.types: dict[str, str] = {}
        """Plain types, as text."""
        self.scalars: dict[str, Sequence[Any]] = {}
        """The columns that are simple Python values, and so need no array of their own."""
        self._arrays: dict[str, pa.Array] = {}
        for name, values in columns.items():
            kind = None if isinstance(values, pa.Array) else _scalar_type(frozenset(map(type, values)))
            if kind and self._is_as_wanted(name, kind, values):
                self.types[name], self.scalars[name] = kind, values
            else:
                self._arrays[name] = self._typed(name, values)
                self.types[name] = str(self._arrays[name].type)

    def array(self, name: str) -> pa.Array:
        return self._typed(name, self.scalars[name]) if name in self.scalars else self._arrays[name]

    def _is_as_wanted(self, name: str, kind: str, values: Sequence[Any]) -> bool:
        if kind == "int64" and not all(-(2**63) <= value < 2**63 for value in values if value):
            return False
        if kind == "null":
            return name not in self._wanted.assumed
        ids = self._wanted.ids.get(name)
        return ids is None or (kind not in ("double", "float") and not pa.types.is_uint64(ids))

    def _typed(self, name: str, values: Any) -> pa.Array:
        array = values if isinstance(values, pa.Array) else _to_arrow(name, values)
        ids, item = self._wanted.ids.get(name), arrow_types.item_type(array.type)
        if ids is not None and (pa.types.is_floating(item) or (pa.types.is_integer(item) and ids == pa.uint64())):
            array = _as_ids(name, array, ids)
        if pa.types.is_null(arrow_types.item_type(array.type)):
            return conform(array, self._wanted.assumed.get(name, array.type), name, WHERE)
        return array


def _as_ids(name: str, array: pa.Array, type: pa.DataType) -> pa.Array:
    """JSON and pandas make floats of integers, and NaN of a missing string."""
    if arrow_types.is_list(array.type):
        return with_items(array, lambda items: _as_ids(name, items, type))
    if pa.types.is_floating(array.type):
        if array.is_null(nan_is_null=True).false_count == 0:
            return pa.nulls(len(array))
        if (largest := pc.max(pc.abs(array)).as_py()) >= 2 ** np.finfo(array.type.to_pandas_dtype()).nmant * 2:
            raise ValueError(
                f"Column {name!r} of {WHERE} has the float {largest}, which may be a rounded id. Pass integers."
            )
    return conform(array, type, name, WHERE)


@lru_cache(256)
def _scalar_type(types: frozenset[type]) -> str | None:
    """What Arrow would infer for values of these types, if they are simple."""
    if not (given := types - {NoneType}):
        return "null"
    if len(given) > 1:
        return "double" if given == {int, float} else None
    (only,) = given
    if issubclass(only, np.integer | np.float32 | np.float64) and not issubclass(only, np.timedelta64):
        return str(pa.from_numpy_dtype(only))
    return _PYTHON_TYPES.get(only)


def _columns(rows: Any, wanted: Wanted) -> Mapping[str, Any]:
    if isinstance(rows, Mapping):
        lists = {name: list(values) if _is_short_vector(values) else values for name, values in rows.items()}
        if all(isinstance(values, list | tuple) for values in lists.values()):
            return _from_lists(lists, wanted.names)
    elif checks.is_list(rows) and all(isinstance(row, Mapping) for row in rows):
        given = dict.fromkeys(name for row in rows for name in row)
        return _from_lists({name: [row.get(name) for row in rows] for name in given}, wanted.names)
    elif isinstance(rows, str | os.PathLike | Sequence):  # A request's text must never be opened as a path.
        raise TypeError(f"An Encoder takes a dict of lists, a list of dicts or a frame, got a {type(rows).__name__}.")
    return _from_frame(rows, wanted.names, wanted.whole)


def _is_short_vector(values: Any) -> bool:
    return type(values) is np.ndarray and values.ndim == 1 and len(values) <= _FEW_ROWS and values.dtype.kind in "iuf"


def _from_frame(frame: Any, names: Collection[str], whole: Collection[str]) -> dict[str, pa.Array]:
    if isinstance(frame, Mapping):
        for name, values in frame.items():
            if not (checks.is_list(values) or getattr(values, "shape", None) or hasattr(values, "null_count")):
                raise TypeError(
                    f"In a dict of rows, each value has an item for each row, but {name!r} is a "
                    f"{type(values).__name__}. Pass one row as a list of one dict: encoder([row])."
                )
    scan = open_source(frame).as_whole(whole)
    # Where no row has anything in a column, there is no telling which fields it lacks.
    roots = {name: name.partition(".")[0] for name in names if name not in scan.names}
    read = {name: root for name, root in roots.items() if root in scan.names and scan.is_untyped(root)}
    types = {column: scan.type_of(column) for column in map(read.get, names, names)}
    pieces = [piece for fragment in scan.fragments for piece in fragment.read(types)]
    arrays = {column: pa.concat_arrays([piece[column] for piece in pieces]) for column in types}
    arrays |= {column: null_items(arrays[column]) for column in types if scan.is_untyped(column)}
    return {name: arrays[read.get(name, name)] for name in names}


def _from_lists(lists: Mapping[str, Sequence[Any]], names: Collection[str]) -> dict[str, Sequence[Any]]:
    counts = {len(values): name for name, values in lists.items()}
    if len(counts) > 1:
        shown = " and ".join(f"{name!r} has {count:,}" for count, name in list(counts.items())[:2])
        raise ValueError(f"The lists of a dict must have the same number of rows, but {shown}. Make them equal.")
    if not (count := next(iter(counts), 0)):
        raise ValueError("There are no rows to encode. Pass at least one.")
    return {name: list(range(count)) if name == ROW else lists.get(name) or _field(lists, name) for name in names}


def _to_arrow(name: str, given: Sequence[Any]) -> pa.Array:
    try:
        values = list(map(_as_arrow_takes, given))
        if {date, datetime} <= set(map(type, values)):
            raise TypeError("it has both dates and times")
        inferred = _plain(pa.infer_type(values, from_pandas=True))
        if pa.types.is_floating(arrow_types.innermost(inferred)):
            return pa.array(values, inferred)
        try:
            return pa.array(values, inferred, from_pandas=True)  # NaN is how pandas spells a gap in any type.
        except OverflowError:
            return pa.array(values, arrow_types.with_leaf(inferred, pa.uint64()), from_pandas=True)
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise TypeError(f"Column {name!r} of {WHERE} has no Arrow type: {error}. Give its values one type.") from None


def _as_arrow_takes(value: Any) -> Any:
    """Arrow takes no tensor and no matrix, and would take an empty array's type for the column's."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()[()]
    if isinstance(value, np.ndarray) and (value.ndim > 1 or not value.size):
        return list(map(_as_arrow_takes, value))
    return value


def _field(lists: Mapping[str, Sequence[Any]], name: str) -> Sequence[Any]:
    """Taken out in Python, since Arrow cannot tell a map's pairs from lists."""
    column, *path = name.split(".")
    found = set[bool]()

    def within(value: Any, path: Sequence[str]) -> Any:
        if value is None or not path:
            return value
        step, *rest = path
        if isinstance(value, Mapping):
            found.update([step in value] if not rest or step not in value else [])
            return within(value.get(step), rest)
        if not isinstance(value, list | tuple | np.ndarray):
            found.add(False)
            return None
        if step in MAP_FIELDS and len(value) == 2 and isinstance(value[0], str | bytes | numbers.Number):
            return within(value[MAP_FIELDS.index(step)], rest)
        return [within(item, path) for item in value]

    values = [within(value, path) for value in lists[column]] if column in lists else None
    if values is None or found == {False}:
        as_pairs = ", and a map as a list of pairs" if set(path) & set(MAP_FIELDS) else ""
        raise ValueError(
            f"There is no column {name!r} in {WHERE}. {checks.suggestion(name, map(str, lists))} Pass a value that "
            f"is missing as None{as_pairs}."
        )
    return values
