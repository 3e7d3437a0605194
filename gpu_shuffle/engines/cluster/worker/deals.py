"""Finding each rank's buckets in a shard, with one pass for an epoch.

The plan is run backwards over the shard's own rows, so a worker's work does not grow with the cluster. Rows that can be
read at random stay where they are, and only their numbers are sorted. Narrow rows on a disk are dealt as by `Buckets`.
"""

import os
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import slab_array, take
from gpu_shuffle.backends.cpu import indices, scattering
from gpu_shuffle.backends.cpu.backend import CpuBackend
from gpu_shuffle.backends.cpu.memory import Slabs
from gpu_shuffle.backends.cpu.spans import Indices
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.buckets.budget import Budget
from gpu_shuffle.engines.buckets.keys import Keys
from gpu_shuffle.engines.buckets.mapper import Deal, Mapper
from gpu_shuffle.engines.cluster.messages import IN_RAM, ON_DISKS, ON_GPUS, EpochTerms, Excerpt, Summary
from gpu_shuffle.engines.cluster.parts import SourceRows
from gpu_shuffle.engines.in_place import is_wide
from gpu_shuffle.engines.reducers import even_cuts
from gpu_shuffle.orders.plan import SequentialPlan
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.rows import Array, Block, offsets_of
from gpu_shuffle.sharing.raw_files import Folder
from gpu_shuffle.sharing.workspace import Room, Terms, Workspace
from gpu_shuffle.storage.direct_files import DirectFile
from gpu_shuffle.storage.map_outputs import MapOutputs
from gpu_shuffle.storage.stores import Store
from gpu_shuffle.storage.tables import StoredTable

INDEX_BYTES = 16
"""For each row of a shard: its number and its place, in two epochs."""
# A shard is sorted in runs, so that the work takes little memory. Each is then a piece of every answer.
_MIN_RUN_ROWS, _MAX_RUNS = 1 << 18, 64
_SLICE_ROWS, _MAX_SLICES = 1 << 14, 256


class ShardEpoch:
    def __init__(self, terms: EpochTerms, rows: SourceRows) -> None:
        self._plan, self._rows, schedule = terms.plan, rows, terms.schedule
        self.num_rows, self.buckets, self.ranks = len(rows), terms.buckets, range(schedule.batching.world_size)
        self.places = RankPlan(0, SequentialPlan(schedule.position(schedule.steps)), schedule, 0)
        """Which place of which rank a position is depends on the schedule alone."""

    def positions_of(self, host: Backend, first: int, stop: int) -> tuple[Indices, Indices]:
        if not isinstance(plan := self._plan, Excerpt):
            return self._rows.positions_of(plan, host, first, stop)
        some = slice(*np.searchsorted(plan.rows, np.array([first, stop], plan.rows.dtype)))
        return plan.rows[some].astype(np.int64) - first, plan.positions[some].astype(np.int64)


class Dealt(Protocol):
    def take(self, rank: int, bucket: int, *, to_device: bool) -> tuple[Array, ...]:
        """No arrays, or those of a block and then its rows' places in the bucket, which are on the host."""


class StoredRows(ABC):
    """A shard's packed rows."""

    summary: Summary
    host_bytes: int
    """What it takes of the worker's RAM, with its epochs."""

    @cached_property
    def _indexer(self) -> "_ReusingBackend":
        return _ReusingBackend()

    @abstractmethod
    def deal(self, epoch: ShardEpoch, stop: Stop) -> Dealt: ...

    @abstractmethod
    def lengths(self, index: int) -> NDArray[np.int64]: ...

    @abstractmethod
    def close(self) -> None: ...


class RowsInMemory(StoredRows):
    """On the GPU, or on the host."""

    def __init__(self, backend: Backend, block: Block) -> None:
        self._backend, self._block, on_host = backend, block, backend.device == "cpu"
        self.summary = Summary(block.layout, block.warnings, block.nbytes, IN_RAM if on_host else ON_GPUS)
        self.host_bytes = INDEX_BYTES * len(block) + block.nbytes * on_host
        self._take(np.zeros(1, np.int64), False)  # Loading a kernel can wait for training, so it is done now.

    def deal(self, epoch: ShardEpoch, stop: Stop) -> Dealt:
        return _RowIndex.of(self._indexer, epoch, self._take, stop)

    def lengths(self, index: int) -> NDArray[np.int64]:
        with self._backend.background():
            return np.diff(self._backend.download(self._block.lists[index].offsets))

    def close(self) -> None:
        vars(self).pop("_block", None)
        self._backend.trim()

    def _take(self, rows: Indices, to_device: bool) -> list[Array]:
        backend = self._backend
        with backend.background():
            arrays = take(backend, self._block, backend.upload(rows)).arrays
            return list(arrays if to_device else map(backend.download, arrays))


