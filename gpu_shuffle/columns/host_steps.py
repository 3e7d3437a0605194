"""Conversions that are done in Arrow, on the host, before a column is encoded."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpu_shuffle.backends.arrow import from_arrow, offsets_of, to_arrow
from gpu_shuffle.backends.vectors import Vector
from gpu_shuffle.common import arrow_types
from gpu_shuffle.common.tokenizing import Tokenizer

_EXACT_POWERS_OF_TEN = 22  # In float64.


class ColumnError(ValueError):
    """Its message finishes the sentence "Column x of file y ..."."""


class HostStep(Protocol):
    """Hashable, with a `repr` that says all that it does."""

    def result_type(self, type: pa.DataType) -> pa.DataType: ...

    def __call__(self, array: pa.Array) -> pa.Array: ...


class Input(NamedTuple):
    """A source column, and what is done to it on the host."""

    column: str
    step: HostStep | None = None

    def apply(self, array: pa.Array, where: str) -> pa.Array:
        try:
            return self.step(array) if self.step else array
        except ColumnError as error:
            raise ValueError(f"Column {self.column!r} of {where} {error}.") from error.__cause__


@dataclass(frozen=True)
class DecimalsToFloats:
    """Each value becomes the nearest float64, which Arrow's own cast can miss by a last digit."""

    def result_type(self, type: pa.DataType) -> pa.DataType:
        return arrow_types.with_leaf(type, pa.float64())

    def __call__(self, array: pa.Array) -> pa.Array:
        type = array.type
        if pa.types.is_decimal(type) and 0 <= type.scale <= _EXACT_POWERS_OF_TEN:
            vector = from_arrow(array)
            words = np.asarray(vector.values).view(np.int64)
            unscaled = words[:, 0]
            if (words[:, 1:] == (unscaled >> 63)[:, None]).all() and (np.abs(unscaled * 1.0) < 2**53).all():
                # Both sides are exact, so the division rounds once.
                return to_arrow(Vector(len(array), vector.valid, unscaled / 10.0**type.scale), pa.float64())
        return array.cast(arrow_types.with_leaf(type, pa.large_string())).cast(self.result_type(type))


@dataclass(frozen=True)
class DecimalsToIntegers:
    """Warehouses store ids as decimals, and a float on the way would change the large ones."""

    unsigned: bool = False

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


@dataclass(frozen=True)
class SparkVectorsToLists:
    """Spark ML's struct has type 1 and `values` when dense, or type 0, `size`, `indices` and `values`."""

    size: int | None = None
    """Of every vector. It is checked before any is expanded."""
    max_size: ClassVar[int] = 1 << 24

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
