"""Parquet decoded on the GPU, through pylibcudf: unlike `cudf.read_parquet`, it takes a stream and keeps the order."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import pyarrow as pa
import pylibcudf as plc
import rmm

from gpu_shuffle.backends.cuda import libcudf, streams
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.backends.cuda.memory import MemoryPools
from gpu_shuffle.common import arrow_types
from gpu_shuffle.rows import Vector

# Not LZ4: pyarrow gives that name both to the form that libcudf reads and to Hadoop's, which it does not.
_CODECS = frozenset({"UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP", "BROTLI", "LZ4_RAW"})
_CALL_BYTES = 16 << 20, 1 << 30
_WORKING_COPIES = 8  # Room for the compressed pages, the reader's scratch space, casts and the packed rows.
_USE_PYARROW = "Set GPU_SHUFFLE_DECODER=pyarrow to decode on the host"


class Decoder:
    def __init__(self, memory: MemoryPools, threads: int) -> None:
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
        try:
            return {name: _selected(table, name, type) for name, type in columns.items()}
        except libcudf.UnexpectedTypeError as error:
            raise RuntimeError(f"cuDF decodes {error} in {where}. {_USE_PYARROW}.") from None


def _selected(table: plc.io.TableWithMetadata, name: str, type: pa.DataType) -> Vector:
    """A column, or a field of the structs in which the reader leaves it. A null struct makes its fields null."""
    names: Any = table.column_names(True)
    columns, masks = list(table.tbl.columns()), []
    *structs, last = [name] if name in dict(names) else name.split(".")
    for step in structs:
        struct = columns[list(dict(names)).index(step)]
        masks.append(libcudf.validity(struct, 0, struct.size()))
        names, columns = dict(names)[step], struct.children()
    column = columns[list(dict(names)).index(last)]
    vector = libcudf.vector_of(column, type, 0, column.size())
    known = [mask for mask in (*masks, vector.valid) if mask is not None]
    return replace(vector, valid=reduce(operator.and_, known)) if known else vector


def _decodes_alike(type: pa.DataType) -> bool:
    """libcudf gives half floats as strings, and times of day in other widths than Arrow."""
    if isinstance(type, pa.FixedShapeTensorType):
        return _decodes_alike(type.storage_type)
    if arrow_types.is_list(type):
        return _decodes_alike(type.value_type)
    kinds = (
        pa.types.is_integer,
        pa.types.is_timestamp,
        pa.types.is_duration,
        pa.types.is_decimal128,
        arrow_types.is_text,
    )
    return type in (pa.bool_(), pa.float32(), pa.float64(), pa.date32()) or any(is_kind(type) for is_kind in kinds)
