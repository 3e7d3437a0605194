"""Files as a dask-cudf or Dask DataFrame, whose partitions are packed as those of a user's frame are.

Each partition is computed in the task that packs it, as when Dask fuses tasks. So its frame is never stored or sent,
and rows that are cached are never decoded.
"""

import importlib
import importlib.util
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import dask.core
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.dataframe.dispatch import make_meta_dispatch
from dask.optimization import cull

from gpu_shuffle.backends.blocks import concatenate_vectors
from gpu_shuffle.backends.cuda import libraries
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.rows import Vector, from_arrow
from gpu_shuffle.sources.fragments import ROW, DecodeRequest, Fragment, Piece, Projection, Types
from gpu_shuffle.sources.frames.in_memory import TableSlice, library_of
from gpu_shuffle.sources.frames.on_gpu import GpuSlice
from gpu_shuffle.sources.frames.partitions import PartitionRows
from gpu_shuffle.sources.scan import Scan

# Decoded bytes. A GPU decodes fastest many row groups at a time.
_CPU_PARTITION_BYTES, _GPU_PARTITION_BYTES = 8 << 20, 128 << 20
_MAX_PARTITION_BYTES = 256 << 20

_request = ContextVar[DecodeRequest]("request")
"""Of whoever computes a partition: its device, and its limits."""


@dataclass(frozen=True, eq=False)
class _Run:
    """Fragments whose stored rows follow each other."""

    fragments: Sequence[Fragment]
    types: Types
    """Beside the frame, which would lose some."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Unique, since Dask takes collections with equal tokens for one, and a file's name does not say how it is read."""

    def __dask_tokenize__(self) -> object:
        return self.token

    def scan(self) -> Scan:
        return Scan("", (), (), self.fragments, None)

    def unselected(self) -> Scan:
        whole = [one.replace(selection=None, num_rows=one.stored_rows) for one in self.fragments]
        return replace(self.scan(), fragments=whole)


@dataclass(frozen=True, eq=False)
class _Meta:
    """An empty frame, which Dask would hash and copy. cuDF does both on the default stream, behind any training."""

    frame: Any

    def __dask_tokenize__(self) -> object:
        return library_of(self.frame)


make_meta_dispatch.register(_Meta, lambda meta, index=None: meta.frame)


class _FilePartition(PartitionRows):
    def __init__(self, run: _Run, graph: Mapping[Any, Any], key: Any) -> None:
        self._run, self._graph, self._key = run, graph, key
        first, last = run.fragments[0], run.fragments[-1]
        self.where = first.where if first.where == last.where else f"the files from {first.where} to {last.where}"
        self.first_row, self.stored_rows = first.first_row, sum(one.stored_rows for one in run.fragments)

    def in_process(self, names: Sequence[str], request: DecodeRequest) -> Fragment | None:
        if self.stored_rows * self.row_bytes(names) > min(request.max_bytes, _MAX_PARTITION_BYTES):
            return None
        earlier, types = _request.set(request), self._run.types
        try:
            (frame,) = dask.core.get(self._graph, [self._key])
        finally:
            _request.reset(earlier)
        if library_of(frame) != "cudf":
            columns = {name: _viewed(pa.chunked_array(pa.array(frame[name].array)), types[name]) for name in names}
            return TableSlice(pa.table(columns), self.where)
        with request.backend.background():
            on_gpu = {name: _carriers().borrow(frame[name], types[name]) for name in names}
        return GpuSlice.of(on_gpu, self.stored_rows, self.where)

    def decode_otherwise(self, request: DecodeRequest) -> Iterator[Piece]:
        """Too large to hold as a frame, and so in pieces."""
        return self._run.scan().pieces(request)

    def read_stored(self, names: Sequence[str], max_rows: int) -> Iterator[Mapping[str, pa.Array]]:
        types = {name: self._run.types[name] for name in names}
        for fragment in self._run.unselected().fragments:
            yield from fragment.read(types, int(max_rows * fragment.row_bytes(names)))

    def decoded_bytes(self, name: str) -> int:
        return int(sum(one.stored_rows * one.row_bytes([name]) for one in self._run.fragments))


