"""One epoch's map pass, which writes the table's rows to buckets, and the reading of those buckets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpu_shuffle.backends.blocks import take
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common import dtypes
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.base import Bucket
from gpu_shuffle.engines.buckets.budget import BUCKET_INDEX_BYTES, MAPPER_INDEX_BYTES, Budget
from gpu_shuffle.engines.reducers import bucket_bounds, bucket_steps, reduce_bucket
from gpu_shuffle.engines.scheduler import MappedEpoch
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.rows import Array, Block, offsets_of
from gpu_shuffle.storage.bucket_writer import BucketWriter
from gpu_shuffle.storage.buffers import SpillBuffer, SpillFile, as_bytes
from gpu_shuffle.storage.tables import StoredTable, read_array

_LIST_HEADROOM = 0.8  # Buckets of lists vary in size.


@dataclass(frozen=True)
class _Spilled:
    steps: range
    rows: int
    buffers: Sequence[SpillBuffer]
    """The low 32 bits of each row's place; the words; then each list's lengths and values."""

    @property
    def nbytes(self) -> int:
        return sum(buffer.size for buffer in self.buffers[1:]) + self.rows * BUCKET_INDEX_BYTES


@dataclass(frozen=True)
class Mapper:
    backend: Backend
    table: StoredTable
    budget: Budget
    min_buckets: int | None

    def map(self, rank_plan: RankPlan, spill: SpillFile, stop: Stop) -> MappedEpoch:
        row_bytes = _with_overhead(self._row_bytes, BUCKET_INDEX_BYTES)
        target = self.budget.bucket_bytes(row_bytes * rank_plan.place(rank_plan.steps))
        max_rows = int(target * (_LIST_HEADROOM if self.table.lists else 1) / row_bytes)
        while True:
            spill.rewind()
            buckets = self._write(rank_plan, bucket_steps(rank_plan, max_rows, self.min_buckets), spill, stop)
            largest = max(buckets, key=lambda bucket: bucket.nbytes)
            if len(largest.steps) == 1:
                self.budget.check_batch(largest.rows, largest.nbytes)
            if largest.nbytes <= self.budget.max_bucket_bytes:
                return MappedEpoch(rank_plan, [partial(self._reduce, rank_plan, bucket) for bucket in buckets])
            # The order put long lists together, which shows only now.
            max_rows = int(largest.rows * _LIST_HEADROOM * self.budget.max_bucket_bytes / largest.nbytes)
            del buckets, largest

    @property
    def _row_bytes(self) -> float:
        return self.table.nbytes / self.table.num_rows

    def _write(self, rank_plan: RankPlan, steps: Sequence[range], spill: SpillFile, stop: Stop) -> list[_Spilled]:
        backend, bounds = self.backend, bucket_bounds(rank_plan, steps)
        buckets = [self._bucket(*pair, spill) for pair in zip(steps, np.diff(bounds).tolist(), strict=True)]
        writers = [
            BucketWriter(spill, buffers) for buffers in zip(*(bucket.buffers for bucket in buckets), strict=True)
        ]
        # A block is in memory twice: as read, and grouped by bucket.
        room = self.budget.mapper_bytes(len(buckets), rank_plan.schedule.batching.world_size)
        max_rows = max(1, int(room / _with_overhead(2 * self._row_bytes, MAPPER_INDEX_BYTES)))
        max_list_bytes = room // 2
        blocks, first = self.table.blocks(backend, max_rows, max_list_bytes), 0
        while first < self.table.num_rows:
            stop.check()
            with backend.background():
                block = next(blocks)
                rows, places = rank_plan.places_of(backend, first, first + len(block))
                for some in _within_limits(backend, block, rows, max_rows, max_list_bytes):
                    order, counts = backend.group(places[some], bounds)
                    self._append(writers, take(backend, block, rows[some][order]), places[some][order], counts)
                first += len(block)
                del block, rows, places
        for writer in writers:
            writer.finish()
        return buckets

    def _reduce(self, rank_plan: RankPlan, bucket: _Spilled, stop: Stop) -> Bucket:
        backend, table = self.backend, self.table
        places, words, *lists = bucket.buffers
        with backend.background():
            arrays = [
                read_array(backend, places, np.uint32, [places.size // 4]),
                read_array(backend, words, np.uint64, [bucket.rows, table.layout.words]),
            ]
            for (kind, _, _), lengths, values in zip(table.lists, lists[::2], lists[1::2], strict=True):
                offsets = offsets_of(read_array(backend, lengths, np.int64, [bucket.rows]))
                shape = [int(offsets[-1]), *kind.shape]
                arrays += [read_array(backend, values, dtypes.carrier(kind.dtype), shape), offsets]
            low_bits, *uploaded = backend.upload_all(arrays)
            places = (low_bits - np.uint32(rank_plan.place(bucket.steps.start) % 2**32)).astype(np.int64)
            block = Block.from_arrays(table.layout, uploaded, table.warnings)
            return reduce_bucket(backend, rank_plan, bucket.steps, block, places)

    def _bucket(self, steps: range, rows: int, spill: SpillFile) -> _Spilled:
        row_bytes: list[float] = [4, self.table.layout.row_bytes]
        for part in self.table.lists:
            row_bytes += [8, part.values.size / self.table.num_rows]
        return _Spilled(steps, rows, [spill.buffer(int(rows * size)) for size in row_bytes])

    def _append(self, writers: Sequence[BucketWriter], block: Block, places: Array, counts: Array) -> None:
        download, ends = self.backend.download, offsets_of(counts)
        columns = [(download(places.astype(np.uint32)), ends), (download(block.words), ends)]
        for values, offsets in block.lists:
            on_host = download(offsets)
            columns += [(np.diff(on_host), ends), (download(values), on_host[ends])]
        for writer, (array, cuts) in zip(writers, columns, strict=True):
            data = as_bytes(array)
            writer.append(data, cuts * (len(data) // max(1, len(array))))


def _with_overhead(row_bytes: float, index_bytes: int) -> float:
    """A narrow row's indices leave allocators some slack, since few are there at once. A wide row's do not."""
    return row_bytes + max(index_bytes, row_bytes / 3)


def _within_limits(backend: Backend, block: Block, rows: Array, max_rows: int, max_list_bytes: int) -> Iterator[slice]:
    """Runs of `rows` small enough to copy at once; an order may repeat a block's rows many times over."""
    first = 0
    while first < len(rows):
        count = min(max_rows, len(rows) - first)
        while count > 1 and _list_bytes(backend, block, rows[first : first + count]) > max_list_bytes:
            count //= 2
        yield slice(first, first + count)
        first += count


def _list_bytes(backend: Backend, block: Block, rows: Array) -> int:
    return sum(
        int(backend.list_offsets(offsets, rows)[1][-1]) * (values.nbytes // max(1, len(values)))
        for values, offsets in block.lists
    )
