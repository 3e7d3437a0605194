"""An opened source: its columns, and its rows as parts that can be read independently."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpu_shuffle.common import checks
from gpu_shuffle.sources.schemas import conform, reconcile, resolve
from gpu_shuffle.sources.statistics import Statistics as Statistics  # noqa: PLC0414 - Segments return it.
from gpu_shuffle.sources.statistics import combined

ROW = "_row"
_DEFAULT_PIECE_BYTES = 16 << 20
_SAMPLED_ROWS = 32

Types: TypeAlias = Mapping[str, pa.DataType]
"""Columns by name, each with the plain type to read it as."""


class Segment(ABC):
    """Rows stored together: a row group, a text file, a slice of a frame. It is picklable."""

    num_rows: int
    where: str
    """The file or frame, for messages. It holds no secret."""

    @abstractmethod
    def read(self, names: Sequence[str], max_rows: int) -> Iterator[Mapping[str, pa.Array]]:
        """At least one column, as stored, in pieces of at most `max_rows`. A name may be "a.b"."""

    @abstractmethod
    def decoded_bytes(self, name: str) -> int:
        """An estimate of the column's size in memory."""

    def statistics(self, name: str) -> Statistics:
        """Of the column's values or, for a list, of its items."""
        return Statistics()


@dataclass(frozen=True, eq=False)
class Part:
    """A segment's rows, less those that a filter or split leaves out."""

    segment: Segment
    first_row: int
    """The `_row` of the segment's first row."""
    num_rows: int
    selected: NDArray[np.uint8] | None = None
    """A bit for each of the segment's rows, or None for all."""

    def mask(self, first: int = 0, count: int | None = None) -> NDArray[np.bool_]:
        """Which of a run of the segment's rows belong to the part."""
        count = self.segment.num_rows - first if count is None else count
        if self.selected is None:
            return np.ones(count, np.bool_)
        bits = np.unpackbits(self.selected[first // 8 : -(-(first + count) // 8)])
        return bits[first % 8 :][:count].view(np.bool_)

    def keep(self, kept: NDArray[np.bool_]) -> "Part":
        """Only those of its rows for which `kept` is true."""
        if kept.all():
            return self
        mask = self.mask()
        mask[np.flatnonzero(mask)] = kept
        return replace(self, num_rows=int(kept.sum()), selected=np.packbits(mask))

    def statistics(self, name: str) -> Statistics:
        """Of all the segment's rows."""
        if name == ROW:
            return Statistics(self.first_row, self.first_row + self.segment.num_rows - 1, False)
        return self.segment.statistics(name)

    def stored_row_bytes(self, types: Types) -> float:
        stored = sum(self.segment.decoded_bytes(name) for name in types if name != ROW)
        return max(1.0, stored / self.segment.num_rows + 8 * (ROW in types))

    def read(self, types: Types, max_bytes: int = _DEFAULT_PIECE_BYTES) -> Iterator[dict[str, pa.Array]]:
        """Non-empty pieces of about `max_bytes` at most, with exactly the part's rows."""
        segment, done = self.segment, 0
        max_rows = max(1, int(max_bytes / self.stored_row_bytes(types)))
        for count, stored in self._pieces([name for name in types if name != ROW], max_rows):
            if done + count > segment.num_rows:
                raise self._miscounted(f"at least {done + count:,}")
            piece = dict(stored)
            if ROW in types:
                piece[ROW] = pa.array(np.arange(count) + self.first_row + done)
            piece = {name: conform(piece[name], type, name, segment.where) for name, type in types.items()}
            if self.selected is not None:
                mask = pa.array(self.mask(done, count))
                piece = {name: array.filter(mask) for name, array in piece.items()}
            done += count
            if len(next(iter(piece.values()))):
                yield piece
        if done != segment.num_rows:
            raise self._miscounted(f"{done:,}")

    def _pieces(self, names: list[str], max_rows: int) -> Iterator[tuple[int, Mapping[str, pa.Array]]]:
        total = self.segment.num_rows
        if not names:
            yield from ((min(max_rows, total - first), {}) for first in range(0, total, max_rows))
            return
        for piece in self.segment.read(names, max_rows):
            yield len(piece[names[0]]), piece

    def _miscounted(self, found: str) -> OSError:
        return OSError(
            f"{self.segment.where} gave {found} rows where {self.segment.num_rows:,} were expected. It is "
            "damaged, or changed after the loader was made: restore it, or make a new loader."
        )


@dataclass(frozen=True, eq=False)
class Scan:
    description: str
    names: tuple[str, ...]
    """What `columns=None` selects."""
    schemas: Sequence[tuple[str, pa.Schema]]
    """Each distinct schema, with the first file that has it."""
    parts: Sequence[Part]
    """None is empty."""
    identity: str | None
    """A hash that changes whenever the rows could have, or None if they cannot be cached."""
    filtered: bool = False
    """Whether rows were chosen by their values, so that a segment's footer says little of its part."""

    @cached_property
    def num_rows(self) -> int:
        return sum(part.num_rows for part in self.parts)

    def stored_types(self, name: str) -> list[tuple[str, pa.DataType]]:
        """A column's type in each schema. "a.b" names a struct's field."""
        found = [(where, resolve(schema, name, where)) for where, schema in self.schemas]
        present = [(where, type) for where, type in found if type is not None]
        if name == ROW:
            if present:
                raise ValueError(
                    f"{present[0][0]} has a column named {ROW!r}, which is reserved for row numbers. Rename "
                    "it, or leave it out with columns=."
                )
            return [(self.description, pa.int64())]
        if not present:
            raise ValueError(
                f"There is no column {name!r} in {self.description}. "
                f"{checks.suggestion(name, [*self._all_names(), ROW])}"
            )
        for where, type in found:
            if type is None:
                raise ValueError(
                    f"Column {name!r} is in {present[0][0]} but not in {where}. Leave it out with "
                    "columns=, or write it to every file."
                )
        return present

    def type_of(self, name: str) -> pa.DataType:
        """The plain type that holds the column's values from every file."""
        if name not in self._types:
            self._types[name] = reconcile(name, self.stored_types(name))
        return self._types[name]

    def read(self, name: str, max_bytes: int = _DEFAULT_PIECE_BYTES) -> Iterator[pa.Array]:
        types = {name: self.type_of(name)}
        for part in self.parts:
            yield from (piece[name] for piece in part.read(types, max_bytes))

    def statistics(self, name: str) -> Statistics:
        return combined(part.statistics(name) for part in self.parts)

    def row_bytes(self, name: str) -> float:
        """An estimate of the column's mean size in memory."""
        return sum(part.stored_row_bytes({name: pa.null()}) * share for part, share in self.sample.items())

    @cached_property
    def sample(self) -> dict[Part, float]:
        """The parts in which a few evenly spaced rows lie, with the share of those that each has."""
        ends = np.cumsum([part.num_rows for part in self.parts])
        rows = [(2 * i + 1) * self.num_rows // (2 * _SAMPLED_ROWS) for i in range(_SAMPLED_ROWS)]
        counts = Counter(np.searchsorted(ends, rows, side="right").tolist())
        return {self.parts[index]: count / _SAMPLED_ROWS for index, count in counts.items()}

    @cached_property
    def _types(self) -> dict[str, pa.DataType]:
        return {}

    def _all_names(self) -> Iterator[str]:
        for _, schema in self.schemas:
            for field in schema:
                yield from (field.name, *(child.name for child in field.flatten()))


class Source(ABC):
    """A description of rows, which `open` checks and counts."""

    @abstractmethod
    def open(self, cache_dir: Path | None = None) -> Scan:
        """`cache_dir` is where a source may keep what is costly to work out again."""


def whole_parts(segments: Sequence[Segment]) -> list[Part]:
    """A part for each segment that has rows, numbered through."""
    parts, first_row = [], 0
    for segment in segments:
        if segment.num_rows:
            parts.append(Part(segment, first_row, segment.num_rows))
            first_row += segment.num_rows
    return parts
