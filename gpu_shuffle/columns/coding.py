"""Codes for strings and sparse ids, by a vocabulary or by hashing."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.lookups import as_keys, lookup_of
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.columns.base import Context
from gpu_shuffle.common import arrow_types
from gpu_shuffle.common.digests import Key, digest_bytes
from gpu_shuffle.rows import Array, Vector, from_arrow
from gpu_shuffle.rows.vectors import Lookup
from gpu_shuffle.sources.keys import repeated_value

_KINDS = (arrow_types.is_text, pa.types.is_integer, pa.types.is_boolean)


def check_categorical(column: str, type: pa.DataType) -> None:
    if _kind(type) is None:
        held = f"lists of {type}" if arrow_types.is_list(type) else type
        raise ValueError(
            f"Column {column!r} holds {held}, but categories are made of strings, binary, integers or bools, or flat "
            "lists of them. Write it as one of those, or load it with Column."
        )


def vocabulary_type(type: pa.DataType) -> pa.DataType:
    """What the vocabulary of items of that type is held as."""
    return type if type == pa.uint64() or not pa.types.is_integer(type) else pa.int64()


def type_of(items: Any) -> pa.DataType:
    """The plain type of a vocabulary that is not empty."""
    first = next((index for index, item in enumerate(items) if item is not None), 0)
    if isinstance(items[first], int) and any(isinstance(item, int) and item >= 2**63 for item in items):
        return pa.uint64()
    type = arrow_types.plain(_as_arrow(items[first : first + 1], pa.null()).type)
    return pa.int64() if pa.types.is_null(type) else type


class Coding:
    """From one column's items to int64 codes."""

    def __init__(self, column: str, type: pa.DataType, items: Any, buckets: int | None) -> None:
        check_categorical(column, type)
        self.column, self.type, self._buckets = column, vocabulary_type(type), buckets
        self.items = None if items is None else _checked_items(column, type, items)

    @cached_property
    def key(self) -> Key:
        contents = f"{self._buckets} buckets" if self.items is None else digest_bytes(*from_arrow(self.items).arrays())
        return Key(f"Coding({self.column!r}, {contents})")

    @property
    def largest(self) -> int:
        return len(self.items) if self.items is not None else self._buckets or 0

    def apply(self, context: Context, items: Vector) -> Array:
        return codes_of(context, [self], items)

    def lookup(self, context: Context) -> Lookup:
        return context.once(self._build_lookup)

    def _build_lookup(self, backend: Backend) -> Lookup:
        return lookup_of(backend, from_arrow(self.items).map(backend.upload))


def codes_of(context: Context, codings: Sequence[Coding], items: Vector) -> Array:
    """Each coding takes an equal run of the items. All hash if the first does; else one that hashes gets only nulls."""
    backend, keys, first = context.backend, as_keys(items), codings[0]
    hashes = backend.hash_items(keys)
    if first.items is not None:
        lookups = [(first if coding.items is None else coding).lookup(context) for coding in codings]
        codes = backend.look_up(lookups, keys, hashes)
    else:
        buckets = np.array([[coding.largest] for coding in codings], np.uint64)
        hashes = hashes.reshape(len(codings), items.size // len(codings))
        codes = (hashes % (backend.upload(buckets) if len(codings) > 1 else buckets[0, 0])).view(np.int64).ravel() + 1
    return codes if items.valid is None else codes * items.valid


def _kind(type: pa.DataType) -> int | None:
    return next((index for index, is_kind in enumerate(_KINDS) if is_kind(type)), None)


def _as_arrow(items: Any, wanted: pa.DataType) -> pa.Array:
    if not isinstance(items, pa.Array | pa.ChunkedArray):
        items = pa.array(items, wanted if wanted == pa.uint64() else None)
    if isinstance(items, pa.ChunkedArray):
        return items.cast(arrow_types.plain(items.type)).combine_chunks()
    return items


def _checked_items(column: str, type: pa.DataType, items: Any) -> pa.Array:
    wanted = vocabulary_type(type)
    try:
        given = _as_arrow(items, wanted)
        if len(given) > given.null_count and _kind(arrow_types.plain(given.type)) != _kind(wanted):
            raise TypeError(f"it holds {given.type}")
        array = given.cast(wanted) if len(given) else pa.array([], wanted)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ValueError(
            f"The vocabulary of column {column!r} must hold values of its type, {type}: {error}. "
            f"vocabulary(source, {column!r}) gives one that does; if the column is at fault, convert its values."
        ) from None
    if array.null_count:
        raise ValueError(f"The vocabulary of column {column!r} holds a null. Remove it: nulls always get code 0.")
    if (repeated := repeated_value(array)) is not None:
        raise ValueError(f"The vocabulary of column {column!r} holds {repeated!r} more than once. Remove the repeats.")
    return array
