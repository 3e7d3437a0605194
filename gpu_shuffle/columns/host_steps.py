"""Conversions that are done in Arrow, on the host, before a column is encoded."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.arrow import from_arrow, offsets_of
from gpu_shuffle.common import arrow_types
from gpu_shuffle.common.tokenizing import Tokenizer


class ColumnError(ValueError):
    """Its message finishes the sentence "Column x of file y ..."."""


class HostStep(Protocol):
    """Hashable, with a `repr` that says all that it does."""

    def result_type(self, type: pa.DataType) -> pa.DataType: ...

    def __call__(self, array: pa.Array) -> pa.Array: ...


@dataclass(frozen=True)
class DecimalsToFloats:
    def result_type(self, type: pa.DataType) -> pa.DataType:
        return pa.float64() if pa.types.is_decimal(type) else arrow_types.map_children(type, self.result_type)

    def __call__(self, array: pa.Array) -> pa.Array:
        # Arrow's direct cast can be a last digit off; through text each value is the nearest float.
        return array.cast(self._as_text(array.type)).cast(self.result_type(array.type))

    def _as_text(self, type: pa.DataType) -> pa.DataType:
        return pa.large_string() if pa.types.is_decimal(type) else arrow_types.map_children(type, self._as_text)


@dataclass(frozen=True)
class SparkVectorsToLists:
    """Spark ML's struct has type 1 and `values` when dense, or type 0, `size`, `indices` and `values`."""

    max_size = 1 << 24

    def result_type(self, type: pa.DataType) -> pa.DataType:
        return pa.large_list(pa.float64())

    def sizes(self, array: pa.Array) -> Any:
        kind, size, _, values = array.flatten()
        sparse = kind.fill_null(1).to_numpy() == 0
        sizes = np.where(sparse, size.fill_null(0).to_numpy(), values.value_lengths().fill_null(0).to_numpy())
        if len(sizes) and not 0 <= sizes.min() <= sizes.max() <= self.max_size:
            raise ColumnError(
                f"has a vector of size {sizes[np.abs(sizes).argmax()]:,}; the limit is {self.max_size:,}. Load "
                'its fields "indices" and "values" with Ragged instead'
            )
        return sizes

    def __call__(self, array: pa.Array) -> pa.Array:
        kind, _, indices, values = array.flatten()
        sparse, sizes = kind.fill_null(1).to_numpy() == 0, self.sizes(array)
        given, listed = (np.diff(from_arrow(lists).offsets) for lists in (values, indices))
        rows = np.repeat(np.arange(len(array)), given)
        columns = np.arange(len(rows)) - offsets_of(given)[rows]
        if (listed != given * sparse).any():
            raise ColumnError("has a sparse vector whose indices and values differ in number. Write it again")
        columns[sparse[rows]] = indices.flatten().fill_null(-1).to_numpy()
        if ((columns < 0) | (columns >= sizes[rows])).any():
            raise ColumnError("has a sparse vector with an index outside its size. Write it again")
        offsets = offsets_of(sizes)
        dense = np.zeros(offsets[-1])
        dense[offsets[rows] + columns] = values.flatten().to_numpy(zero_copy_only=False)
        return pa.LargeListArray.from_arrays(offsets, dense, mask=array.is_null())


@dataclass(frozen=True)
class Tokenize:
    tokenizer: Tokenizer

    def __repr__(self) -> str:
        return f"Tokenize({self.tokenizer.fingerprint()})"

    def result_type(self, type: pa.DataType) -> pa.DataType:
        return pa.large_list(pa.int64())

    def __call__(self, array: pa.Array) -> pa.Array:
        return self.tokenizer.encode(array)


@dataclass(frozen=True)
class TensorsToLists:
    """Fixed-shape tensors as flat lists, in the order of their logical dimensions."""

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
