"""Columns that are not stored, since the gather can compute them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpu_shuffle.backends.blocks import slab_array
from gpu_shuffle.backends.chunks import Chunk
from gpu_shuffle.columns.base import Context, Feature, ListKind, Member, Output, Splitter
from gpu_shuffle.columns.column import DenseFeature
from gpu_shuffle.common import dtypes
from gpu_shuffle.common.digests import Key
from gpu_shuffle.rows import Array, Lists, Vector
from gpu_shuffle.rows.tokens import MAX_LENGTH, Part
from gpu_shuffle.sources.fragments import SOURCE, Projection
from gpu_shuffle.sources.scan import DOCUMENTS, TOKENS, Scan


@dataclass(frozen=True)
class TokenRowsFeature(Feature):
    """All the matrices of a batch are made from this one list."""

    column: str
    computed_row_bytes: int

    list_kinds = (ListKind("int32"),)

    @property
    def projections(self) -> Sequence[Projection]:
        return [Projection(self.column)]

    def key(self) -> Key:
        return Key.of("TokenRows", column=self.column)

    def encode(self, context: Context, vectors: Sequence[Vector]) -> tuple[list[Array], list[Lists]]:
        return [], [Lists(vectors[0].children[0].values, vectors[0].offsets)]

    def list_bytes(self, scan: Scan) -> float:
        return scan.row_bytes(self.column)


@dataclass(frozen=True)
class Computed(Feature):
    """It stands in for a feature that would store the same values."""

    plain: DenseFeature
    stored: TokenRowsFeature | None

    projections = ()

    @property
    def added_row_bytes(self) -> int:  # type: ignore[override]
        return _row_bytes(self.plain)

    def key(self) -> Key:
        return self.plain.key()

    def encode(self, context: Context, vectors: Sequence[Vector]) -> tuple[list[Array], list[Lists]]:
        return [], []

    def _split(self, values: Array, chunk: Chunk, output: Output) -> Splitter:
        (slot,) = self.plain.slots
        return output.split(values.astype(slot.dtype, copy=False).reshape(-1, *slot.shape), slot.dtype, chunk.bounds)


@dataclass(frozen=True)
class _TokenMatrix(Computed):
    parts: tuple[Part, ...]
    """Those of all the batch's keys. They are made together, in one slab."""
    index: int

    def assemble(self, chunk: Chunk, member: Member, output: Output) -> Splitter:
        backend, rows = chunk.backend, chunk.lists[member.lists.start]
        if rows.matrices is None:
            rows.matrices = slab_array(
                backend, (len(self.parts), chunk.bounds[-1], self.plain.slots[0].width), np.int64
            )
            backend.token_matrices(rows.source, rows.starts, self.parts, rows.matrices)
        return self._split(rows.matrices[self.index], chunk, output)


@dataclass(frozen=True)
class _SourceNumber(Computed):
    ends: tuple[int, ...]
    """Of each source's rows."""

    def assemble(self, chunk: Chunk, member: Member, output: Output) -> Splitter:
        backend = chunk.backend
        numbers = backend.xp.searchsorted(backend.upload(np.array(self.ends)), chunk.source_rows(), side="right")
        return self._split(numbers, chunk, output)


def token_matrices(features: Mapping[Hashable, Feature], scan: Scan) -> dict[Hashable, Feature]:
    """In place of those of the features that can be made from the scan's token rows."""
    if scan.token_columns is None or scan.token_columns.length > MAX_LENGTH:
        return {}
    found = {
        key: (plain, part)
        for name, part in scan.token_columns.parts.items()
        for key, plain in _unchanged(features, name, scan).items()
    }
    parts = tuple(part for _, part in found.values())
    column = DOCUMENTS if any(part.needs_documents for part in parts) else TOKENS
    stored = TokenRowsFeature(column, sum(_row_bytes(plain) for plain, _ in found.values()))
    return {key: _TokenMatrix(found[key][0], stored, parts, index) for index, key in enumerate(found)}


def source_numbers(features: Mapping[Hashable, Feature], scan: Scan) -> dict[Hashable, Feature]:
    """In place of a concat's `_source`, so that what is cached of a source does not depend on its place."""
    found = _unchanged(features, SOURCE, scan) if scan.members else {}
    if len(found) == len(features):  # An engine needs something to hold.
        return {}
    return {key: _SourceNumber(plain, None, tuple(np.cumsum(scan.member_rows))) for key, plain in found.items()}


def _unchanged(features: Mapping[Hashable, Feature], name: str, scan: Scan) -> dict[Hashable, DenseFeature]:
    """Those that have that column alone, in a type that holds all its values. Its statistics must be sure."""

    def holds(dtype: str) -> bool:
        low, high, _ = scan.statistics(name)
        return dtype in dtypes.INTEGERS and dtypes.limits(dtype)[0] <= low and high <= dtypes.limits(dtype)[1]

    return {
        key: feature
        for key, feature in features.items()
        if isinstance(feature, DenseFeature) and list(feature.projections) == [Projection(name)]
        if feature.items[0].coding is None and all(map(holds, feature.items[0].casts))
    }


def _row_bytes(plain: DenseFeature) -> int:
    (slot,) = plain.slots
    return slot.width * (8 + slot.itemsize * (slot.dtype != "int64"))
