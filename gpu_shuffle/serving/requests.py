"""From the rows that an `Encoder` is given to an Arrow array for each column."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_shuffle.common import arrow_types, checks
from gpu_shuffle.sources.fields import MAP_FIELDS
from gpu_shuffle.sources.fragments import ROW
from gpu_shuffle.sources.opening import open_source

WHERE = "the rows"

_plain = lru_cache(256)(arrow_types.plain)


def read_columns(rows: Any, names: Collection[str], whole: Collection[str]) -> dict[str, pa.Array]:
    """In plain types. Python's values leave the null type wherever they show no other."""
    if isinstance(rows, Mapping):
        if all(isinstance(values, list | tuple) for values in rows.values()):
            return _from_lists(rows, names)
    elif checks.is_list(rows) and all(isinstance(row, Mapping) for row in rows):
        given = dict.fromkeys(name for row in rows for name in row)
        return _from_lists({name: [row.get(name) for row in rows] for name in given}, names)
    elif isinstance(rows, str | os.PathLike | Sequence):  # A request's text must never be opened as a path.
        raise TypeError(f"An Encoder takes a dict of lists, a list of dicts or a frame, got a {type(rows).__name__}.")
    return _from_frame(rows, names, whole)


def _from_frame(frame: Any, names: Collection[str], whole: Collection[str]) -> dict[str, pa.Array]:
    if isinstance(frame, Mapping):
        for name, values in frame.items():
            if not (checks.is_list(values) or getattr(values, "shape", None) or hasattr(values, "null_count")):
                raise TypeError(
                    f"In a dict of rows, each value has an item for each row, but {name!r} is a "
                    f"{type(values).__name__}. Pass one row as a list of one dict: encoder([row])."
                )
    scan = open_source(frame).as_whole(whole)
    types = {name: scan.type_of(name) for name in names}
    pieces = [piece for fragment in scan.fragments for piece in fragment.read(types)]
    columns = {name: pa.concat_arrays([piece[name] for piece in pieces]) for name in names}
    for name, array in columns.items():
        stored = {arrow_types.plain(type) for _, type in scan.stored_types(name)}
        if stored == {pa.null()} or stored == {pa.large_list(pa.null())}:
            columns[name] = pa.array(array.to_pylist(), stored.pop())
    return columns


def _from_lists(lists: Mapping[str, Sequence[Any]], names: Collection[str]) -> dict[str, pa.Array]:
    counts = {len(values): name for name, values in lists.items()}
    if len(counts) > 1:
        shown = " and ".join(f"{name!r} has {count:,}" for count, name in list(counts.items())[:2])
        raise ValueError(f"The lists of a dict must have the same number of rows, but {shown}. Make them equal.")
    if not (count := next(iter(counts), 0)):
        raise ValueError("There are no rows to encode. Pass at least one.")
    return {
        name: pa.array(np.arange(count)) if name == ROW else _to_arrow(name, lists.get(name) or _field(lists, name))
        for name in names
    }


def _to_arrow(name: str, values: Sequence[Any]) -> pa.Array:
    try:
        type = _plain(pa.infer_type(values))
        try:
            return pa.array(values, type)
        except OverflowError:
            return pa.array(values, arrow_types.with_leaf(type, pa.uint64()))
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise TypeError(f"Column {name!r} of {WHERE} has no Arrow type: {error}. Give its values one type.") from None


def _field(lists: Mapping[str, Sequence[Any]], name: str) -> Sequence[Any]:
    """Taken out in Python, since Arrow cannot tell a map from a struct or from lists."""
    column, *path = name.split(".")
    found = set[bool]()

    def within(value: Any, path: Sequence[str]) -> Any:
        if value is None or not path:
            return value
        step, *rest = path
        if isinstance(value, Mapping) and (step in value or step not in MAP_FIELDS):
            found.update([step in value] if not rest or step not in value else [])
            return within(value.get(step), rest)
        if isinstance(value, tuple) and len(value) == 2 and step in MAP_FIELDS and not isinstance(value[0], Mapping):
            return within(value[MAP_FIELDS.index(step)], rest)
        if isinstance(value, Mapping | list | tuple | np.ndarray):
            return [within(item, path) for item in (value.items() if isinstance(value, Mapping) else value)]
        found.add(False)
        return None

    values = within(list(lists[column]), path) if column in lists else None
    if values is None or found == {False}:
        raise ValueError(
            f"There is no column {name!r} in {WHERE}. {checks.suggestion(name, map(str, lists))} Pass None for a "
            "value that is missing."
        )
    return list(values)
