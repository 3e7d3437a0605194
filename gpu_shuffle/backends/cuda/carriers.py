"""Vectors of any type in a cuDF frame and out again, with the same bits and over the same memory.

cuDF has no half floats, dates or lists of a fixed width, and Dask converts strings. So a column has a *carrier* type of
integers, lists and structs, and its own type is kept beside the frame.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.cuda import cudf_internals, frames, libcudf, libraries
from gpu_shuffle.backends.cuda.borrowed import Borrowed
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common import arrow_types
from gpu_shuffle.rows import Vector


def can_carry(type: pa.DataType) -> bool:
    leaves = list(arrow_types.leaves(type))
    known = all(arrow_types.is_text(leaf) or arrow_types.is_number(leaf) for leaf in leaves)
    return cudf_internals.AVAILABLE and known and not any(map(pa.types.is_decimal256, leaves))


def to_frame(backend: Backend, columns: Mapping[str, Vector], types: Mapping[str, pa.DataType]) -> Any:
    """None if a column has too many items for cuDF. Call it inside `background()`."""
    if any(len(array) > frames.MAX_OFFSET for vector in columns.values() for array in vector.arrays()):
        return None
    return frames.to_frame(backend, columns, pa.schema({name: _carrier(types[name]) for name in columns}), {})


def borrow(series: Any, type: pa.DataType) -> Borrowed:
    """A column of such a frame. Call it inside `background()`."""
    column = series.to_pylibcudf()[0]

    def rows(first: int, count: int) -> Vector:
        return _restored(libcudf.vector_of(column, _carrier(type), first, count), type)

    return Borrowed(libraries.selected_gpu() or 0, type, column.device_buffer_size(), rows)


def _carrier(type: pa.DataType) -> pa.DataType:
    if arrow_types.is_text(type):
        return pa.large_list(pa.uint8())
    if arrow_types.is_list(type):
        return pa.large_list(_carrier(type.value_type))
    if pa.types.is_struct(type):
        return arrow_types.map_children(type, _carrier)
    if pa.types.is_boolean(type) or pa.types.is_decimal(type):
        return type
    return pa.from_numpy_dtype(np.dtype(f"int{type.bit_width}"))


def _restored(vector: Vector, type: pa.DataType) -> Vector:
    if vector.values is not None:
        return replace(vector, values=vector.values.view(arrow_types.stored_dtype(type)[0]))
    if arrow_types.is_text(type):
        return vector
    types = [type.value_type] if arrow_types.is_list(type) else [field.type for field in type]
    return replace(vector, children=tuple(map(_restored, vector.children, types)))
