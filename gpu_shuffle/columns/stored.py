"""Columns that come back exactly as stored: strings for a loader, anything for a DataFrame.

A vector is taken apart depth first. At each level come its validity, then its values or its lists'
lengths. What has one entry a row goes into slots, and what lies inside a list goes into lists.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.chunks import Chunk
from gpu_shuffle.columns.base import Context, Feature, ListKind, Member, Output, Spec, Splitter
from gpu_shuffle.columns.coding import Coding
from gpu_shuffle.columns.numbers import clipped
from gpu_shuffle.common import arrow_types
from gpu_shuffle.common.digests import Key
from gpu_shuffle.rows import Array, Lists, Range, Slot, Vector, offsets_of, to_arrow
from gpu_shuffle.rows.layout import union
from gpu_shuffle.sources.fragments import Projection
from gpu_shuffle.sources.scan import Scan


class _Array(NamedTuple):
    kind: ListKind
    in_list: bool


@dataclass(frozen=True)
class AsStored(Spec):
    """A column as `ShufflingDataset` gives it: in its stored type, nulls included."""

    name: str

    def bind(self, scan: Scan) -> Feature:
        name, type = self.name, scan.type_of(self.name)
        if not all(arrow_types.is_number(leaf) or arrow_types.is_text(leaf) for leaf in arrow_types.leaves(type)):
            raise ValueError(f"Column {name!r} holds {type}, which is not supported. Write the data without it.")
        stored = [stored for _, stored in scan.stored_types(name)]
        if not all(map(pa.types.is_dictionary, stored)) or not (arrow_types.is_text(type) or pa.types.is_integer(type)):
            return StoredFeature(name, type)
        values, in_order = _merged_dictionaries(scan, name)
        ordered = in_order and all(dictionary.ordered for dictionary in stored)
        return StoredFeature(name, type, None, Coding(name, type, values, None), ordered)


@dataclass(frozen=True)
class StoredFeature(Feature):
    """Its first slot is whether the row's value is present."""

    added_row_bytes = 64  # What Python adds to each string.

    column: str
    type: pa.DataType
    fill: Any = None
    categories: Coding | None = None
    """For a dictionary column, all its values; the column is then held as int32 places among them."""
    ordered: bool = False

    def __post_init__(self) -> None:
        wanted = str if pa.types.is_large_string(self.type) else bytes
        if self.fill is not None and (arrow_types.is_list(self.type) or not isinstance(self.fill, wanted)):
            raise ValueError(
                f"Column {self.column!r} holds {self.type}, which the fill {self.fill!r} cannot stand in for."
            )

    @property
    def projections(self) -> Sequence[Projection]:
        return [Projection(self.column)]

    @cached_property
    def slots(self) -> Sequence[Slot]:
        return [Slot(kind.dtype, kind.shape, kind.shape or (1,)) for kind, in_list in self._arrays if not in_list]

    @cached_property
    def list_kinds(self) -> Sequence[ListKind]:
        return [kind for kind, in_list in self._arrays if in_list]

    @property
    def held_type(self) -> pa.DataType:
        return pa.int32() if self.categories else self.type

    def key(self) -> Key:
        categories = {"categories": self.categories and self.categories.key, "ordered": self.ordered}
        return Key.of("StoredFeature", column=self.column, type=self.type, fill=self.fill, **categories)

    def ranges(self, scan: Scan) -> Iterator[Range]:
        low, high, has_nulls = scan.statistics(self.column)
        yield None if has_nulls is None else (int(not has_nulls), 1)
        for slot in self.slots[1:]:
            if self.categories:
                yield 0, max(0, self.categories.largest - 1)
            elif slot.dtype == "bool":
                yield 0, 1
            elif pa.types.is_integer(self.type) and low is not None:
                yield clipped(union([(low, high), (0, 0) if has_nulls else None]), slot.dtype)
            else:
                yield None

    def list_bytes(self, scan: Scan) -> float:
        return 8 * len(self.list_kinds) + scan.row_bytes(self.column) if self.list_kinds else 0

    def assemble(self, chunk: Chunk, member: Member, output: Output) -> Splitter:
        slots = [chunk.backend.download(slot) for slot in chunk.slots[member.slots]]
        lists = [chunk.backend.download(one.values()) for one in chunk.lists[member.lists]]
        array = to_arrow(self.rebuild(np, slots, lists), self.type)
        rows = (array if self.fill is None else array.fill_null(self.fill)).to_pylist()
        batches = [rows[first:stop] for first, stop in pairwise(chunk.bounds)]
        return lambda first, stop: batches[first:stop]

    def encode(self, context: Context, vectors: Sequence[Vector]) -> tuple[list[Array], list[Lists]]:
        xp, vector = context.backend.xp, vectors[0]
        if self.categories:
            places = xp.maximum(self.categories.apply(context, vector), 1) - 1
            vector = Vector(vector.size, vector.valid, places.astype(np.int32))
        inputs: list[Array] = []
        lists: list[Lists] = []
        for array, row_offsets in _take_apart(xp, self.held_type, vector, None):
            if row_offsets is None:
                inputs.append(array)
            else:
                lists.append(Lists(array, row_offsets))
        return inputs, lists

    def rebuild(self, xp: Any, slots: Sequence[Array], lists: Sequence[Array]) -> Vector:
        """The inverse of `encode`, from some rows' slots and the values of their lists."""
        sources = iter(slots), iter(lists)
        arrays = [next(sources[in_list]) for _, in_list in self._arrays]
        return _put_together(xp, self.held_type, iter(arrays))

    @cached_property
    def _arrays(self) -> list[_Array]:
        return list(_describe(self.held_type, in_list=False))


