"""Columns that are in a GPU's memory already, and are packed where they lie."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.choice import Device
from gpu_shuffle.backends.cuda import borrowed
from gpu_shuffle.backends.cuda.borrowed import Borrowed
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.dtypes import as_bits
from gpu_shuffle.rows import Array, Vector, to_arrow
from gpu_shuffle.sources.fragments import DecodeRequest, Fragment, Piece, Projection, numbered
from gpu_shuffle.sources.frames.in_memory import Frame, TableSlice, library_of
from gpu_shuffle.sources.on_device import selected_projections
from gpu_shuffle.sources.scan import Scan, Source

Columns: TypeAlias = Mapping[str, Borrowed | pa.Array | pa.ChunkedArray]

_FRAGMENT_BYTES = 128 << 20
_FIRST_ROWS = 16  # Most reads on the host want only a sample.


def scan_of(columns: Columns, num_rows: int, where: str) -> Scan:
    """At least one of the columns is on a GPU."""
    whole = GpuSlice.of(columns, num_rows, where)
    whole.wait_for_writers()
    step = max(1, num_rows * _FRAGMENT_BYTES // max(1, sum(column.nbytes for column in columns.values())))
    slices = (whole.cut(first, min(step, num_rows - first)) for first in range(0, num_rows, step))
    schema = pa.schema({name: column.type for name, column in columns.items()})
    return Scan(where, tuple(columns), [(where, schema)], numbered(slices), identity=None, on_gpu=True)


def any_on_gpu(columns: Columns) -> bool:
    return any(isinstance(column, Borrowed) for column in columns.values())


def cudf_columns(frame: Any, names: Container[str] | None = None) -> Columns:
    """With the index's levels, as cuDF's own `to_arrow` has them. Only categories, structs and the like are copied."""
    series, index = {str(name): frame[name] for name in frame.columns}, frame.index
    if index.nlevels > 1:
        for level, name in enumerate(index.names):
            series.setdefault(str(level if name is None else name), index.get_level_values(level).to_series())
    elif index.name is not None or type(index).__name__ != "RangeIndex":
        series.setdefault(str(index.name or "index"), index.to_series())
    chosen = {name: one for name, one in series.items() if names is None or name in names}
    return {name: borrowed.from_series(one) or one.to_arrow() for name, one in chosen.items()}


@dataclass(frozen=True)
class CudfFrame(Source):
    frame: Any

    @classmethod
    def wrap(cls, value: Any) -> Source | None:
        return cls(value) if library_of(value) == "cudf" and hasattr(value, "columns") else None

    def open(self, cache_dir: Path | None = None) -> Scan:
        columns = cudf_columns(self.frame) if len(self.frame) else {}
        if not any_on_gpu(columns):
            return Frame(self.frame).open()
        return scan_of(columns, len(self.frame), "the cudf DataFrame")


@dataclass(frozen=True, eq=False)
class GpuSlice(Fragment):
    backend: Backend
    columns: Mapping[str, Borrowed]
    on_host: pa.Table
    """The other columns."""
    source_rows: int
    start: int
    stored_rows: int
    where: str

    @classmethod
    def of(cls, columns: Columns, num_rows: int, where: str) -> "GpuSlice":
        on_gpu = {name: column for name, column in columns.items() if isinstance(column, Borrowed)}
        gpu, *others = {column.gpu for column in on_gpu.values()}
        if others:
            raise ValueError(f"The columns of {where} are on cuda:{gpu} and cuda:{others[0]}. Move them to one GPU.")
        table = pa.table({name: column for name, column in columns.items() if name not in on_gpu})
        return cls(Device("cuda", gpu, "the columns are there").open(1), on_gpu, table, num_rows, 0, num_rows, where)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the rows themselves."""
        names = [*self.columns, *self.on_host.column_names]
        table = pa.concat_tables(pa.table(piece) for piece in self.read_stored(names, self.stored_rows))
        return TableSlice, (table, self.where), self.place()

    def wait_for_writers(self) -> None:
        borrowed.wait_for_writers(next(iter(self.columns.values())).gpu)

    def contents(self) -> bytes:
        """The same for the same rows. Only hashes leave the GPU."""
        backend, hashes = self.backend, []
        for name, column in self.columns.items():
            with backend.background():
                arrays = list(_defined_arrays(backend.xp, column.rows(self.start, self.stored_rows)))
                hashes.append([name, str(column.type), backend.digest(*arrays)])
        return digest(hashes).encode() + (self._host_slice().contents() if self.on_host.num_columns else b"")

    def cut(self, first: int, count: int) -> "GpuSlice":
        """A run of its stored rows, all selected."""
        start, first_row = self.start + first, self.first_row + first
        return self.replace(start=start, first_row=first_row, stored_rows=count, num_rows=count, selection=None)

    def decodes_on(self, backend: Backend) -> bool:
        return backend.device == self.backend.device

    def device_columns(self, request: DecodeRequest) -> tuple[str, ...]:
        wanted = request.wanted_on_device if self.decodes_on(request.backend) else {}
        return tuple(name for name, type in wanted.items() if name in self.columns and self.columns[name].type == type)

    def decode(self, request: DecodeRequest) -> Iterator[Piece]:
        if not (names := self.device_columns(request)):
            yield from super().decode(request)
            return
        step = max(1, int(request.max_bytes / self.row_bytes(request.types)))
        for first in range(0, self.stored_rows, step):
            part = self.cut(first, min(step, self.stored_rows - first))
            if self.selection:
                with request.backend.background():
                    part = part.keep(self.mask(first, part.stored_rows, request.backend), request.backend)
            if part.num_rows:
                yield Piece(part.num_rows, self.where, partial(part._vectors, request, names))

    def read_stored(self, names: Sequence[str], max_rows: int) -> Iterator[Mapping[str, pa.Array]]:
        first = 0
        while first < self.stored_rows:
            count = min(max_rows if first else min(max_rows, _FIRST_ROWS), self.stored_rows - first)
            yield self.cut(first, count)._downloaded(names)
            first += count

    def decoded_bytes(self, name: str) -> int:
        if name in self.columns:
            return self.columns[name].nbytes * self.stored_rows // self.source_rows
        return self._host_slice().decoded_bytes(name)

    def sample(self, name: str, type: pa.DataType) -> object:
        first = self.cut(0, min(_FIRST_ROWS, self.stored_rows))
        return TableSlice(pa.table(first._downloaded([name])), self.where).sample(name, type)

    def _vectors(self, request: DecodeRequest, names: Sequence[str]) -> dict[Projection, Vector]:
        stored = {name: self.columns[name].rows(self.start, self.stored_rows) for name in names}
        return selected_projections(request, [self], stored, self.where)

    def _downloaded(self, names: Sequence[str]) -> dict[str, pa.Array]:
        arrays = {}
        for name in names:
            if column := self.columns.get(name):
                with self.backend.background():
                    vector = column.rows(self.start, self.stored_rows).map(self.backend.download)
                arrays[name] = to_arrow(vector, column.type)
            else:
                (piece,) = self._host_slice().read_stored([name], self.stored_rows)
                arrays[name] = piece[name]
        return arrays

    def _host_slice(self) -> TableSlice:
        return TableSlice(self.on_host.slice(self.start, self.stored_rows), self.where)


def _defined_arrays(xp: Any, vector: Vector) -> Iterator[Array]:
    """A vector's arrays, with items wide enough to hash, and with zeros under its nulls."""
    if vector.valid is not None:
        yield xp.flatnonzero(~vector.valid)
    if vector.values is not None:
        bits = as_bits(vector.values)
        bits = bits if bits.dtype.itemsize >= 4 else bits.astype(np.uint32)
        if vector.valid is not None:
            bits = bits * vector.valid.reshape(-1, *[1] * (bits.ndim - 1))
        yield bits.reshape(-1)
    if vector.offsets is not None:
        yield vector.offsets
    for child in vector.children:
        yield from _defined_arrays(xp, child)
