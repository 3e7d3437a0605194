"""The columns by which rows are joined, grouped or split."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.backends.choice import host_backend
from gpu_shuffle.backends.lookups import as_keys
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common import arrow_types
from gpu_shuffle.common.digests import Key
from gpu_shuffle.rows import Array, Vector, from_arrow
from gpu_shuffle.sources.fragments import ColumnError, Fragment, HostStep, Projection
from gpu_shuffle.sources.scan import Scan

_MANY_VALUES = 1 << 16
_NUMERAL = r"^(0|-?[1-9][0-9]{0,19})$"


@dataclass(frozen=True)
class WholeKeys(HostStep):
    """pandas stores ids that have gaps as floats, and warehouses store ids as decimals."""

    def key(self) -> Key:
        return Key.of("WholeKeys")

    def result_type(self, type: pa.DataType) -> pa.DataType:
        return pa.int64()

    def __call__(self, array: pa.Array) -> pa.Array:
        try:
            return pc.if_else(array.is_null(nan_is_null=True), None, array).cast(pa.int64())
        except pa.ArrowInvalid as error:
            raise ColumnError(
                f"has a key that int64 cannot hold ({error}). Write the keys as integers or strings"
            ) from None


@dataclass(frozen=True)
class TextHashes(HostStep):
    """The digits of an integer hash as that integer, since one odd id makes a CSV's whole column text."""

    def key(self) -> Key:
        return Key.of("TextHashes")

    def result_type(self, type: pa.DataType) -> pa.DataType:
        return pa.uint64()

    def __call__(self, array: pa.Array) -> pa.Array:
        hash_items = host_backend().hash_items
        hashes, numerals = hash_items(from_arrow(array)), pc.match_substring_regex(array, _NUMERAL).fill_null(False)
        digits = array.filter(numerals).cast(pa.large_string()).cast(pa.decimal128(20, 0))
        low, high = np.asarray(from_arrow(digits).values).view(np.int64).T
        fits = (high == 0) | ((high == -1) & (low < 0))
        hashes[np.flatnonzero(numerals)[fits]] = hash_items(Vector(int(fits.sum()), values=low[fits]))
        return pa.array(hashes, mask=np.asarray(array.is_null()))


def hashed_projection(name: str, type: pa.DataType) -> Projection:
    """What `stable_hashes` takes."""
    return Projection(name, TextHashes()) if arrow_types.is_text(type) else key_projection(name, type)


def stable_hashes(backend: Backend, keys: Vector, type: pa.DataType) -> Array:
    """They stay the same when added files change the column's type."""
    if arrow_types.is_text(type):
        return keys.values
    values: Array = as_keys(keys).values
    nanoseconds = arrow_types.NANOSECONDS[getattr(type, "unit", "us")]
    if nanoseconds != 1000:
        values = values // 1000 if nanoseconds == 1 else values * (nanoseconds // 1000)
    return backend.hash_items(Vector(keys.size, values=values))


def is_comparable(type: pa.DataType) -> bool:
    """Whether rows can be matched, or sorted, by values of a plain type."""
    return (arrow_types.is_text(type) or arrow_types.is_number(type)) and not pa.types.is_float16(type)


def key_type(scan: Scan, name: str, use: str) -> pa.DataType:
    type = scan.as_whole([name]).type_of(name)
    if not is_comparable(type):
        raise ValueError(
            f"{use} takes a key of integers, strings or times, but column {name!r} of {scan.description} holds "
            f"{type}. Name another column."
        )
    return type


def key_projection(name: str, type: pa.DataType) -> Projection:
    """After it, equal keys have equal hashes."""
    return Projection(name, WholeKeys() if pa.types.is_floating(type) or pa.types.is_decimal(type) else None)


def null_key(use: str, name: str, fragment: Fragment, place: int) -> ValueError:
    """For the one at that `place` among the fragment's selected rows."""
    row = fragment.row_at(place)
    return ValueError(
        f"{use} needs a key in every row, but column {name!r} is null (None or NaN) in row {row:,}, which is in "
        f"{fragment.where}. Give such rows a key, or leave them out with filters=."
    )


def repeated_value(array: pa.Array) -> Any:
    """One that comes more than once among integers or strings that are not null; or None."""
    if len(array) > _MANY_VALUES:  # Sorting hashes is many times as fast as Arrow's hash table.
        hashes = np.sort(host_backend().hash_items(as_keys(from_arrow(array))))
        if not (hashes[1:] == hashes[:-1]).any():
            return None
    counts = array.value_counts()
    if len(counts) == len(array):
        return None
    return counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0].as_py()
