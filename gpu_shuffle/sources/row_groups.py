"""Parquet files and their row groups, decoded by pyarrow."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpu_shuffle.sources import footers, int96, schemas
from gpu_shuffle.sources.files import File, Span
from gpu_shuffle.sources.frames import named_ranges
from gpu_shuffle.sources.leaves import StoredSchemas
from gpu_shuffle.sources.scan import Segment
from gpu_shuffle.sources.statistics import Statistics, chunk_statistics, constant_statistics

_READ_BUFFER = 1 << 16
_UNBUFFERED_PIECES = 12
_OLD_WRITER_SLACK = 100  # pyarrow reads this far past a chunk of parquet-mr 1.2.8 and earlier.
_ITEM_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}
_UNKNOWN_STRING_BYTES = 64


class ParquetFile:
    """A file's footer, and the columns that its folders and its pandas index add."""

    def __init__(self, file: File, partition: Mapping[str, pa.Scalar], known_schemas: StoredSchemas) -> None:
        reader, self._footer_span, self.footer_digest = footers.read_footer(file)
        self.file, self.metadata, self.stored = file, reader.metadata, known_schemas.of(file, reader)
        self.group_rows = footers.group_rows(file, self.metadata)
        self.constants = {key: value for key, value in partition.items() if not self.stored.column(key)}
        self.ranges = named_ranges(reader.schema_arrow, sum(self.group_rows))
        self.added_types = dict.fromkeys(self.ranges, pa.int64()) | {k: v.type for k, v in self.constants.items()}

    def __getstate__(self) -> dict[str, Any]:
        # A worker that is sent one row group reads the footer itself, rather than be sent all of it.
        return {key: value for key, value in vars(self).items() if key != "metadata"}

    @cached_property
    def metadata(self) -> pq.FileMetaData:
        footer = footers.read_footer(self.file)
        if footer.digest != self.footer_digest:
            raise self.file.changed()
        return footer.reader.metadata

    @property
    def stored_schema(self) -> pa.Schema:
        return self.stored.schema

    def row_groups(self) -> Iterator["RowGroup"]:
        first = 0
        for index, rows in enumerate(self.group_rows):
            yield RowGroup(self, index, first)
            first += rows

    def leaves(self, name: str) -> Sequence[int]:
        """The file's physical columns that make up a column or struct field."""
        column = self.stored.column(name)
        return column.leaves if column else ()

    def local_path(
        self, groups: Sequence["RowGroup"], names: Sequence[str], *, footer: bool = True
    ) -> AbstractContextManager[str]:
        """A local file that has at least these row groups' bytes for these columns."""
        if self.file.is_local:
            return self.file.local_path()
        spans = [span for group in groups for name in names for span in group.spans(name)]
        padded = [(first, min(stop + _OLD_WRITER_SLACK, self.file.size)) for first, stop in spans]
        return self.file.local_path([(0, 4), *padded, self._footer_span] if footer else padded)


