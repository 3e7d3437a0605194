"""Features: specs bound to a source's types, which turn decoded vectors into what is packed.

Casts, fills and vocabularies are all applied here, so that engines and gathers move only bits.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpu_shuffle.backends.blocks import take_vector
from gpu_shuffle.backends.layout import Slot
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.backends.vectors import Array, Lists, Vector
from gpu_shuffle.columns.categories import Coding
from gpu_shuffle.columns.host_steps import Input as Input  # noqa: PLC0414 - Part of a feature's interface.
from gpu_shuffle.columns.numbers import Context, Conversion


class ListKind(NamedTuple):
    """The items of one of a block's variable-length parts."""

    dtype: str
    shape: tuple[int, ...] = ()


class Feature(ABC):
    """Its `repr` says all that decides the encoded values, and is part of the cache key."""

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Input]: ...

    @property
    def slots(self) -> Sequence[Slot]:
        return ()

    @property
    def list_kinds(self) -> Sequence[ListKind]:
        return ()

    @property
    def codings(self) -> Sequence[Coding]:
        return ()

    @abstractmethod
    def encode(self, context: Context, vectors: Sequence[Vector]) -> tuple[list[Array], list[Lists]]:
        """From a vector for each input to the lanes of its slots, and its lists."""


@dataclass(frozen=True)
class Item:
    """One column of a dense feature."""

    input: Input
    coding: Coding | None
    conversion: Conversion
    shape: tuple[int, ...]
    """The length of each level of lists."""

    def encode(self, context: Context, vector: Vector) -> Array:
        for length in self.shape:
            vector = self._list_items(context, vector, length)
        if self.coding is not None:
            vector = Vector(vector.size, values=self.coding.apply(context, vector))
        return self.conversion.apply(context, vector)

    def _list_items(self, context: Context, lists: Vector, length: int) -> Vector:
        """The items of equal-length lists, with `length` nulls for each null list."""
        xp = context.backend.xp
        offsets: Array = lists.offsets
        lengths, items = offsets[1:] - offsets[:-1], lists.children[0]
        wrong = lengths != length if lists.valid is None else (lengths != length) & lists.valid
        if wrong.any():
            raise unequal_lists(self.input.column, context.where, (length, int(lengths[wrong][0])), len(self.shape) > 1)
        if lists.valid is None or length == 0:
            return items
        valid = (lists.valid.reshape(-1, 1) & xp.ones((1, length), np.bool_)).reshape(-1)
        if items.size == 0:
            return _nulls_like(context.backend, items, valid)
        # A null list borrows a neighbour's items, so at the next level a null list need not be empty.
        places = (offsets[:-1].reshape(-1, 1) + xp.arange(length, dtype=np.int64)).reshape(-1)
        spread = take_vector(context.backend, items, xp.minimum(places, items.size - 1))
        valid = valid if spread.valid is None else valid & spread.valid
        return Vector(spread.size, valid, spread.values, spread.offsets, spread.children)


@dataclass(frozen=True)
class DenseFeature(Feature):
    """One tensor with the same shape in every row."""

    items: tuple[Item, ...]
    shape: tuple[int, ...]

    @cached_property
    def inputs(self) -> Sequence[Input]:
        return [item.input for item in self.items]

    @cached_property
    def slots(self) -> Sequence[Slot]:
        widths = tuple(math.prod(item.shape) for item in self.items)
        return [Slot(self.items[0].conversion.dtype, self.shape, widths)]

    @property
    def codings(self) -> Sequence[Coding]:
        return [item.coding for item in self.items if item.coding]

    def encode(self, context: Context, vectors: Sequence[Vector]) -> tuple[list[Array], list[Lists]]:
        return [item.encode(context, vector) for item, vector in zip(self.items, vectors, strict=True)], []


class Padding(NamedTuple):
    value: Any
    multiple_of: int


@dataclass(frozen=True)
class ListFeature(Feature):
    """A list of numbers for each row, handed out ragged or, with `padding`, padded."""

    item: Item
    max_length: int | None = None
    padding: Padding | None = field(default=None, repr=False)  # Applied by the gather, so not in the cache key.

    @property
    def inputs(self) -> Sequence[Input]:
        return [self.item.input]

    @property
    def list_kinds(self) -> Sequence[ListKind]:
        return [ListKind(self.item.conversion.dtype)]

    @property
    def codings(self) -> Sequence[Coding]:
        return [self.item.coding] if self.item.coding else []

    def encode(self, context: Context, vectors: Sequence[Vector]) -> tuple[list[Array], list[Lists]]:
        offsets, items = vectors[0].offsets, vectors[0].children[0]
        if self.max_length is not None:
            offsets, items = _truncate(context.backend, offsets, items, self.max_length)
        return [], [Lists(self.item.encode(context, items), offsets)]


def unequal_lists(column: str, where: str, lengths: tuple[int, int], nested: bool) -> ValueError:
    remedy = "Write it as plain lists" if nested else f"Load it with Ragged({column!r}) or Padded({column!r})"
    return ValueError(
        f"Column {column!r} has lists of different lengths ({lengths[0]} and {lengths[1]}) in {where}, so it is "
        f"no matrix. {remedy}, or leave it out with columns=."
    )


def offsets_from(xp: Any, lengths: Array) -> Array:
    offsets = xp.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = xp.cumsum(lengths)
    return offsets


def _truncate(backend: Backend, offsets: Array, items: Vector, max_length: int) -> tuple[Array, Vector]:
    kept = offsets_from(backend.xp, backend.xp.minimum(offsets[1:] - offsets[:-1], max_length))
    total = int(kept[-1])
    if total == items.size:
        return offsets, items

    def cut(array: Array) -> Array:
        target = backend.empty(total, array.dtype)
        backend.copy_lists(array, offsets[:-1], kept, total, target, kept)
        return target

    return kept, Vector(total, None if items.valid is None else cut(items.valid), cut(items.values))


def _nulls_like(backend: Backend, empty: Vector, valid: Array) -> Vector:
    if empty.values is not None:
        return Vector(len(valid), valid, backend.xp.zeros(len(valid), empty.values.dtype))
    return Vector(len(valid), valid, None, backend.xp.zeros(len(valid) + 1, np.int64), empty.children)
