"""Vectors as cuDF DataFrames, over the same memory.

cuDF's public constructors cannot attach a time zone, a decimal's precision or categories to a column
without passing over its values, so this uses the ones that dask-cudf uses.
"""

from collections.abc import Mapping
from typing import Any

import cudf
import numpy as np
import pyarrow as pa
import pylibcudf as plc
from cudf.core.column import ColumnBase
from cudf.utils.dtypes import cudf_dtype_from_pa_type, dtype_to_pylibcudf_type

from gpu_shuffle.backends.cuda import spans, values
from gpu_shuffle.backends.vectors import Array, Vector
from gpu_shuffle.common import arrow_types

_MAX_OFFSET = 2**31 - 1
_DAY_SECONDS = 86_400


def to_frame(columns: Mapping[str, Vector], schema: pa.Schema) -> Any:
    return cudf.DataFrame._from_data({field.name: _cudf_column(columns[field.name], field) for field in schema})


def category_type(categories: Vector, type: pa.DataType, ordered: bool) -> Any:
    return cudf.CategoricalDtype(_cudf_column(categories, pa.field("categories", type, False)), ordered)


def to_categorical(places: Any, category_type: Any) -> Any:
    column, _ = places.to_pylibcudf()
    codes = spans.view(column.data(), np.int32, column.offset(), column.size()).astype(category_type._codes_dtype)
    type = dtype_to_pylibcudf_type(category_type)
    coded = plc.Column(type, len(codes), _span(codes), column.null_mask(), column.null_count(), 0, [])
    return cudf.Series._from_column(ColumnBase.create(coded, category_type), index=places.index)


def _cudf_column(vector: Vector, field: pa.Field) -> Any:
    try:
        dtype = cudf_dtype_from_pa_type(_nearest_type(field.type))
        return ColumnBase.create(_column(vector, field.type, field.nullable), dtype)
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
        items, wide = vector.children[0], vector.children[0].size > _MAX_OFFSET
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
    held_as = dtype_to_pylibcudf_type(cudf_dtype_from_pa_type(_nearest_type(type)))
    return plc.Column(held_as, vector.size, None if data is None else _span(data), mask, nulls, 0, children)


def _numbers(stored: Array, type: pa.DataType) -> Array:
    if pa.types.is_float16(type):
        return values.cast_to_float(stored, "float16", "float32")
    if pa.types.is_date32(type):
        return stored.astype(np.int64) * _DAY_SECONDS
    return stored.astype(np.int64) if pa.types.is_time32(type) else stored


def _span(array: Array) -> plc.gpumemoryview:
    return plc.gpumemoryview(array.reshape(-1).view(np.uint8))
