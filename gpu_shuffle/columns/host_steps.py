"""Conversions that are done before a column is encoded: in Arrow on the host, or on the device where that is exact."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common import arrow_types, dtypes
from gpu_shuffle.common.digests import Key
from gpu_shuffle.common.tokenizing import Tokenizer, WordTokenizer
from gpu_shuffle.rows import Array, Vector, from_arrow, offsets_of, to_arrow
from gpu_shuffle.sources.fragments import ColumnError, HostStep, Projection

_EXACT_POWERS_OF_TEN = 22  # In float64.
_INT64_POWERS_OF_TEN = 18


def as_numbers(name: str, type: pa.DataType, dtype: str | None) -> Projection:
    """With the step, if any, after which a column holds plain numbers or lists of them."""
    if isinstance(type, pa.FixedShapeTensorType):
        return Projection(name, TensorsToLists())
    if arrow_types.is_spark_vector(type):
        return Projection(name, SparkVectorsToLists())
    if pa.types.is_decimal(arrow_types.innermost(type)):
        return Projection(
            name, DecimalsToIntegers(dtype == "uint64") if dtype in dtypes.INTEGERS else DecimalsToFloats()
        )
    return Projection(name)


def as_categories(name: str, type: pa.DataType, tokenizer: Any) -> Projection:
    """With the step, if any, after which a column holds the values that get codes, or lists of them."""
    if tokenizer is None:
        return Projection(name) if arrow_types.is_spark_vector(type) else as_numbers(name, type, "int64")
    return Projection(name, SplitWords(WordTokenizer(tokenizer)))


@dataclass(frozen=True)
class DecimalsToFloats(HostStep):
    """Each value becomes the nearest float64, which Arrow's own cast can miss by a last digit."""

    prefers_device = True

    def key(self) -> Key:
        return Key.of("DecimalsToFloats")

    def result_type(self, type: pa.DataType) -> pa.DataType:
        return arrow_types.with_leaf(type, pa.float64())

    def __call__(self, array: pa.Array) -> pa.Array:
        type = array.type
        if pa.types.is_decimal(type) and (floats := _nearest_floats(from_arrow(array), type)):
            return to_arrow(floats, pa.float64())
        return array.cast(arrow_types.with_leaf(type, pa.large_string())).cast(self.result_type(type))

    def on_device(self, backend: Backend, vector: Vector, type: pa.DataType) -> Vector | None:
        return _for_items(_nearest_floats, vector, type)


