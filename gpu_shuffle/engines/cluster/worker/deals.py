"""Finding each rank's buckets in a shard, with one pass for an epoch.

The plan is run backwards over the shard's own rows, so a worker's work does not grow with the cluster. Rows that can be
read at random stay where they are, and only their numbers are sorted. Narrow rows on a disk are dealt as by `Buckets`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import take
from gpu_shuffle.backends.choice import host_backend
from gpu_shuffle.backends.cpu import scattering
from gpu_shuffle.backends.cpu.jit import address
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
from gpu_shuffle.storage.map_outputs import MapOutputs
from gpu_shuffle.storage.raw_files import Folder
from gpu_shuffle.storage.sharing.workspace import Room, Terms, Workspace
from gpu_shuffle.storage.stores import Store
from gpu_shuffle.storage.tables import StoredTable

INDEX_BYTES = 16
"""For each row of a shard: its number and its place, in two epochs."""
_ROWS_AT_ONCE = 1 << 16  # Their indexes stay in the CPU's cache.
_ROWS_FOR_EACH_BUCKET = 64  # At least, since each run of rows pays for a table of all the buckets.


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
        self._take(np.zeros(1, np.uint32), False)  # Loading a kernel can wait for training, so it is done now.

    def deal(self, epoch: ShardEpoch, stop: Stop) -> Dealt:
        return _RowIndex.of(epoch, self._take, stop)

    def lengths(self, index: int) -> NDArray[np.int64]:
        with self._backend.background():
            return np.diff(self._backend.download(self._block.lists[index].offsets))

    def close(self) -> None:
        vars(self).pop("_block", None)
        self._backend.trim()

    def _take(self, rows: NDArray[Any], to_device: bool) -> list[Array]:
        backend = self._backend
        with backend.background():
            arrays = take(backend, self._block, backend.upload(rows).astype(np.int64)).arrays
            return list(arrays if to_device else map(backend.download, arrays))


class RowsOnDisk(StoredRows):
    def __init__(self, host: Backend, store: Store, memory_bytes: int, folder: Folder) -> None:
        """A deal works within `memory_bytes`, and writes to `folder`."""
        self._host, self._store, self._folder, table = host, store, folder, store.table
        self._budget, self._is_wide = Budget(memory_bytes, 0, on_gpu=False), is_wide(table.row_bytes, len(table.lists))
        self.summary = Summary(table.layout, table.warnings, table.nbytes, ON_DISKS)
        self.host_bytes = store.held + INDEX_BYTES * table.num_rows * self._is_wide

    def deal(self, epoch: ShardEpoch, stop: Stop) -> Dealt:
        if self._is_wide:
            return _RowIndex.of(epoch, lambda rows, _: self._store.read(partial(self._read, rows)), stop)
        return self._store.read(partial(self._map, epoch, stop))

    def lengths(self, index: int) -> NDArray[np.int64]:
        return self._store.read(lambda table: table.lengths(index))

    def close(self) -> None:
        self._store.close()
        self._host.trim()

    def _read(self, rows: NDArray[Any], table: StoredTable) -> list[Array]:
        located = table.locate(rows.astype(np.int64))
        located.read_ahead()
        return list(located.read(self._host).arrays)

    def _map(self, epoch: ShardEpoch, stop: Stop, table: StoredTable) -> Dealt:
        deal = Deal(epoch.ranks, epoch.buckets, epoch.buckets, table.num_rows)
        with Workspace.private(Room(0, self._folder), Terms()).closed_on_failure() as workspace:
            mapper = Mapper(self._host, table, self._budget, epoch.places, deal, workspace, epoch.positions_of)
            written = mapper.map(0, stop)
        return _DealtRows(self._host, epoch.buckets, MapOutputs(table, workspace, written, 0) if written else None)


@dataclass(frozen=True)
class _RowIndex:
    """The rows of each rank's buckets in turn, ascending in each, and their places."""

    buckets: int
    starts: Indices
    rows: NDArray[Any]
    places: NDArray[np.uint32]
    read: Callable[[NDArray[Any], bool], list[Array]]

    @classmethod
    def of(cls, epoch: ShardEpoch, read: Callable[[NDArray[Any], bool], list[Array]], stop: Stop) -> "_RowIndex":
        """A counting sort. Running the plan twice costs less than memory for every row's key."""
        host, keys, count = host_backend(), Keys(epoch.places, epoch.ranks), epoch.buckets * len(epoch.ranks)
        bounds, step = keys.bounds(even_cuts(epoch.places.steps, epoch.buckets)), _ROWS_FOR_EACH_BUCKET * count
        step = max(step, _ROWS_AT_ONCE)

        def located() -> Iterator[tuple[int, Indices, NDArray[np.uint32], NDArray[np.uint32]]]:
            for first in range(0, epoch.num_rows, step):
                stop.check()
                own, positions = epoch.positions_of(host, first, min(first + step, epoch.num_rows))
                keys.replace_positions(positions)
                yield first, own, *scattering.locate(positions, bounds)

        starts = offsets_of(sum(scattering.count_items(buckets, count, None) for _, _, buckets, _ in located()))
        rows = host.empty(int(starts[-1]), np.uint32 if epoch.num_rows <= 2**32 else np.int64)
        places = host.empty(len(rows), np.uint32)
        to_rows, to_places = (address(array) + array.itemsize * starts[:-1] for array in (rows, places))
        for first, own, buckets, own_places in located():
            scattering.scatter((own + first).astype(rows.dtype), None, buckets, to_rows)
            scattering.scatter(own_places, None, buckets, to_places)
        return cls(epoch.buckets, starts, rows, places, read)

    def take(self, rank: int, bucket: int, *, to_device: bool) -> tuple[Array, ...]:
        first, stop = self.starts[rank * self.buckets + bucket :][:2]
        return (*self.read(self.rows[first:stop], to_device), self.places[first:stop]) if first < stop else ()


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