class RowsOnDisk(StoredRows):
    def __init__(
        self, host: Backend, store: Store[StoredTable], memory_bytes: Callable[[], int], folder: Folder
    ) -> None:
        """A deal works within `memory_bytes`, and writes to `folder`."""
        self._host, self._store, self._folder, table = host, store, folder, store.table
        self._memory_bytes, self._is_wide = memory_bytes, is_wide(table.row_bytes, len(table.lists))
        self.summary = Summary(table.layout, table.warnings, table.nbytes, ON_DISKS)
        self.host_bytes = store.held + INDEX_BYTES * table.num_rows * self._is_wide
        self._spare = deque[Workspace](maxlen=1)

    def deal(self, epoch: ShardEpoch, stop: Stop) -> Dealt:
        if self._is_wide:
            return _RowIndex.of(self._indexer, epoch, lambda rows, _: self._store.read(partial(self._read, rows)), stop)
        return self._store.read(partial(self._map, epoch, stop))

    def lengths(self, index: int) -> NDArray[np.int64]:
        return self._store.read(lambda table: table.lengths(index))

    def close(self) -> None:
        self._spare.clear()
        self._store.close()
        self._host.trim()

    def _read(self, rows: Indices, table: StoredTable) -> list[Array]:
        located = table.locate(rows)
        located.read_ahead()
        return list(located.read(self._host).arrays)

    def _map(self, epoch: ShardEpoch, stop: Stop, table: StoredTable) -> Dealt:
        for extent in table.extents:  # Here, since a cache that was mended has new files.
            extent.file = DirectFile.of(extent.file, os.O_RDONLY)
        deal = Deal(epoch.ranks, epoch.buckets, epoch.buckets, table.num_rows)
        with self._workspace().closed_on_failure() as workspace:
            budget = Budget.for_mapper(self._memory_bytes())
            mapper = Mapper(self._host, table, budget, epoch.places, deal, workspace, epoch.positions_of)
            written = mapper.map(0, stop)
        dealt = _DealtRows(self._host, epoch.buckets, MapOutputs(table, workspace, written, 0) if written else None)
        weakref.finalize(dealt, self._spare.append, workspace).atexit = False
        return dealt

    def _workspace(self) -> Workspace:
        """That of an epoch which is over, if any. Freeing gigabytes of a file takes seconds."""
        try:
            (workspace := self._spare.pop()).rewind(Terms())
        except IndexError:
            workspace = Workspace.private(Room(0, self._folder), Terms())
            workspace.files = [DirectFile.of(file, os.O_RDWR) for file in workspace.files]
        return workspace


class _ReusingBackend(CpuBackend):
    """Dask has its workers' malloc give back all that is freed, and fresh pages cost more than dealing their rows."""

    def __init__(self) -> None:
        super().__init__()
        self._slabs = Slabs(spare=_MAX_RUNS)  # An epoch's index lies where the one before last did.

    def runs(self, first: int, length: int, stride: int, count: int) -> Indices:
        return indices.fill_runs(self.slab(8 * length * count).view(np.int64), first, length, stride)


class _SortedRun(NamedTuple):
    """Of consecutive rows of a shard."""

    first: int
    starts: Indices
    """Of each rank's buckets in turn."""
    rows: NDArray[np.uint32]
    """From `first`."""
    places: NDArray[np.uint32]


@dataclass(frozen=True)
class _RowIndex:
    host: _ReusingBackend
    buckets: int
    runs: Sequence[_SortedRun]
    read: Callable[[Indices, bool], list[Array]]

    @classmethod
    def of(
        cls, host: _ReusingBackend, epoch: ShardEpoch, read: Callable[[Indices, bool], list[Array]], stop: Stop
    ) -> "_RowIndex":
        keys, runs = Keys(epoch.places, epoch.ranks), []
        bounds = keys.bounds(even_cuts(epoch.places.steps, epoch.buckets))
        # Each bucket is sorted in slices. A rank then gathers from one at a time, which fits in its CPU's cache.
        slices = max(1, min(_MAX_SLICES, keys.count // _SLICE_ROWS) // (len(bounds) - 1))
        origins = np.repeat(bounds[:-1], slices)
        bounds = np.append(origins + (np.diff(bounds)[:, None] * np.arange(slices) // slices).ravel(), bounds[-1])
        for rows in even_cuts(epoch.num_rows, min(_MAX_RUNS, -(-epoch.num_rows // _MIN_RUN_ROWS))):
            stop.check()
            own, positions = epoch.positions_of(host, rows.start, rows.stop)
            keys.replace_positions(positions)
            buckets, _ = scattering.locate(positions, bounds, partial(slab_array, host))
            starts = offsets_of(scattering.count_items(buckets, len(origins), None))
            by_bucket = slab_array(host, (2, int(starts[-1])), np.uint32)
            scattering.sort_by_bucket(own, positions, buckets, starts, origins, by_bucket)
            runs.append(_SortedRun(rows.start, starts[::slices], *by_bucket))
        return cls(host, epoch.buckets, runs, read)

    def take(self, rank: int, bucket: int, *, to_device: bool) -> tuple[Array, ...]:
        spans = [slice(*run.starts[rank * self.buckets + bucket :][:2].tolist()) for run in self.runs]
        if not (size := sum(span.stop - span.start for span in spans)):
            return ()
        rows, places, done = slab_array(self.host, (size,), np.int64), slab_array(self.host, (size,), np.uint32), 0
        for run, span in zip(self.runs, spans, strict=True):
            some = slice(done, done := done + span.stop - span.start)
            np.add(run.rows[span], run.first, out=rows[some], dtype=np.int64)
            places[some] = run.places[span]
        return *self.read(rows, to_device), places


@dataclass(frozen=True)
class _DealtRows:
    host: Backend
    buckets: int
    outputs: MapOutputs | None
    """None if the epoch has none of the shard's rows."""

    def take(self, rank: int, bucket: int, *, to_device: bool) -> tuple[Array, ...]:
        number = rank * self.buckets + bucket
        segments = self.outputs and next(self.outputs.segments(range(number, number + 1)))
        if not segments or not segments.rows:
            return ()
        segments.read_ahead()
        block, places = segments.read(self.host)
        return *block.arrays, places
