"""Reading a Parquet footer, and refusing one that cannot be true."""

import mmap
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from gpu_shuffle.sources.files.base import File, Span
from gpu_shuffle.sources.files.urls import innermost
from gpu_shuffle.sources.parquet.short_bounds import without_short_bounds

SUFFIXES = (".parquet", ".parq", ".pq")
MAX_FOOTER_BYTES = 1 << 28
MAX_GROUP_ROWS = 2**31 - 1
MAX_EXPANSION = 1 << 20
"""Values, or uncompressed bytes, for each stored byte."""

_FIRST_READ = 1 << 16


class Footer(NamedTuple):
    reader: pq.ParquetReader
    """Open on the footer alone, so it gives metadata and schemas but no rows."""
    span: Span
    digest: str


def read_footer(file: File) -> Footer:
    tail = file.read((max(0, file.size - _FIRST_READ), file.size))
    if tail.endswith(b"PARE"):
        raise ValueError(f"{file.name} is encrypted, which is not supported. Write a plain copy.")
    if len(tail) < 12 or not tail.endswith(b"PAR1"):
        raise _not_parquet(file, tail[:64] if len(tail) == file.size else file.read((0, 64)))
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if length > min(file.size - 4, MAX_FOOTER_BYTES):
        raise damaged(file, f"its footer claims {length:,} bytes; the limit is the file's size, or 256 MiB")
    span = (file.size - length, file.size)
    data = b"PAR1" + (tail[-length:] if length <= len(tail) else file.read(span))
    # Thrift allocates what a list or string claims before reading it, and none is longer than the footer.
    limits = {"thrift_string_size_limit": length, "thrift_container_size_limit": min(length, 1_000_000)}
    try:
        reader = open_reader(pa.BufferReader(data), **limits)
        if repaired := without_short_bounds(data[4:-8], reader.metadata):
            reader = open_reader(pa.BufferReader(b"PAR1" + repaired + len(repaired).to_bytes(4, "little") + b"PAR1"))
    except (OSError, ValueError, pa.ArrowException) as error:
        raise damaged(file, f"its footer cannot be read: {error}") from None
    return Footer(reader, span, xxhash.xxh3_64_hexdigest(data))


def _not_parquet(file: File, head: bytes) -> ValueError:
    if b"PAR1".startswith(head[:4]):
        return damaged(file, "it is truncated, or still being written")
    if head.startswith(b"version https://git-lfs"):
        return ValueError(f"{file.name} is a Git LFS pointer. Fetch the data with git lfs pull.")
    if innermost(file.name).lower().endswith(SUFFIXES):  # A glob would select it again.
        remedy = "Copy or write it again"
    else:
        remedy = 'Select the data files with a glob such as "*.parquet"'
    return ValueError(f"{file.name} is not a Parquet file. {remedy}, or read text with Csv(...) or Text(...).")


def open_reader(source: pa.NativeFile, **options: Any) -> pq.ParquetReader:
    """The layer under `pq.ParquetFile`, which takes columns by number and so never mistakes a name."""
    reader = pq.ParquetReader()
    # Read as nanoseconds, Spark's INT96 times wrap round outside the years 1677 to 2262.
    reader.open(source, coerce_int96_timestamp_unit="us", **options)
    return reader


def group_rows(file: File, metadata: pq.FileMetaData) -> list[int]:
    """Each row group's rows. The footer's own total is wrong in some files."""
    counts = []
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        rows, limit = group.num_rows, min(MAX_GROUP_ROWS, MAX_EXPANSION * file.size)
        if not 0 <= rows <= limit:
            raise damaged(file, f"a row group claims {rows:,} rows; the limit is {limit:,}")
        if rows and group.num_columns != metadata.num_columns:
            raise damaged(file, f"a row group has {group.num_columns} of its {metadata.num_columns} columns")
        counts.append(rows)
    _check_chunks(file, metadata, [index for index, rows in enumerate(counts) if rows])
    return counts


def _check_chunks(file: File, metadata: pq.FileMetaData, groups: list[int]) -> None:
    """Have Arrow validate each chunk's metadata where it can raise.

    pyarrow's `RowGroupMetaData.column` aborts the process on a chunk that Arrow rejects. A buffered read
    validates them all before it asks for any bytes, so it needs no more than a closed file of the right size.
    """
    with pa.BufferReader(mmap.mmap(-1, file.size, mmap.MAP_PRIVATE, mmap.PROT_READ)) as blank:
        reader = open_reader(blank, metadata=metadata, pre_buffer=True)
    try:
        reader.read_row_groups(groups, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        if "closed" not in str(error):
            raise damaged(file, f"its footer is inconsistent: {error}") from None


def chunk_span(file: File, chunk: pq.ColumnChunkMetaData, rows: int) -> Span:
    """Where a column chunk lies, if what the footer says of it is possible."""
    first, size = chunk.data_page_offset, chunk.total_compressed_size
    if 0 < (dictionary := chunk.dictionary_page_offset or 0) < first:
        first = dictionary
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
