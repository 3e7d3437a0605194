"""Which row groups and columns the device decodes, and how its result joins pyarrow's."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.arrow import from_arrow
from gpu_shuffle.backends.blocks import take_vector
from gpu_shuffle.backends.protocol import Backend, ParquetDecoder
from gpu_shuffle.backends.vectors import Vector
from gpu_shuffle.columns.features import Input
from gpu_shuffle.columns.recipe import Recipe
from gpu_shuffle.common import arrow_types
from gpu_shuffle.common.dtypes import as_bits
from gpu_shuffle.sources.row_groups import RowGroup
from gpu_shuffle.sources.scan import Part

_MAX_ITEMS = 2**31 - 1  # In any column of one cuDF table.
_MAX_FILES = 64  # All are open during a call.
_CHECKED_ROWS = 64


@dataclass(frozen=True)
class DeviceRead:
    """Consecutive row groups with one schema, for one call of the device's decoder."""

    decoder: ParquetDecoder
    parts: Sequence[Part]
    columns: tuple[str, ...]
    """The columns that the device decodes. pyarrow decodes any others."""
    check: bool

    @property
    def num_rows(self) -> int:
        return sum(part.num_rows for part in self.parts)

    @property
    def where(self) -> str:
        first, last = self.parts[0].segment.where, self.parts[-1].segment.where
        return first if first == last else f"the files from {first} to {last}"

    def decode(self, backend: Backend, recipe: Recipe) -> dict[Input, Vector]:
        types = {name: recipe.types[name] for name in self.columns}
        groups = [part.segment for part in self.parts if isinstance(part.segment, RowGroup)]
        with ExitStack() as stack:
            files = []
            for parent, members in groupby(groups, lambda group: group.parent):
                own = list(members)
                files.append((stack.enter_context(parent.local_path(own, self.columns)), [g.index for g in own]))
            decoded = self.decoder.decode(files, types)
        expected = sum(group.num_rows for group in groups)
        if any(vector.size != expected for vector in decoded.values()):
            raise OSError(f"{self.where} did not give the {expected:,} rows of the footers. Write them again.")
        if any(part.selected is not None for part in self.parts):
            kept = backend.upload(np.flatnonzero(np.concatenate([part.mask() for part in self.parts])))
            decoded = {name: take_vector(backend, vector, kept) for name, vector in decoded.items()}
        if self.check:
            self._compare_with_pyarrow(backend, decoded, types)
        vectors = {Input(name): vector for name, vector in decoded.items()}
        if others := {name: type for name, type in recipe.types.items() if name not in types}:
            pieces = [piece for part in self.parts for piece in part.read(others)]
            joined = {name: pa.concat_arrays([piece[name] for piece in pieces]) for name in others}
            vectors |= recipe.upload(backend, joined, self.where)
        return vectors

    def _compare_with_pyarrow(
        self, backend: Backend, decoded: dict[str, Vector], types: dict[str, pa.DataType]
    ) -> None:
        part = self.parts[0]
        for name, expected in next(part.read(types, int(_CHECKED_ROWS * part.stored_row_bytes(types)))).items():
            sample = take_vector(backend, decoded[name], backend.runs(0, len(expected), 0, 1))
            if not _same_bits(sample.map(backend.download), from_arrow(expected)):
                raise RuntimeError(
                    f"cuDF and pyarrow decode column {name!r} of {part.segment.where} differently. Set "
                    "GPU_SHUFFLE_DECODER=pyarrow to decode on the host, and report this with the file's schema."
                )


def _same_bits(one: Vector, other: Vector) -> bool:
    """Of two host vectors of one type. Arrow's own comparison has no NaN equal to itself."""
    valid, other_valid = (np.ones(v.size, np.bool_) if v.valid is None else v.valid for v in (one, other))
    if not np.array_equal(valid, other_valid):
        return False
    if one.values is not None:
        return np.array_equal(as_bits(one.values)[valid], as_bits(other.values)[valid])
    offsets = np.asarray(one.offsets), np.asarray(other.offsets)
    return np.array_equal(*offsets) and _same_bits(one.children[0], other.children[0])


def device_columns(part: Part, recipe: Recipe, decoder: ParquetDecoder | None) -> tuple[str, ...]:
    """The columns that need no cast or host step, and whose stored form the decoder accepts."""
    if decoder is None or not isinstance(part.segment, RowGroup):
        return ()
    on_host = {input.column for input in recipe.inputs if input.step}
    columns = []
    for name, type in recipe.types.items():
        stored = None if name in on_host else part.segment.device_type(name)
        if stored and arrow_types.plain(stored[0]) == type and decoder.accepts(*stored):
            columns.append(name)
    return tuple(columns)


def plan_reads(
    parts: Sequence[Part], recipe: Recipe, decoder: ParquetDecoder | None, max_bytes: int
) -> Iterator[Part | DeviceRead]:
    """`parts` in order: gathered into device reads where that is possible, else alone, for pyarrow."""
    if decoder is None:
        yield from parts
        return
    call_bytes, checked = min(max_bytes, decoder.call_bytes()), set[tuple[str, ...]]()

    def kind(part: Part) -> tuple[tuple[str, ...], object]:
        columns = device_columns(part, recipe, decoder)
        if not columns or not isinstance(part.segment, RowGroup):
            return (), None
        # A row group that is too large for one call is left to pyarrow, which reads it in parts.
        if _bytes(part, recipe) > max_bytes or _items(part, columns) > _MAX_ITEMS:
            return (), None
        return columns, part.segment.parent.metadata.schema

    for (columns, _), alike in groupby(parts, kind):
        if not columns:
            yield from alike
            continue
        for call in _calls(list(alike), recipe, columns, call_bytes):
            yield DeviceRead(decoder, call, columns, check=columns not in checked)
            checked.add(columns)


def _calls(parts: list[Part], recipe: Recipe, columns: tuple[str, ...], max_bytes: int) -> Iterator[list[Part]]:
    call: list[Part] = []
    files: set[str] = set()
    nbytes = items = 0.0
    for part in parts:
        nbytes, items = nbytes + _bytes(part, recipe), items + _items(part, columns)
        files.add(part.segment.where)
        if call and (nbytes > max_bytes or items > _MAX_ITEMS or len(files) > _MAX_FILES):
            yield call
            call, files, nbytes, items = [], {part.segment.where}, _bytes(part, recipe), _items(part, columns)
        call.append(part)
    yield call


def _bytes(part: Part, recipe: Recipe) -> float:
    return part.stored_row_bytes(recipe.types) * part.segment.num_rows


def _items(part: Part, columns: tuple[str, ...]) -> int:
    group = part.segment
    return max(map(group.list_items, columns)) if isinstance(group, RowGroup) else 0