@dataclass(frozen=True)
class DecimalsToIntegers(HostStep):
    """Warehouses store ids as decimals, and a float on the way would change the large ones."""

    unsigned: bool = False
    prefers_device = True

    def key(self) -> Key:
        return Key.of("DecimalsToIntegers", unsigned=self.unsigned)

    def result_type(self, type: pa.DataType) -> pa.DataType:
        return arrow_types.with_leaf(type, pa.uint64() if self.unsigned else pa.int64())

    def __call__(self, array: pa.Array) -> pa.Array:
        try:
            return array.cast(self.result_type(array.type))
        except pa.ArrowInvalid as error:
            raise ColumnError(
                f"has a decimal that {self.result_type(pa.null())} cannot hold ({error}). Load it as floats, or "
                "write it as strings for Category"
            ) from None

    def on_device(self, backend: Backend, vector: Vector, type: pa.DataType) -> Vector | None:
        def whole(items: Vector, type: pa.DataType) -> Vector | None:
            unscaled = _unscaled(items)
            if unscaled is None or not 0 <= type.scale <= _INT64_POWERS_OF_TEN or (unscaled % 10**type.scale).any():
                return None
            if self.unsigned and (unscaled < 0).any():
                return None
            return Vector(items.size, items.valid, (unscaled // 10**type.scale).view("u8" if self.unsigned else "i8"))

        return _for_items(whole, vector, type)


def _for_items(
    convert: Callable[[Vector, pa.DataType], Vector | None], vector: Vector, type: pa.DataType
) -> Vector | None:
    if not arrow_types.is_list(type):
        return convert(vector, type)
    items = _for_items(convert, vector.children[0], type.value_type)
    return items and replace(vector, children=(items,))


def _unscaled(decimals: Vector) -> Array | None:
    """Their digits, with 0 for a null, if int64 holds them all."""
    words: Array = decimals.values
    words = words.view(np.int64) if decimals.valid is None else words.view(np.int64) * decimals.valid.reshape(-1, 1)
    return words[:, 0] if (words[:, 1:] == (words[:, :1] >> 63)).all() else None


def _nearest_floats(decimals: Vector, type: pa.DataType) -> Vector | None:
    unscaled = _unscaled(decimals)
    if unscaled is None or not 0 <= type.scale <= _EXACT_POWERS_OF_TEN or ((unscaled >> 53) != (unscaled >> 63)).any():
        return None
    # Both sides are exact, so the division rounds once.
    return Vector(decimals.size, decimals.valid, unscaled.astype(np.float64) / 10.0**type.scale)


@dataclass(frozen=True)
class SparkVectorsToLists(HostStep):
    """Spark ML's struct has type 1 and `values` when dense, or type 0, `size`, `indices` and `values`."""

    size: int | None = None
    """Of every vector. It is checked before any is expanded."""
    max_size = 1 << 24
    grows = True

    def key(self) -> Key:
        return Key.of("SparkVectorsToLists", size=self.size)

    def result_type(self, type: pa.DataType) -> pa.DataType:
        return pa.large_list(pa.float64())

    def __call__(self, array: pa.Array) -> pa.Array:
        kind, size, indices, values = array.flatten()
        sparse = kind.fill_null(1).to_numpy() == 0
        given, listed = (lists.value_lengths().fill_null(0).to_numpy() for lists in (values, indices))
        sizes = np.where(sparse, size.fill_null(0).to_numpy(), given).astype(np.int64)
        self._check_sizes(sizes[np.asarray(array.is_valid())])
        if (listed != given * sparse).any():
            raise ColumnError("has a sparse vector whose indices and values differ in number. Write it again")
        rows = np.repeat(np.arange(len(array)), given)
        columns = np.arange(len(rows)) - offsets_of(given)[rows]
        columns[sparse[rows]] = indices.flatten().fill_null(-1).to_numpy()
        if ((columns < 0) | (columns >= sizes[rows])).any():
            raise ColumnError("has a sparse vector with an index outside its size. Write it again")
        offsets = offsets_of(sizes)
        dense = np.zeros(offsets[-1])
        dense[offsets[rows] + columns] = values.flatten().to_numpy(zero_copy_only=False)
        return pa.LargeListArray.from_arrays(offsets, dense, mask=array.is_null())

    def _check_sizes(self, sizes: NDArray[np.int64]) -> None:
        if len(absurd := sizes[(sizes < 0) | (sizes > self.max_size)]):
            raise ColumnError(
                f"has a vector of size {absurd[0]:,}; the limit is {self.max_size:,}. Load its fields "
                '"indices" and "values" with Ragged instead'
            )
        if self.size is not None and len(other := sizes[sizes != self.size]):
            raise ColumnError(f"has vectors of different sizes ({self.size} and {other[0]}). Load it with Ragged")


@dataclass(frozen=True)
class Tokenize(HostStep):
    tokenizer: Tokenizer
    grows = True

    def key(self) -> Key | None:
        return Key(f"Tokenize({ids})") if (ids := self.tokenizer.fingerprint()) else None

    def result_type(self, type: pa.DataType) -> pa.DataType:
        return pa.large_list(pa.int64())

    def __call__(self, array: pa.Array) -> pa.Array:
        return self.tokenizer.encode(array)


@dataclass(frozen=True)
class SplitWords(HostStep):
    tokenizer: WordTokenizer
    grows = True

    def key(self) -> Key | None:
        return Key(f"SplitWords({words})") if (words := self.tokenizer.fingerprint) else None

    def result_type(self, type: pa.DataType) -> pa.DataType:
        return pa.large_list(pa.large_string())

    def __call__(self, array: pa.Array) -> pa.Array:
        return self.tokenizer.encode(array)


@dataclass(frozen=True)
class TensorsToLists(HostStep):
    """Fixed-shape tensors as flat lists, in the order of their logical dimensions."""

    prefers_device = True

    def key(self) -> Key:
        return Key.of("TensorsToLists")

    def result_type(self, type: pa.DataType) -> pa.DataType:
        return pa.list_(type.value_type, type.storage_type.list_size)

    def shape(self, type: pa.DataType) -> tuple[int, ...]:
        return tuple(type.shape[axis] for axis in type.permutation or range(len(type.shape)))

    def __call__(self, array: pa.Array) -> pa.Array:
        type, lists = array.type, array.storage
        if not type.permutation:
            return lists
        size = lists.type.list_size
        order = np.arange(size).reshape(type.shape).transpose(type.permutation).reshape(-1)
        starts = size * (lists.offset + np.arange(len(lists)))
        items = lists.values.take(np.add.outer(starts, order).reshape(-1))
        return pa.FixedSizeListArray.from_arrays(items, size, mask=lists.is_null())

    def on_device(self, backend: Backend, vector: Vector, type: pa.DataType) -> Vector | None:
        return None if type.permutation and type.permutation != sorted(type.permutation) else vector