class RowGroup(Segment):
    def __init__(self, parent: ParquetFile, index: int, first_in_file: int) -> None:
        self.parent, self.index, self._first_in_file = parent, index, first_in_file
        self.num_rows, self.where = parent.group_rows[index], parent.file.name

    def __reduce__(self) -> tuple[Any, ...]:
        return RowGroup, (self.parent, self.index, self._first_in_file)

    def read(self, names: Sequence[str], max_rows: int) -> Iterator[Mapping[str, pa.Array]]:
        added, done = [name for name in names if name in self.parent.added_types], 0
        for count, piece in self._read_stored(
            [name for name in names if name not in self.parent.added_types], max_rows
        ):
            for name in added:
                if name in self.parent.constants:
                    piece[name] = pa.repeat(self.parent.constants[name], count)
                else:
                    index = self._range(name)[done : done + count]
                    piece[name] = pa.array(np.arange(index.start, index.stop, index.step))
            done += count
            yield piece

    def spans(self, name: str) -> list[Span]:
        return [footers.chunk_span(self.parent.file, chunk, self.num_rows) for chunk in self._chunks(name)]

    def decoded_bytes(self, name: str) -> int:
        """Every read is sized by this, so it is also where an impossible claim is refused."""
        column, total = self.parent.stored.column(name), 0
        for chunk in self._chunks(name):
            footers.chunk_span(self.parent.file, chunk, self.num_rows)
            if column and not column.is_nested and chunk.num_values != self.num_rows:  # pyarrow would drop the rest.
                claim = f"column {name!r} claims {chunk.num_values:,} values for {self.num_rows:,} rows"
                raise footers.damaged(self.parent.file, claim)
            item_bytes = _ITEM_BYTES.get(chunk.physical_type) or 8 + _string_bytes(chunk)
            total += max(chunk.num_values * item_bytes, chunk.total_uncompressed_size)
        return total or 8 * self.num_rows

    def statistics(self, name: str) -> Statistics:
        if column := self.parent.stored.column(name):
            if len(column.leaves) != 1:
                return Statistics()
            return chunk_statistics(self._chunk(column.leaves[0]), column.item_type)
        if name in self.parent.constants:
            return constant_statistics(self.parent.constants[name])
        index = self._range(name)
        return Statistics(min(index[0], index[-1]), max(index[0], index[-1]), False)

    def device_type(self, name: str) -> tuple[pa.DataType, frozenset[str]] | None:
        """The stored type and codecs of a top-level column, if it needs no special care from pyarrow."""
        column = self.parent.stored.column(name)
        if column is None or len(column.path) != 1 or len(column.leaves) != 1:
            return None
        chunk = self._chunk(column.leaves[0])
        if chunk.physical_type == "INT96":
            return None
        return self.parent.stored_schema.field(name).type, frozenset([chunk.compression])

    def list_items(self, name: str) -> int:
        """The column's items, counting a null or empty list as one."""
        return sum(chunk.num_values for chunk in self._chunks(name))

    @cached_property
    def _metadata(self) -> pq.RowGroupMetaData:
        return self.parent.metadata.row_group(self.index)

    def _chunks(self, name: str) -> list[pq.ColumnChunkMetaData]:
        return list(map(self._chunk, self.parent.leaves(name)))

    def _chunk(self, leaf: int) -> pq.ColumnChunkMetaData:
        chunk = self._metadata.column(leaf)
        # Asked for the statistics of such a chunk, pyarrow aborts the process.
        if chunk.physical_type != self.parent.stored.physical_types[leaf]:
            raise footers.damaged(self.parent.file, f"row group {self.index} has a column of the wrong type")
        return chunk

    def _range(self, name: str) -> range:
        return self.parent.ranges[name][self._first_in_file : self._first_in_file + self.num_rows]

    def _read_stored(self, names: list[str], max_rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        if not names:
            yield from ((min(max_rows, self.num_rows - i), {}) for i in range(0, self.num_rows, max_rows))
            return
        columns = {name: column for name in names if (column := self.parent.stored.column(name))}
        paths = {name: column.path for name, column in columns.items()}
        in_int96 = [name for name, column in columns.items() if column.is_int96]
        leaves = sorted({leaf for column in columns.values() for leaf in column.leaves})
        # A buffer keeps memory from growing with the row group, but costs a copy.
        buffer_size = _READ_BUFFER if self.num_rows > _UNBUFFERED_PIECES * max_rows else 0
        options = {"pre_buffer": False, "buffer_size": buffer_size, "page_checksum_verification": True}
        with self.parent.local_path([self], names, footer=False) as path, pa.OSFile(path) as stream:
            try:
                reader = footers.open_reader(stream, metadata=self.parent.metadata, **options)
                for batch in reader.iter_batches(min(max_rows, self.num_rows), [self.index], leaves, use_threads=False):
                    piece = schemas.pick(batch, paths)
                    yield batch.num_rows, piece | {name: int96.repaired(piece[name]) for name in in_int96}
            except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                if getattr(error, "errno", None):
                    raise
                raise footers.damaged(self.parent.file, f"row group {self.index}: {error}") from None


def _string_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    """Dictionary pages hide the strings' length; the least and greatest are a sample of it."""
    found = chunk.statistics
    return len(found.min_raw + found.max_raw) // 2 if found is not None and found.has_min_max else _UNKNOWN_STRING_BYTES
