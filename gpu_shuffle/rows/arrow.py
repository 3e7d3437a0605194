"""Between Arrow arrays and host vectors, without copying where Arrow's layout allows."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpu_shuffle.common import arrow_types
from gpu_shuffle.rows.vectors import Vector, offsets_of

_NUMBERS = {pa.from_numpy_dtype(code).id: np.dtype(code) for code in "bhiqBHIQefd"}


def from_arrow(array: pa.Array) -> Vector:
    """`array` must have a type that `arrow_types.plain` gives."""
    type, size = array.type, len(array)
    if not array.null_count and (number := _NUMBERS.get(type.id)):  # A wide table has thousands of these a piece.
        return Vector(size, None, _view(array.buffers()[1], number, array.offset, size))
    if isinstance(type, pa.BaseExtensionType):
        return from_arrow(array.storage)
    valid = _unpack_bits(array.buffers()[0], array) if array.null_count else None
    if pa.types.is_struct(type):
        return Vector(size, valid, children=tuple(map(from_arrow, array.flatten())))
    if pa.types.is_fixed_size_list(type):
        lengths = np.full(size, type.list_size) if valid is None else valid * type.list_size
        return Vector(size, valid, offsets=offsets_of(lengths), children=(from_arrow(array.flatten()),))
    if pa.types.is_large_list(type) or arrow_types.is_text(type):
        offsets = _view(array.buffers()[1], np.int64, array.offset, size + 1) if size else np.zeros(1, np.int64)
        first, count = int(offsets[0]), int(offsets[-1] - offsets[0])
        if valid is not None and np.diff(offsets)[~valid].any():
            # Arrow lets a null cover values; `take` writes the array again without them.
            return from_arrow(array.take(pa.array(np.arange(size), mask=~valid)))
        if pa.types.is_large_list(type):
            child = from_arrow(array.values.slice(first, count))
        else:
            child = Vector(count, values=_view(array.buffers()[2], np.uint8, first, count))
        return Vector(size, valid, offsets=offsets - first if first else offsets, children=(child,))
    if pa.types.is_boolean(type):
        return Vector(size, valid, _unpack_bits(array.buffers()[1], array))
    dtype, shape = arrow_types.stored_dtype(type)
    return Vector(size, valid, _view(array.buffers()[1], np.dtype((dtype, shape)), array.offset, size))


def to_arrow(vector: Vector, type: pa.DataType) -> pa.Array:
    """The inverse of `from_arrow`."""
    if isinstance(type, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(type, to_arrow(vector, type.storage_type))
    valid = None if vector.valid is None else _pack_bits(vector.valid)
    if pa.types.is_struct(type):
        fields = [to_arrow(child, field.type) for child, field in zip(vector.children, type, strict=True)]
        return pa.Array.from_buffers(type, vector.size, [valid], children=fields)
    if arrow_types.is_list(type):
        items = to_arrow(vector.children[0], type.value_type)
        if pa.types.is_large_list(type):
            return pa.Array.from_buffers(type, vector.size, [valid, pa.py_buffer(vector.offsets)], children=[items])
        if vector.valid is not None and not vector.valid.all():
            # A null list of fixed size has items too. Arrow's own cast reads out of bounds to make them.
            present = np.repeat(vector.valid, type.list_size)
            items = items.take(pa.array(np.cumsum(present) - 1, mask=~present))
        return pa.Array.from_buffers(type, vector.size, [valid], children=[items])
    if arrow_types.is_text(type):
        buffers = [valid, pa.py_buffer(vector.offsets), pa.py_buffer(vector.children[0].values)]
        return pa.Array.from_buffers(type, vector.size, buffers)
    values = _pack_bits(vector.values) if pa.types.is_boolean(type) else pa.py_buffer(vector.values)
    return pa.Array.from_buffers(type, vector.size, [valid, values])


def release_host_memory() -> None:
    """Give the system back what decoding has freed."""
    pa.allocate_buffer(64)  # mimalloc releases nothing for a thread that has never allocated.
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()  # glibc keeps what threads freed, unless told.


def _view(buffer: pa.Buffer | None, dtype: Any, first: int, count: int) -> NDArray[Any]:
    if count == 0 or buffer is None:
        return np.empty(0, dtype)
    return np.frombuffer(buffer, dtype, count, first * np.dtype(dtype).itemsize)


def _unpack_bits(buffer: pa.Buffer | None, array: pa.Array) -> NDArray[np.bool_]:
    first, skipped = divmod(array.offset, 8)
    packed = _view(buffer, np.uint8, first, -(-(skipped + len(array)) // 8) if len(array) else 0)
    return np.unpackbits(packed, bitorder="little")[skipped : skipped + len(array)].view(np.bool_)


def _pack_bits(bools: Any) -> pa.Buffer:
    return pa.py_buffer(np.packbits(bools, bitorder="little"))