def _merged_dictionaries(scan: Scan, column: str) -> tuple[pa.Array, bool]:
    """The values in all of a dictionary column's dictionaries, and whether each has them in that order."""
    type, dictionaries = scan.type_of(column), list[pa.Array]()
    for fragment in scan.fragments:
        for piece in fragment.read_stored([column], fragment.stored_rows):
            dictionary = piece[column].dictionary.cast(type).drop_null()
            if not dictionaries or not dictionary.equals(dictionaries[-1]):
                dictionaries.append(dictionary)
    dictionaries.sort(key=len, reverse=True)  # The fullest is the likeliest to settle the order.
    encoded = pa.concat_arrays(dictionaries).dictionary_encode()
    places = np.split(encoded.indices.to_numpy(), np.cumsum([len(values) for values in dictionaries]))
    return encoded.dictionary, all((np.diff(own) > 0).all() for own in places)


def _child_types(type: pa.DataType) -> list[pa.DataType]:
    return [field.type for field in type] if pa.types.is_struct(type) else []


def _describe(type: pa.DataType, in_list: bool) -> Iterator[_Array]:
    yield _Array(ListKind("bool"), in_list)
    if arrow_types.is_number(type):
        yield _Array(ListKind(*arrow_types.stored_dtype(type)), in_list)
    elif pa.types.is_struct(type):
        for child in _child_types(type):
            yield from _describe(child, in_list)
    else:
        yield _Array(ListKind("int64"), in_list)
        if arrow_types.is_text(type):
            yield _Array(ListKind("uint8"), True)
        else:
            yield from _describe(type.value_type, True)


def _take_apart(
    xp: Any, type: pa.DataType, vector: Vector, row_offsets: Array | None
) -> Iterator[tuple[Array, Array | None]]:
    """Each array, with the offsets of the rows in it if it lies inside a list."""
    yield xp.ones(vector.size, np.bool_) if vector.valid is None else vector.valid, row_offsets
    if vector.values is not None:
        yield vector.values, row_offsets
    elif vector.offsets is None:
        for child_type, child in zip(_child_types(type), vector.children, strict=True):
            yield from _take_apart(xp, child_type, child, row_offsets)
    else:
        yield vector.offsets[1:] - vector.offsets[:-1], row_offsets
        inner = vector.offsets if row_offsets is None else vector.offsets[row_offsets]
        if arrow_types.is_text(type):
            yield vector.children[0].values, inner
        else:
            yield from _take_apart(xp, type.value_type, vector.children[0], inner)


def _put_together(xp: Any, type: pa.DataType, arrays: Iterator[Array]) -> Vector:
    valid = next(arrays)
    if arrow_types.is_number(type):
        return Vector(len(valid), valid, next(arrays))
    if pa.types.is_struct(type):
        fields = tuple(_put_together(xp, child, arrays) for child in _child_types(type))
        return Vector(len(valid), valid, children=fields)
    offsets = offsets_of(next(arrays), xp)
    if arrow_types.is_text(type):
        data = next(arrays)
        return Vector(len(valid), valid, None, offsets, (Vector(len(data), values=data),))
    return Vector(len(valid), valid, None, offsets, (_put_together(xp, type.value_type, arrays),))
