"""Reading a Parquet footer, and refusing one that cannot be true."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpu_shuffle.sources.files import File, Span

MAX_DEPTH = 32
MAX_FOOTER_BYTES = 1 << 28
MAX_GROUP_ROWS = 2**31 - 1
MAX_EXPANSION = 1 << 20
"""Values, or uncompressed bytes, for each stored byte of a column chunk."""

_FIRST_READ = 1 << 16


def read_footer(file: File) -> tuple[pq.FileMetaData, pa.Schema, Span]:
    """The footer, the schema that pyarrow will read the file with, and the footer's bytes."""
    tail = file.read((max(0, file.size - _FIRST_READ), file.size))
    if tail.endswith(b"PARE"):
        raise ValueError(f"{file.name} is encrypted, which is not supported. Write a plain copy.")
    if len(tail) < 12 or not tail.endswith(b"PAR1"):
        if not tail or file.read((0, 4)) == b"PAR1":
            raise damaged(file, "it is truncated, or still being written")
        raise ValueError(
            f'{file.name} is not a Parquet file. Select the data files with a glob such as "*.parquet", '
            "or read text with Csv(...) or Text(...)."
        )
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if length > min(file.size - 4, MAX_FOOTER_BYTES):
        raise damaged(file, f"its footer claims {length:,} bytes; the limit is the file's size, or 256 MiB")
    span = (file.size - length, file.size)
    try:
        reader = open_reader(pa.BufferReader(b"PAR1" + (tail[-length:] if length <= len(tail) else file.read(span))))
        metadata, schema = reader.metadata, reader.schema_arrow
    except (OSError, pa.ArrowException) as error:
        raise damaged(file, f"its footer cannot be read: {error}") from None
    for field in schema:
        if _deeper_than(field.type, MAX_DEPTH):
            raise ValueError(
                f"Column {field.name!r} of {file.name} is nested more than {MAX_DEPTH} levels deep, which "
                "is the limit. Write the file without it."
            )
    return metadata, schema, span


def open_reader(source: Any, **options: Any) -> pq.ParquetFile:
    # Read as nanoseconds, Spark's INT96 times wrap round outside the years 1677 to 2262.
    return pq.ParquetFile(source, coerce_int96_timestamp_unit="us", **options)


def check_row_count(file: File, rows: int) -> int:
    if not 0 <= rows <= MAX_GROUP_ROWS:
        raise damaged(file, f"a row group claims {rows:,} rows; the limit is {MAX_GROUP_ROWS:,}")
    return rows


def chunk_span(file: File, chunk: pq.ColumnChunkMetaData, rows: int) -> Span:
    """Where a column chunk lies, if what the footer says of it is possible."""
    first, size = chunk.data_page_offset, chunk.total_compressed_size
    if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < first:
        first = chunk.dictionary_page_offset
    if not 0 <= first <= first + size <= file.size:
        raise damaged(file, f"column {chunk.path_in_schema!r} lies outside the file")
    values, unpacked = chunk.num_values, chunk.total_uncompressed_size
    if values < rows or max(values, unpacked) > MAX_EXPANSION * size:
        raise damaged(
            file,
            f"column {chunk.path_in_schema!r} claims {values:,} values and {unpacked:,} bytes for {rows:,} "
            f"rows in {size:,} stored bytes; the limit is {MAX_EXPANSION:,} for each stored byte",
        )
    return first, first + size


def damaged(file: File, reason: str) -> ValueError:
    return ValueError(f"{file.name} is not a sound Parquet file: {reason.strip().rstrip('.')}. Copy or write it again.")


def _deeper_than(type: pa.DataType, levels: int) -> bool:
    children = (type.field(i).type for i in range(type.num_fields))
    return levels < 0 or any(_deeper_than(child, levels - 1) for child in children)
