"""Parquet files and their row groups, decoded by pyarrow."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpu_shuffle.sources import footers, schemas
from gpu_shuffle.sources.files import File, Span
from gpu_shuffle.sources.frames import index_fields, named_ranges
from gpu_shuffle.sources.scan import Segment, Statistics

_READ_BUFFER = 1 << 16
_OLD_WRITER_SLACK = 100  # pyarrow reads this far past a chunk of parquet-mr 1.2.8 and earlier.


class ParquetFile:
    """A file's footer, and the columns that its folders and its pandas index add."""

    def __init__(self, file: File, partition: Mapping[str, pa.Scalar]) -> None:
        self.file = file
        self.metadata, self.stored_schema, self._footer_span = footers.read_footer(file)
        # The footer's own total is wrong in some files.
        self.group_rows = [
            footers.check_row_count(file, self.metadata.row_group(i).num_rows)
            for i in range(self.metadata.num_row_groups)
        ]
        stored = set(self.stored_schema.names)
        self.constants = {key: value for key, value in partition.items() if key not in stored}
        self.ranges = named_ranges(self.stored_schema, sum(self.group_rows))
        self.unnamed_index = index_fields(self.stored_schema)
        added = {key: value.type for key, value in self.constants.items()} | dict.fromkeys(self.ranges, pa.int64())
        self.schema = pa.schema([*self.stored_schema, *added.items()])

    def __getstate__(self) -> dict[str, Any]:
        # A worker that is sent one row group reads the footer itself, rather than be sent all of it.
        return {key: value for key, value in vars(self).items() if key not in ("metadata", "_leaves")}

    @cached_property
    def metadata(self) -> pq.FileMetaData:
        return footers.read_footer(self.file)[0]

    def row_groups(self) -> Iterator["RowGroup"]:
        first = 0
        for index, rows in enumerate(self.group_rows):
            yield RowGroup(self, index, first)
            first += rows

    def leaves(self, name: str) -> list[int]:
        """The file's physical columns that make up a column or struct field."""
        return self._leaves.get(name, [])

    def local_path(self, groups: Sequence["RowGroup"], names: Sequence[str]) -> AbstractContextManager[str]:
        """A local file that has at least these row groups' bytes for these columns."""
        spans = [span for group in groups for name in names for span in group.spans(name)]
        padded = [(first, min(stop + _OLD_WRITER_SLACK, self.file.size)) for first, stop in spans]
        return self.file.local_path([(0, 4), *padded, self._footer_span])

    @cached_property
    def _leaves(self) -> dict[str, list[int]]:
        leaves: dict[str, list[int]] = {}
        for index in range(self.metadata.num_columns):
            steps = self.metadata.schema.column(index).path.split(".")
            for depth in range(len(steps)):
                leaves.setdefault(".".join(steps[: depth + 1]), []).append(index)
        return leaves


class RowGroup(Segment):
    def __init__(self, parent: ParquetFile, index: int, first_in_file: int) -> None:
        self.parent, self.index, self._first_in_file = parent, index, first_in_file
        self.num_rows, self.where = parent.group_rows[index], parent.file.name

    def read(self, names: Sequence[str], max_rows: int) -> Iterator[Mapping[str, pa.Array]]:
        stored = [name for name in names if self.parent.leaves(name)]
        done = 0
        for count, piece in self._read_stored(stored, max_rows):
            for name in set(names) - set(stored):
                if name in self.parent.constants:
                    piece[name] = pa.repeat(self.parent.constants[name], count)
                else:
                    index = self.parent.ranges[name][self._first_in_file + done :][:count]
                    piece[name] = pa.array(np.arange(index.start, index.stop, index.step))
            done += count
            yield piece

    def spans(self, name: str) -> list[Span]:
        return [footers.chunk_span(self.parent.file, chunk, self.num_rows) for chunk in self._chunks(name)]

    def decoded_bytes(self, name: str) -> int:
        total = 0
        for chunk in self._chunks(name):
            footers.chunk_span(self.parent.file, chunk, self.num_rows)
            item_bytes = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}.get(chunk.physical_type, 8)
            if chunk.physical_type.endswith("BYTE_ARRAY"):
                # Dictionary pages hide the strings' length; the least and greatest are a sample of it.
                known = chunk.is_stats_set and chunk.statistics.has_min_max
                item_bytes += len(chunk.statistics.min_raw + chunk.statistics.max_raw) // 2 if known else 64
            total += max(chunk.num_values * item_bytes, chunk.total_uncompressed_size)
        return total or 8 * self.num_rows

    def statistics(self, name: str) -> Statistics:
        if name in self.parent.constants:
            value = self.parent.constants[name].as_py()
            return Statistics(value, value, value is None)
        if name in self.parent.ranges:
            index = self.parent.ranges[name][self._first_in_file :][: self.num_rows]
            return Statistics(min(index[0], index[-1]), max(index[0], index[-1]), False)
        chunks = self._chunks(name)
        found = chunks[0].statistics if len(chunks) == 1 and chunks[0].is_stats_set else None
        if found is None:
            return Statistics()
        has_nulls = found.null_count > 0 if found.has_null_count else None
        # Writers have ordered decimals and half floats wrongly, and times may not fit Python's types.
        if not found.has_min_max or found.logical_type.type not in ("NONE", "INT", "STRING", "DATE"):
            return Statistics(has_nulls=has_nulls)
        try:
            return Statistics(found.min, found.max, has_nulls)
        except (ValueError, OverflowError):  # A string cut in mid-character, or a date past the year 9999.
            return Statistics(has_nulls=has_nulls)

    def device_type(self, name: str) -> tuple[pa.DataType, frozenset[str]] | None:
        """The stored type and codecs of a top-level column, if it needs no special care from pyarrow."""
        chunks = self._chunks(name)
        if len(chunks) != 1 or chunks[0].physical_type == "INT96" or name not in self.parent.stored_schema.names:
            return None
        return self.parent.stored_schema.field(name).type, frozenset([chunks[0].compression])

    def list_items(self, name: str) -> int:
        return sum(chunk.num_values for chunk in self._chunks(name))

    def _chunks(self, name: str) -> list[pq.ColumnChunkMetaData]:
        group = self.parent.metadata.row_group(self.index)
        return [group.column(leaf) for leaf in self.parent.leaves(name)]

    def _read_stored(self, names: list[str], max_rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        if not names:
            yield from ((min(max_rows, self.num_rows - i), {}) for i in range(0, self.num_rows, max_rows))
            return
        # Buffered and not read ahead, so that memory does not grow with the row group.
        options = {"pre_buffer": False, "buffer_size": _READ_BUFFER, "page_checksum_verification": True}
        with self.parent.local_path([self], names) as path:
            try:
                with footers.open_reader(pa.OSFile(path), metadata=self.parent.metadata, **options) as reader:
                    try:
                        for batch in reader.iter_batches(max_rows, [self.index], names, use_threads=False):
                            yield batch.num_rows, {name: schemas.pick(batch, name) for name in names}
                    finally:
                        reader.close(force=True)
            except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                if getattr(error, "errno", None):
                    raise
                raise footers.damaged(self.parent.file, f"row group {self.index}: {error}") from None
