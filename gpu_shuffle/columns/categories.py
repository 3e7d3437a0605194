"""Codes for strings and sparse ids, by a vocabulary or by hashing."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.backends.arrow import from_arrow, offsets_of
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.backends.vectors import Array, Lookup, Vector
from gpu_shuffle.columns.host_steps import DecimalsToIntegers, Input
from gpu_shuffle.columns.numbers import Context
from gpu_shuffle.common import arrow_types, checks
from gpu_shuffle.common.digests import digest_bytes
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.sources.scan import Scan

_KINDS = (arrow_types.is_text, pa.types.is_integer, pa.types.is_boolean)
_MERGE_AFTER = 1 << 22  # Counts that wait before they are added up.


def check_categorical(column: str, type: pa.DataType) -> None:
    if _kind(type) is None:
        raise ValueError(
            f"Column {column!r} holds {type}, but categories are made of strings, binary, integers or bools, "
            "or lists of them. Write it as one of those, or load it with Column."
        )


def vocabulary(source: Any, column: str, *, min_count: int = 1, max_size: int | None = None) -> list[Any]:
    """A column's distinct values, or its lists' items: the most frequent first, ties by value.

    Nulls are left out, as are values seen fewer than `min_count` times and those past `max_size`.
    """
    min_count, max_size = checks.integer("min_count", min_count, 1), checks.optional_integer("max_size", max_size, 1)
    scan = open_source(source)
    type = scan.type_of(checks.column_name("column", column))
    input = Input(column, DecimalsToIntegers() if pa.types.is_decimal(arrow_types.item_type(type)) else None)
    check_categorical(column, arrow_types.item_type(input.step.result_type(type) if input.step else type))
    counts: list[pa.Table] = []
    for stored in scan.read(column):
        piece = input.apply(getattr(stored, "storage", stored), scan.description)
        items = piece.flatten() if arrow_types.is_list(type) else piece
        counts.append(pa.Table.from_struct_array(items.drop_null().value_counts()))
        if sum(map(len, counts[1:])) > max(_MERGE_AFTER, len(counts[0])):
            counts = [_add_up(counts)]
    total = _add_up(counts)
    total = total.filter(pc.greater_equal(total["counts"], min_count))
    ranked = total.sort_by([("counts", "descending"), ("values", "ascending")])
    values: list[Any] = ranked["values"][:max_size].to_pylist()
    return values


def merged_dictionaries(scan: Scan, column: str) -> tuple[pa.Array, bool]:
    """The values in all of a dictionary column's dictionaries, and whether each has them in that order."""
    type, dictionaries = scan.type_of(column), list[pa.Array]()
    for part in scan.parts:
        for piece in part.segment.read([column], part.segment.num_rows):
            dictionary = piece[column].dictionary.cast(type).drop_null()
            if not dictionaries or not dictionary.equals(dictionaries[-1]):
                dictionaries.append(dictionary)
    dictionaries.sort(key=len, reverse=True)  # The fullest is the likeliest to settle the order.
    encoded = pa.concat_arrays(dictionaries).dictionary_encode()
    places = np.split(encoded.indices.to_numpy(), np.cumsum([len(values) for values in dictionaries]))
    return encoded.dictionary, all((np.diff(own) > 0).all() for own in places)


def _add_up(counts: list[pa.Table]) -> pa.Table:
    summed = pa.concat_tables(counts).group_by("values").aggregate([("counts", "sum")])
    return pa.table({"values": summed["values"], "counts": summed["counts_sum"]})


class Coding:
    """From one column's items to int64 codes."""

    dtype = "int64"

    def __init__(self, column: str, type: pa.DataType, items: Any, buckets: int | None) -> None:
        check_categorical(column, type)
        self.column, self._buckets = column, buckets
        self.items = None if items is None else _checked_items(column, type, items)
        self._lookups: dict[str, Lookup] = {}
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_lookups", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lookups={}, _lock=threading.Lock())

    def __repr__(self) -> str:
        return f"Coding({self.column!r}, {self._digest})"

    @property
    def largest(self) -> int:
        return len(self.items) if self.items is not None else self._buckets or 0

    def apply(self, context: Context, items: Vector) -> Array:
        backend = context.backend
        keys = _keys(items)
        hashes = backend.hash_items(keys)
        if self._buckets is None:
            codes = backend.look_up(self._lookup(backend), keys, hashes)
        else:
            codes = (hashes % np.uint64(self._buckets)).view(np.int64) + 1
        return codes if items.valid is None else codes * items.valid

    def release(self) -> None:
        """Free the device's copy of the vocabulary."""
        self._lookups.clear()

    @cached_property
    def _digest(self) -> str:
        if self.items is None:
            return f"{self._buckets} buckets"
        return digest_bytes(*from_arrow(self.items).arrays())

    def _lookup(self, backend: Backend) -> Lookup:
        with self._lock:
            if backend.device not in self._lookups:
                self._lookups[backend.device] = self._build_lookup(backend)
            return self._lookups[backend.device]

    def _build_lookup(self, backend: Backend) -> Lookup:
        items = _keys(from_arrow(self.items)).map(backend.upload)
        hashes = backend.download(backend.hash_items(items))
        places = np.argsort(hashes)
        hashes = hashes[places]
        bits = max(1, items.size.bit_length())
        directory = offsets_of(np.bincount((hashes >> np.uint64(64 - bits)).view(np.int64), minlength=1 << bits))
        directory, hashes, places = backend.upload_all([directory, hashes, places])
        return Lookup(64 - bits, directory, hashes, places, items)


def _keys(items: Vector) -> Vector:
    """Integers of every width as int64, so that a code does not depend on how the id was stored."""
    if items.values is None:
        return Vector(items.size, offsets=items.offsets, children=items.children)
    values = items.values
    return Vector(items.size, values=values.view(np.int64) if values.dtype.itemsize == 8 else values.astype(np.int64))


def _kind(type: pa.DataType) -> int | None:
    return next((index for index, is_kind in enumerate(_KINDS) if is_kind(type)), None)


def _as_arrow(items: Any, wanted: pa.DataType) -> pa.Array:
    if not isinstance(items, pa.Array | pa.ChunkedArray):
        # An array is copied, so that changing it later cannot change the codes.
        values = items if isinstance(items, Sequence) else np.asarray(items).copy()
        items = pa.array(values, wanted if wanted == pa.uint64() else None)
    if isinstance(items, pa.ChunkedArray):
        return items.cast(arrow_types.plain(items.type)).combine_chunks()
    return items


def _checked_items(column: str, type: pa.DataType, items: Any) -> pa.Array:
    wanted = type if type == pa.uint64() or not pa.types.is_integer(type) else pa.int64()
    try:
        given = _as_arrow(items, wanted)
        if len(given) > given.null_count and _kind(arrow_types.plain(given.type)) != _kind(wanted):
            raise TypeError(f"it holds {given.type}")
        array = given.cast(wanted) if len(given) else pa.array([], wanted)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ValueError(
            f"The vocabulary of column {column!r} must hold values of its type, {type}: {error}. "
            f"vocabulary(source, {column!r}) gives one that does."
        ) from None
    if array.null_count:
        raise ValueError(f"The vocabulary of column {column!r} holds a null. Remove it: nulls always get code 0.")
    if pc.count_distinct(array).as_py() < len(array):
        counts = array.value_counts()
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0].as_py()
        raise ValueError(f"The vocabulary of column {column!r} holds {repeated!r} more than once. Remove the repeats.")
    return array
