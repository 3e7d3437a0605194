"""Columns that come back exactly as stored: strings for a loader, anything for a DataFrame.

A vector is taken apart depth first. At each level come its validity, then its values or its lists'
lengths. What has one entry a row goes into slots, and what lies inside a list goes into lists.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.layout import Slot
from gpu_shuffle.backends.vectors import Array, Lists, Vector
from gpu_shuffle.columns.categories import Coding
from gpu_shuffle.columns.features import Feature, ListKind, offsets_from
from gpu_shuffle.columns.host_steps import Input
from gpu_shuffle.columns.numbers import Context
from gpu_shuffle.common import arrow_types


class _Array(NamedTuple):
    kind: ListKind
    in_list: bool


@dataclass(frozen=True)
class StoredFeature(Feature):
    """Its first slot is whether the row's value is present."""

    column: str
    type: pa.DataType
    fill: Any = None
    categories: Coding | None = None
    """For a dictionary column, all its values; the column is then held as int32 places among them."""
    ordered: bool = False

    @property
    def inputs(self) -> Sequence[Input]:
        return [Input(self.column)]

    @cached_property
    def slots(self) -> Sequence[Slot]:
        return [Slot(kind.dtype, kind.shape, kind.shape or (1,)) for kind, in_list in self._arrays if not in_list]

    @cached_property
    def list_kinds(self) -> Sequence[ListKind]:
        return [kind for kind, in_list in self._arrays if in_list]

    @property
    def codings(self) -> Sequence[Coding]:
        return [self.categories] if self.categories else []

    @property
    def held_type(self) -> pa.DataType:
        return pa.int32() if self.categories else self.type

    def encode(self, context: Context, vectors: Sequence[Vector]) -> tuple[list[Array], list[Lists]]:
        xp, vector = context.backend.xp, vectors[0]
        if self.categories:
            places = xp.maximum(self.categories.apply(context, vector), 1) - 1
            vector = Vector(vector.size, vector.valid, places.astype(np.int32))
        lanes: list[Array] = []
        lists: list[Lists] = []
        for array, row_offsets in _take_apart(xp, self.held_type, vector, None):
            if row_offsets is None:
                lanes.append(array)
            else:
                lists.append(Lists(array, row_offsets))
        return lanes, lists

    def rebuild(self, xp: Any, slots: Sequence[Array], lists: Sequence[Array]) -> Vector:
        """The inverse of `encode`, from some rows' slots and the values of their lists."""
        sources = iter(slots), iter(lists)
        arrays = [next(sources[in_list]) for _, in_list in self._arrays]
        return _put_together(xp, self.held_type, iter(arrays))

    @cached_property
    def _arrays(self) -> list[_Array]:
        return list(_describe(self.held_type, in_list=False))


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
    offsets = offsets_from(xp, next(arrays))
    if arrow_types.is_text(type):
        data = next(arrays)
        return Vector(len(valid), valid, None, offsets, (Vector(len(data), values=data),))
    return Vector(len(valid), valid, None, offsets, (_put_together(xp, type.value_type, arrays),))
