"""Scans and fragments of token rows.

Their columns are plain matrices, so every reader is right without knowing of them. A loader asks for the rows
themselves instead, under one of two hidden names, and has the gather make the matrices: see columns/computed.py.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.cpu.tokens import token_matrices
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.rows import Lists
from gpu_shuffle.sources.fragments import ROW, DecodeRequest, Fragment, Piece, WantedTypes, numbered
from gpu_shuffle.sources.frames.in_memory import TableSlice
from gpu_shuffle.sources.scan import DOCUMENTS, TOKENS, Scan, TokenColumns
from gpu_shuffle.sources.statistics import Statistics
from gpu_shuffle.sources.tokens.store import Stream

_FRAGMENT_TOKENS = 1 << 21
_PIECE_TOKENS = 1 << 18  # They pass through int64.
_ROW_BYTES = 32  # Beside its tokens.


class TokenRows(Fragment):
    is_made_here = True

    def __init__(self, columns: TokenColumns, stream: Stream, rows: range, where: str) -> None:
        self._columns, self._stream, self._rows = columns, stream, rows
        self.stored_rows, self.where = len(rows), where

    @abstractmethod
    def _prepare(self, with_documents: bool, stop: Stop) -> None:
        """Do beforehand, where it can be stopped, any long work that `_encode` would."""

    @abstractmethod
    def _encode(self, rows: range, with_documents: bool) -> Lists: ...

    def decode(self, request: DecodeRequest) -> Iterator[Piece]:
        self._prepare(self._needs_documents(list(request.types)), request.stop)
        yield from super().decode(request)

    def read_stored(self, names: Sequence[str], max_rows: int) -> Iterator[Mapping[str, pa.Array]]:
        step = max(1, min(max_rows, _PIECE_TOKENS // self._columns.length))
        with_documents = self._needs_documents(names)
        for first in range(0, self.stored_rows, step):
            rows = self._encode(self._rows[first : first + step], with_documents)
            yield {name: self._column(rows, name) for name in names}

    def decoded_bytes(self, name: str) -> int:
        length = self._columns.length
        row_bytes = 8 * length if name in self._columns.parts else _ROW_BYTES + length * self._stream.packing.bits // 8
        return row_bytes * self.stored_rows

    def stored_statistics(self, name: str) -> Statistics:
        """They are exact, or wider."""
        part, (_, low, high) = self._columns.parts.get(name), self._stream
        if part and part.needs_documents:
            return Statistics(0, self._columns.length, False)
        return Statistics(low, high, False)

    def for_workers(self, types: WantedTypes) -> Fragment:
        """They cannot read this process's file."""
        names = [name for name in types if name != ROW]
        pieces = list(map(pa.table, self.read_stored(names, self.stored_rows))) if names else [pa.table({})]
        return TableSlice(pa.concat_tables(pieces), self.where).replace(stored_rows=self.stored_rows, **self.place())

    def _needs_documents(self, names: Sequence[str]) -> bool:
        parts = self._columns.parts
        return any(parts[name].needs_documents if name in parts else name == DOCUMENTS for name in names)

    def _column(self, rows: Lists, name: str) -> pa.Array:
        if name not in self._columns.parts:
            return pa.LargeListArray.from_arrays(rows.offsets, rows.values)
        matrix = np.empty((1, len(rows.offsets) - 1, self._columns.length), np.int64)
        token_matrices(rows.values, rows.offsets[:-1], [self._columns.parts[name]], matrix)
        return pa.FixedSizeListArray.from_arrays(matrix.ravel(), self._columns.length)


@dataclass(frozen=True, eq=False)
class _TokenScan(Scan):
    def stored_types(self, name: str) -> list[tuple[str, pa.DataType]]:
        hidden = name in (TOKENS, DOCUMENTS)
        return [(self.description, pa.large_list(pa.int32()))] if hidden else super().stored_types(name)


def token_scan(
    description: str,
    columns: TokenColumns,
    num_rows: int,
    fragment: Callable[[range], TokenRows],
    identity: str | None,
    source: Scan,
) -> Scan:
    """Columns whose names start with an underscore are virtual."""
    step = max(1, _FRAGMENT_TOKENS // columns.length)
    return _TokenScan(
        description,
        tuple(name for name in columns.parts if not name.startswith("_")),
        [(description, pa.schema(dict.fromkeys(columns.parts, pa.list_(pa.int64(), columns.length))))],
        numbered(fragment(range(num_rows)[first : first + step]) for first in range(0, num_rows, step)),
        identity,
        splits=source.splits,
        token_columns=columns,
    )
