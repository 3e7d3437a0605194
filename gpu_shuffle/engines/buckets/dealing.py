"""One epoch's map pass, which deals the shelf's rows into buckets, and the reading of those buckets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpu_shuffle.backends.arrow import offsets_of
from gpu_shuffle.backends.blocks import Block, take
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.backends.vectors import Array, Lists
from gpu_shuffle.common import dtypes
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.base import Round
from gpu_shuffle.engines.buckets.budget import BUCKET_INDEX_BYTES, MAPPER_INDEX_BYTES, Budget
from gpu_shuffle.engines.reducers import bucket_bounds, bucket_steps, map_rows, reduce_bucket
from gpu_shuffle.engines.storage.fan import Fan
from gpu_shuffle.engines.storage.shelf import Shelf, read_array
from gpu_shuffle.engines.storage.tapes import Spool, SpooledTape, as_bytes
from gpu_shuffle.orders.route import Route

_LIST_HEADROOM = 0.8  # Buckets of lists vary in size.


@dataclass(frozen=True)
class Bucket:
    steps: range
    rows: int
    tapes: Sequence[SpooledTape]
    """The low 32 bits of each row's place; the words; then each list's lengths and values."""

    @property
    def nbytes(self) -> int:
        return sum(tape.size for tape in self.tapes[1:]) + self.rows * BUCKET_INDEX_BYTES


@dataclass(frozen=True)
class DealtEpoch:
    backend: Backend
    shelf: Shelf
    route: Route
    buckets: Sequence[Bucket]

    def reduce(self, index: int) -> Round:
        backend, shelf, bucket = self.backend, self.shelf, self.buckets[index]
        places_tape, words_tape, *list_tapes = bucket.tapes
        with backend.background():
            arrays = [
                read_array(backend, places_tape, np.uint32, [places_tape.size // 4]),
                read_array(backend, words_tape, np.uint64, [bucket.rows, shelf.layout.words]),
            ]
            for (kind, _, _), lengths, values in zip(shelf.lists, list_tapes[::2], list_tapes[1::2], strict=True):
                offsets = offsets_of(read_array(backend, lengths, np.int64, [bucket.rows]))
                shape = [int(offsets[-1]), *kind.shape]
                arrays += [read_array(backend, values, dtypes.carrier(kind.dtype), shape), offsets]
            low_bits, words, *rest = backend.upload_all(arrays)
            places = (low_bits - np.uint32(self.route.place(bucket.steps.start) % 2**32)).astype(np.int64)
            block = Block(shelf.layout, words, tuple(map(Lists, rest[::2], rest[1::2])), shelf.notes)
            return reduce_bucket(backend, self.route, bucket.steps, block, places)


@dataclass(frozen=True)
class Dealer:
    backend: Backend
    shelf: Shelf
    budget: Budget
    min_buckets: int | None

    def deal(self, route: Route, spool: Spool, stop: Stop) -> DealtEpoch:
        row_bytes = self._row_bytes + BUCKET_INDEX_BYTES
        target = self.budget.bucket_bytes(row_bytes * route.place(route.steps))
        max_rows = int(target * (_LIST_HEADROOM if self.shelf.lists else 1) / row_bytes)
        while True:
            spool.rewind()
            buckets = self._map(route, bucket_steps(route, max_rows, self.min_buckets), spool, stop)
            largest = max(buckets, key=lambda bucket: bucket.nbytes)
            if len(largest.steps) == 1:
                self.budget.check_batch(largest.rows, largest.nbytes)
            if largest.nbytes <= self.budget.max_bucket_bytes:
                return DealtEpoch(self.backend, self.shelf, route, buckets)
            # The order put long lists together, which shows only now.
            max_rows = int(largest.rows * _LIST_HEADROOM * self.budget.max_bucket_bytes / largest.nbytes)
            del buckets, largest

    @property
    def _row_bytes(self) -> float:
        return self.shelf.nbytes / self.shelf.num_rows

    def _map(self, route: Route, steps: Sequence[range], spool: Spool, stop: Stop) -> list[Bucket]:
        backend, bounds = self.backend, bucket_bounds(route, steps)
        buckets = [self._bucket(*pair, spool) for pair in zip(steps, np.diff(bounds).tolist(), strict=True)]
        fans = [Fan(spool, tapes) for tapes in zip(*(bucket.tapes for bucket in buckets), strict=True)]
        # A block is in memory twice: as read, and grouped by bucket.
        room = self.budget.mapper_bytes(len(buckets), route.schedule.geometry.world_size)
        max_rows, max_list_bytes = max(1, int(room / (2 * self._row_bytes + MAPPER_INDEX_BYTES))), room // 2
        blocks, first = self.shelf.blocks(backend, max_rows, max_list_bytes), 0
        while first < self.shelf.num_rows:
            stop.check()
            with backend.background():
                block = next(blocks)
                rows, places = route.places_of(backend, first, first + len(block))
                for some in _within_limits(backend, block, rows, max_rows, max_list_bytes):
                    mapped = map_rows(backend, rows[some], places[some], bounds)
                    self._append(fans, take(backend, block, mapped.rows), mapped.places, mapped.counts)
                first += len(block)
                del block, rows, places
        for fan in fans:
            fan.finish()
        return buckets

    def _bucket(self, steps: range, rows: int, spool: Spool) -> Bucket:
        row_bytes: list[float] = [4, self.shelf.layout.row_bytes]
        for part in self.shelf.lists:
            row_bytes += [8, part.values.size / self.shelf.num_rows]
        return Bucket(steps, rows, [spool.tape(int(rows * size)) for size in row_bytes])

    def _append(self, fans: Sequence[Fan], block: Block, places: Array, counts: Array) -> None:
        download, ends = self.backend.download, offsets_of(counts)
        columns = [(download(places.astype(np.uint32)), ends), (download(block.words), ends)]
        for values, offsets in block.lists:
            on_host = download(offsets)
            columns += [(np.diff(on_host), ends), (download(values), on_host[ends])]
        for fan, (array, cuts) in zip(fans, columns, strict=True):
            data = as_bytes(array)
            fan.append(data, cuts * (len(data) // max(1, len(array))))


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