def as_partitions(fragments: Sequence[Fragment], types: Types, backend: Backend) -> list[Fragment]:
    """The same rows, for a worker that packs on that back end."""
    if not (stored := {name: type for name, type in types.items() if name != ROW}):
        return list(fragments)
    runs = list(_runs(fragments, stored, on_gpu=backend.device != "cpu"))
    frame = collection_of(runs, stored, backend).optimize()
    graph, partitions = frame.__dask_graph__(), []
    for run, key in zip(runs, frame.__dask_keys__(), strict=True):
        partition: Fragment = _FilePartition(run, cull(graph, [key])[0], key)
        if any(fragment.selection for fragment in run.fragments):
            partition = partition.keep(np.concatenate([one.mask(0, one.stored_rows) for one in run.fragments]))
        partitions.append(partition)
    return partitions


def collection_of(runs: Sequence[_Run], types: Types, backend: Backend) -> Any:
    """The library of its `meta` makes it dask-cudf's or Dask's own."""
    empty = {name: pa.nulls(0, type) for name, type in types.items()}
    make = partial(dd.from_map, _read_partition, runs, label="gpu_shuffle_read")
    if not (_suits_cudf(backend, types) and importlib.util.find_spec("dask_cudf")):
        return make(meta=_Meta(_pandas_frame({name: [array] for name, array in empty.items()})))
    importlib.import_module("dask_cudf")  # It tells Dask about cuDF's frames.
    with backend.background():
        vectors = {name: from_arrow(array).map(backend.upload) for name, array in empty.items()}
        return make(meta=_Meta(_carriers().to_frame(backend, vectors, types)))


def _runs(fragments: Sequence[Fragment], types: Types, *, on_gpu: bool) -> Iterator[_Run]:
    run, nbytes, most = list[Fragment](), 0.0, _GPU_PARTITION_BYTES if on_gpu else _CPU_PARTITION_BYTES
    for fragment in fragments:
        size = fragment.stored_rows * fragment.row_bytes(types)
        follows = run and run[-1].first_row + run[-1].stored_rows == fragment.first_row
        # On the CPU it costs nothing to keep files apart, so that an error names one.
        if run and not (follows and nbytes + size <= most and (on_gpu or run[-1].where == fragment.where)):
            yield _Run(run, types)
            run, nbytes = [], 0.0
        run.append(fragment)
        nbytes += size
    yield _Run(run, types)


def _read_partition(run: _Run) -> Any:
    """A cuDF frame where the device decodes any column, and else a pandas one."""
    scan, types = run.unselected(), run.types
    request = replace(_request.get(), projections=list(map(Projection, types)), types=types)
    on_device = scan.decodes_on_device(_request.get()) and _suits_cudf(request.backend, types)
    if on_device and (frame := _cudf_frame(scan, request)) is not None:
        return frame
    pieces = []
    for piece in (piece for fragment in scan.fragments for piece in fragment.read(types, request.piece_bytes)):
        request.stop.check()
        pieces.append(piece)
    return _pandas_frame({name: [piece[name] for piece in pieces] for name in types})


def _cudf_frame(scan: Scan, request: DecodeRequest) -> Any:
    backend, pieces = request.backend, list[dict[Projection, Vector]]()
    for piece in scan.pieces(request):
        with backend.background():
            pieces.append(piece.vectors())
    with backend.background():
        vectors = {
            one.column: concatenate_vectors(backend, [piece.pop(one) for piece in pieces])
            for one in request.projections
        }
        return _carriers().to_frame(backend, vectors, request.types)


def _pandas_frame(columns: Mapping[str, Sequence[pa.Array]]) -> Any:
    """Arrow's own arrays. Strings go as binary, which Dask does not convert."""
    arrays = {name: pa.chunked_array(chunks) for name, chunks in columns.items()}
    arrays |= {name: _viewed(one, pa.large_binary()) for name, one in arrays.items() if one.type == pa.large_string()}
    return pd.DataFrame({name: pd.arrays.ArrowExtensionArray(one) for name, one in arrays.items()}, copy=False)


def _viewed(array: pa.ChunkedArray, type: pa.DataType) -> pa.ChunkedArray:
    return array if array.type == type else pa.chunked_array([chunk.view(type) for chunk in array.chunks], type)


def _suits_cudf(backend: Backend, types: Types) -> bool:
    usable = backend.decoder is not None and libraries.problem_with("cudf") is None
    return usable and all(map(_carriers().can_carry, types.values()))


def _carriers() -> Any:
    return importlib.import_module("gpu_shuffle.backends.cuda.carriers")  # It imports cuDF.
