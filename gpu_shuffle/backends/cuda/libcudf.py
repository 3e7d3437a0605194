"""libcudf's columns as vectors, over the same memory."""

import numpy as np
import pyarrow as pa
import pylibcudf as plc

from gpu_shuffle.backends.cuda import spans, values
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.common import arrow_types
from gpu_shuffle.rows import Array, Vector

DECIMALS = plc.TypeId.DECIMAL32, plc.TypeId.DECIMAL64, plc.TypeId.DECIMAL128


class UnexpectedTypeError(Exception):
    pass


def vector_of(column: plc.Column, type: pa.DataType, first: int, count: int) -> Vector:
    """`count` of a column's items, which has the plain Arrow type `type`."""
    _check_type(column.type(), type)
    first, valid = first + column.offset(), validity(column, first, count)
    if pa.types.is_decimal(type):
        return Vector(count, valid, _decimal_words(column, first, count))
    if arrow_types.is_number(type):
        return Vector(count, valid, spans.view(column.data(), arrow_types.stored_dtype(type)[0], first, count))
    if pa.types.is_struct(type):
        fields = zip(column.children(), type, strict=True)
        return Vector(count, valid, children=tuple(vector_of(one, field.type, first, count) for one, field in fields))
    if count:
        stored = column.child(0)
        width = plc.types.size_of(stored.type())  # Strings of over 2 GiB in all have 64-bit offsets.
        offsets = spans.view(stored.data(), f"i{width}", stored.offset() + first, count + 1).astype(np.int64)
    else:
        offsets = cp.zeros(1, np.int64)
    start, stop = int(offsets[0]), int(offsets[-1])
    if arrow_types.is_text(type):
        items = Vector(stop - start, values=spans.view(column.data(), np.uint8, start, stop - start))
    else:
        items = vector_of(column.child(1), type.value_type, start, stop - start)
    return Vector(count, valid, None, offsets - start if start else offsets, (items,))


def validity(column: plc.Column, first: int, count: int) -> Array | None:
    if not column.null_count():
        return None
    first += column.offset()
    return values.unpack_mask(spans.view(column.null_mask(), np.uint8, 0, -(-(first + count) // 8)), first, count)


def _decimal_words(column: plc.Column, first: int, count: int) -> Array:
    """libcudf keeps a decimal in 4, 8 or 16 bytes, and a vector in 16."""
    width = plc.types.size_of(column.type())
    if width == 16:
        return spans.view(column.data(), np.uint64, 2 * first, 2 * count).reshape(count, 2)
    words = cp.empty((count, 2), np.int64)
    words[:, 0] = spans.view(column.data(), f"i{width}", first, count)
    words[:, 1] = words[:, 0] >> 63
    return words.view(np.uint64)


def _check_type(found: plc.DataType, type: pa.DataType) -> None:
    if arrow_types.is_list(type):
        alike = found.id() == plc.TypeId.LIST
    elif pa.types.is_struct(type):
        alike = found.id() == plc.TypeId.STRUCT
    elif pa.types.is_decimal(type):
        alike = found.id() in DECIMALS and found.scale() == -type.scale
    elif pa.types.is_duration(type):  # Parquet has no such type, and the reader is not given Arrow's schema.
        alike = found.id() in (plc.TypeId.INT64, plc.DataType.from_arrow(type).id())
    else:
        naive = pa.timestamp(type.unit) if pa.types.is_timestamp(type) else type
        alike = found.id() == plc.DataType.from_arrow(pa.string() if arrow_types.is_text(type) else naive).id()
    if not alike:
        raise UnexpectedTypeError(f"{type} as {found.id().name}")
