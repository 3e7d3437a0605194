"""What a source's columns hold, from one pass over its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.common import arrow_types
from gpu_shuffle.sources.fields import field_names
from gpu_shuffle.sources.scan import Scan

MAX_DISTINCT = 100_000
_MAX_MEAN_LABEL_BYTES = 64


@dataclass
class Profile:
    """The range, NaN and distinct values are those of the items, in a column of lists."""

    name: str
    type: pa.DataType | None
    problem: str | None = None
    """Why the column cannot be read, if it cannot."""
    nulls: int = 0
    inner_nulls: int = 0
    nans: int = 0
    items: int = 0
    ends: pa.Array | None = None
    """The least and the greatest number."""
    lengths: list[tuple[int, int] | None] = field(default_factory=list)
    """The shortest and longest list at each level."""
    distinct: pa.Array | None = None
    """Of strings, unless they are too many or too long to be labels."""

    def add(self, array: pa.Array) -> None:
        self.nulls += array.null_count
        array, level = array.storage if isinstance(array, pa.ExtensionArray) else array, 0
        while arrow_types.is_list(array.type):
            self._add_lengths(level, pc.list_value_length(array).drop_null())
            array, level = array.flatten(), level + 1
            self.inner_nulls += array.null_count
        array = array.drop_null()
        if arrow_types.is_text(array.type):
            self._add_text(array)
        elif arrow_types.is_number(array.type):
            self._add_numbers(array)
        self.items += len(array)

    def _add_lengths(self, level: int, lengths: pa.Array) -> None:
        if level == len(self.lengths):
            self.lengths.append(None)
        if len(lengths):
            found = [*pc.min_max(lengths).as_py().values(), *(self.lengths[level] or ())]
            self.lengths[level] = min(found), max(found)

    def _add_text(self, array: pa.Array) -> None:
        if self.items and self.distinct is None:
            return
        seen = pc.unique(pa.chunked_array([array] if self.distinct is None else [self.distinct, array]))
        like_labels = len(seen) <= MAX_DISTINCT and seen.nbytes <= (_MAX_MEAN_LABEL_BYTES + 8) * (len(seen) + 1)
        self.distinct = seen if like_labels else None

    def _add_numbers(self, array: pa.Array) -> None:
        if pa.types.is_float16(array.type):
            array = array.cast(pa.float32())
        if pa.types.is_floating(array.type) and (nans := pc.sum(pc.is_nan(array)).as_py()):
            self.nans += nans
            array = array.filter(pc.invert(pc.is_nan(array)))
        if len(array):
            both = pa.chunked_array([array] if self.ends is None else [self.ends, array])
            # Arrow finds no extremes of durations.
            found = pc.min_max(both.cast(pa.int64()) if pa.types.is_duration(array.type) else both)
            self.ends = pa.concat_arrays([pa.repeat(end, 1) for end in found.values()]).cast(array.type)


def profile(scan: Scan, names: Sequence[str] | None, max_rows: int) -> tuple[list[Profile], int]:
    """Of the named columns, or of all, with structs taken apart; and the rows read, about `max_rows` at most."""
    if names:
        for name in names:
            scan.type_of(name)
    profiles = [found for name in dict.fromkeys(names or scan.names) for found in _leaves(scan, name)]
    types: dict[str, Any] = {found.name: found.type for found in profiles if found.problem is None}
    rows = 0
    for piece in (piece for fragment in scan.fragments for piece in fragment.read(types)) if types else ():
        for found in profiles:
            if found.problem is None:
                found.add(piece[found.name])
        rows += len(next(iter(piece.values())))
        if rows >= max_rows:
            break
    return profiles, rows


def _leaves(scan: Scan, name: str) -> Iterator[Profile]:
    try:
        type = scan.type_of(name)
    except ValueError as error:  # The files disagree on it, which is worth a line, not a failure.
        yield Profile(name, None, str(error))
        return
    if (inner := field_names(pa.field(name, type))) and not arrow_types.is_spark_vector(type):
        for child in inner:
            yield from _leaves(scan, child)
    else:
        yield Profile(name, type)
