"""Parquet decoded on the GPU, through pylibcudf: unlike `cudf.read_parquet`, it takes a stream and keeps the order."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pylibcudf as plc
import rmm

from gpu_shuffle.backends.cuda import spans, streams, values
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.backends.cuda.memory import Memory
from gpu_shuffle.backends.vectors import Vector
from gpu_shuffle.common import arrow_types

# Not LZ4: pyarrow gives that name both to the form that libcudf reads and to Hadoop's, which it does not.
_CODECS = frozenset({"UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP", "BROTLI", "LZ4_RAW"})
_CALL_BYTES = 16 << 20, 1 << 30
_WORKING_COPIES = 8  # Room for the compressed pages, the reader's scratch space, casts and the packed rows.
_USE_PYARROW = "Set GPU_SHUFFLE_DECODER=pyarrow to decode on the host"


class Decoder:
    def __init__(self, memory: Memory, threads: int) -> None:
        self._memory, self._threads = memory, threads
        # The program's own resource may be a pool that keeps what is freed, or managed memory.
        self._resource = rmm.mr.CudaMemoryResource()

    def accepts(self, type: pa.DataType, codecs: frozenset[str]) -> bool:
        return codecs <= _CODECS and _decodes_alike(arrow_types.plain(type))

    def call_bytes(self) -> int:
        least, most = _CALL_BYTES
        return max(least, min(most, self._memory.available().free // (_WORKING_COPIES * self._threads)))

    def decode(
        self, files: Sequence[tuple[str, Sequence[int]]], columns: Mapping[str, pa.DataType]
    ) -> dict[str, Vector]:
        paths = [path for path, _ in files]
        where = paths[0] if len(paths) == 1 else f"the files from {paths[0]} to {paths[-1]}"
        builder = plc.io.parquet.ParquetReaderOptions.builder(plc.io.SourceInfo(paths))
        builder = builder.use_pandas_metadata(False).use_arrow_schema(False)
        options = builder.ignore_missing_columns(False).case_sensitive_names(True).build()
        options.set_column_names(list(columns))
        options.set_row_groups([list(groups) for _, groups in files])
        try:
            with streams.named_range("decode"):
                table = plc.io.parquet.read_parquet(options, stream=cp.cuda.get_current_stream(), mr=self._resource)
        except MemoryError:
            raise self._memory.out_of_memory(f"room for cuDF to decode row groups of {where}") from None
        except (RuntimeError, ValueError, OverflowError) as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise OSError(f"cuDF could not decode {where}: {cause}. {_USE_PYARROW}, which names any damage.") from error
        decoded = dict(zip(table.column_names(False), table.tbl.columns(), strict=True))
        try:
            return {name: _vector(decoded[name], type, 0, decoded[name].size()) for name, type in columns.items()}
        except _UnexpectedTypeError as error:
            raise RuntimeError(f"cuDF decodes {error} in {where}. {_USE_PYARROW}.") from None


class _UnexpectedTypeError(Exception):
    pass


def _decodes_alike(type: pa.DataType) -> bool:
    """libcudf gives half floats as strings, and decimals and times of day in other widths than Arrow."""
    if isinstance(type, pa.FixedShapeTensorType):
        return _decodes_alike(type.storage_type)
    if arrow_types.is_list(type):
        return _decodes_alike(type.value_type)
    kinds = pa.types.is_integer, pa.types.is_timestamp, pa.types.is_duration, arrow_types.is_text
    return type in (pa.bool_(), pa.float32(), pa.float64(), pa.date32()) or any(is_kind(type) for is_kind in kinds)


def _vector(column: plc.Column, type: pa.DataType, first: int, count: int) -> Vector:
    """`count` of a column's items, which has the plain Arrow type `type`."""
    _check_type(column, type)
    first, valid = first + column.offset(), None
    if column.null_count():
        valid = values.unpack_mask(spans.view(column.null_mask(), np.uint8, 0, -(-(first + count) // 8)), first, count)
    if arrow_types.is_number(type):
        return Vector(count, valid, spans.view(column.data(), arrow_types.stored_dtype(type)[0], first, count))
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
        items = _vector(column.child(1), type.value_type, start, stop - start)
    return Vector(count, valid, None, offsets - start if start else offsets, (items,))


def _check_type(column: plc.Column, type: pa.DataType) -> None:
    found = column.type().id()
    if arrow_types.is_list(type):
        expected = plc.TypeId.LIST
    else:
        expected = plc.DataType.from_arrow(pa.int64() if pa.types.is_duration(type) else _as_libcudf(type)).id()
    if found != expected:
        raise _UnexpectedTypeError(f"{type} as {found.name}")


def _as_libcudf(type: pa.DataType) -> pa.DataType:
    if arrow_types.is_text(type):
        return pa.string()
    return pa.timestamp(type.unit) if pa.types.is_timestamp(type) else type
