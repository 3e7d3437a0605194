"""Columns that are in a GPU's memory already, and are packed where they lie."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpu_shuffle.backends.choice import Device
from gpu_shuffle.backends.cuda import borrowed
from gpu_shuffle.backends.cuda.borrowed import Borrowed
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.rows import Vector, to_arrow
from gpu_shuffle.sources.fragments import DecodeRequest, Fragment, Piece, Projection, numbered
from gpu_shuffle.sources.frames.in_memory import Frame, TableSlice, library_of
from gpu_shuffle.sources.on_device import selected_projections
from gpu_shuffle.sources.scan import Scan, Source

_FRAGMENT_BYTES = 128 << 20
_FIRST_ROWS = 16  # Most reads on the host want only a sample.


def scan_of(columns: Mapping[str, Borrowed | pa.Array], num_rows: int, where: str) -> Scan:
    """At least one of the columns is on a GPU."""
    on_gpu = {name: column for name, column in columns.items() if isinstance(column, Borrowed)}
    gpu, *others = {column.gpu for column in on_gpu.values()}
    if others:
        raise ValueError(f"The columns of {where} are on cuda:{gpu} and cuda:{others[0]}. Move them to one GPU.")
    borrowed.wait_for_writers(gpu)
    backend = Device("cuda", gpu, "the columns are there").open(1)
    table = pa.table({name: column for name, column in columns.items() if name not in on_gpu})
    step = max(1, num_rows * _FRAGMENT_BYTES // max(1, sum(column.nbytes for column in columns.values())))
    whole = _GpuSlice(backend, on_gpu, table, num_rows, 0, num_rows, where)
    slices = (whole.cut(first, min(step, num_rows - first)) for first in range(0, num_rows, step))
    schema = pa.schema({name: column.type for name, column in columns.items()})
    return Scan(where, tuple(columns), [(where, schema)], numbered(slices), identity=None, on_gpu=True)


@dataclass(frozen=True)
class CudfFrame(Source):
    frame: Any

    @classmethod
    def wrap(cls, value: Any) -> Source | None:
        return cls(value) if library_of(value) == "cudf" and hasattr(value, "columns") else None

    def open(self, cache_dir: Path | None = None) -> Scan:
        frame, index = self.frame, self.frame.index
        series = {str(name): frame[name] for name in frame.columns} if index.nlevels == 1 else {}
        if series and (index.name is not None or type(index).__name__ != "RangeIndex"):
            series.setdefault(str(index.name or "index"), index.to_series())
        found = {name: borrowed.from_series(one) for name, one in series.items()}
        if not any(found.values()) or not len(frame):
            return Frame(frame).open()
        columns = {name: column or series[name].to_arrow() for name, column in found.items()}
        return scan_of(columns, len(frame), "the cudf DataFrame")


@dataclass(frozen=True, eq=False)
class _GpuSlice(Fragment):
    backend: Backend
    columns: Mapping[str, Borrowed]
    on_host: pa.Table
    """The other columns."""
    source_rows: int
    start: int
    stored_rows: int
    where: str

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the rows themselves."""
        names = [*self.columns, *self.on_host.column_names]
        table = pa.concat_tables(pa.table(piece) for piece in self.read_stored(names, self.stored_rows))
        kept = {name: vars(self)[name] for name in ("first_row", "selection", "num_rows") if name in vars(self)}
        return TableSlice, (table, self.where), kept

    def cut(self, first: int, count: int) -> "_GpuSlice":
        """A run of its stored rows, all selected."""
        start, first_row = self.start + first, self.first_row + first
        return self.replace(start=start, first_row=first_row, stored_rows=count, num_rows=count, selection=None)

    def decodes_on(self, backend: Backend) -> bool:
        return backend.device == self.backend.device

    def device_columns(self, request: DecodeRequest) -> tuple[str, ...]:
        wanted = request.wanted_on_device if self.decodes_on(request.backend) else {}
        return tuple(name for name in wanted if name in self.columns)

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
