"""Vectors as cuDF DataFrames, over the same memory."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import cudf
import numpy as np
import pyarrow as pa
import pylibcudf as plc

from gpu_shuffle.backends.cpu import frames as host_frames
from gpu_shuffle.backends.cuda import cudf_internals, values
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common import arrow_types
from gpu_shuffle.rows import Array, Vector, from_arrow

MAX_OFFSET = 2**31 - 1
_DAY_SECONDS = 86_400


def to_frame(backend: Backend, columns: Mapping[str, Vector], schema: pa.Schema, categories: Mapping[str, Any]) -> Any:
    if not cudf_internals.AVAILABLE:
        on_host = {name: vector.map(backend.download) for name, vector in columns.items()}
        return cudf.from_pandas(host_frames.to_frame(on_host, schema, categories), nan_as_null=False)
    return cudf_internals.frame_of({f.name: _cudf_column(columns[f.name], f, categories.get(f.name)) for f in schema})


def category_type(backend: Backend, categories: pa.Array, ordered: bool) -> Any:
    if not cudf_internals.AVAILABLE:
        return host_frames.category_type(categories, ordered)
    column = _cudf_column(from_arrow(categories).map(backend.upload), pa.field("categories", categories.type, False))
    return cudf.CategoricalDtype(column, ordered)


def _cudf_column(vector: Vector, field: pa.Field, categories: Any = None) -> Any:
    if categories is not None:
        places: Array = vector.values
        type = cudf_internals.code_type(categories)
        codes = replace(vector, values=places.astype(type.to_pandas_dtype()))
        return cudf_internals.column_of(_column(codes, type, field.nullable), categories)
    try:
        return cudf_internals.column_of(_column(vector, field.type, field.nullable), _nearest_type(field.type))
    except _NotInCudfError as error:
        raise ValueError(
            f'Column {field.name!r} has {error}, which cuDF cannot hold. Pass device="cpu" to get pandas DataFrames.'
        ) from None


class _NotInCudfError(Exception):
    pass


def _nearest_type(type: pa.DataType) -> pa.DataType:
    """What cuDF holds a plain type as. All but half floats are as `cudf.read_parquet` has them."""
    if pa.types.is_decimal256(type):
        raise _NotInCudfError(f"the type {type}")
    if arrow_types.is_list(type):
        return pa.list_(_nearest_type(type.value_type))
    if arrow_types.is_text(type):
        return pa.string()
    if pa.types.is_time(type):
        return pa.duration(type.unit)
    widened = {pa.float16(): pa.float32(), pa.date32(): pa.timestamp("s")}
    return widened.get(type) or arrow_types.map_children(type, _nearest_type)


def _column(vector: Vector, type: pa.DataType, nullable: bool = True) -> plc.Column:
    data, children = None, []
    if vector.values is not None:
        data = _numbers(vector.values, type)
    elif vector.offsets is None:
        children = [_column(child, field.type) for child, field in zip(vector.children, type, strict=True)]
    else:
        items, wide = vector.children[0], vector.children[0].size > MAX_OFFSET
        offsets = Vector(vector.size + 1, values=vector.offsets if wide else vector.offsets.astype(np.int32))
        children = [_column(offsets, pa.int64() if wide else pa.int32())]
        if arrow_types.is_text(type):
            data = items.values
        elif wide:
            raise _NotInCudfError(f"{items.size:,} list items in one batch")
        else:
            children.append(_column(items, type.value_type))
    # libcudf must be told the count, so a column that may have nulls makes the host wait.
    nulls = vector.size - int(vector.valid.sum()) if nullable and vector.valid is not None else 0
    mask = _span(values.pack_mask(vector.valid)) if nulls else None
    held_as = cudf_internals.held_as(_nearest_type(type))
    return plc.Column(held_as, vector.size, None if data is None else _span(data), mask, nulls, 0, children)


def _numbers(stored: Array, type: pa.DataType) -> Array:
    if pa.types.is_float16(type):
        return values.cast_to_float(stored, "float16", "float32")
    if pa.types.is_date32(type):
        return stored.astype(np.int64) * _DAY_SECONDS
    return stored.astype(np.int64) if pa.types.is_time32(type) else stored


def _span(array: Array) -> plc.gpumemoryview:
    return plc.gpumemoryview(array.reshape(-1).view(np.uint8))
