"""How `memory_limit` is shared out.

At most three buckets are in memory at once: one being read, one being gathered from, and the end of the
one before. Each aims at an eighth of the limit and may reach a sixth. The mapper gets a fifth, and the gathered
batches an eighth. The rest is for what allocators keep.
"""

from dataclasses import dataclass

from gpu_shuffle.common import host, ranks
from gpu_shuffle.common.checks import readable_bytes
from gpu_shuffle.storage.loading import Load
from gpu_shuffle.storage.tables import Table

BUCKET_INDEX_BYTES = 24
"""For each row of a bucket: its place as stored and as used, and the index that orders it."""
_MAPPER_INDEX_BYTES = 32  # For each row of a mapped block: its number, key and bucket, and its place twice.
_LIST_HEADROOM = 0.8  # Buckets and blocks of lists vary in size.

_BUCKET_SHARE, _MAPPER_SHARE, _BATCHES_SHARE, _SPILL_SHARE = 6, 5, 8, 32
_USUAL_BUCKET_SHARE = 8
_INDEX_SHARE, _MAX_INDEX_BYTES = 32, 2 << 20
_MIN_BATCHES = 4
_THREADS_BYTES = 4 << 20
_MAX_DEFAULT_LIMIT = 4 << 30
_EASY_BUCKET_BYTES = 32 << 20  # Smaller buckets gather faster, but need more writes.
_EASY_BUCKETS = 128
_EASY_SEGMENT_BYTES = 128 << 10


@dataclass(frozen=True)
class Budget:
    limit: int
    host_bytes: int
    """Host memory in which packed rows may wait before they spill to disk."""
    on_gpu: bool
    batch_bytes: float = 0
    """Of one unpacked batch."""

    @classmethod
    def of(cls, load: Load, memory_limit: int | None, *, may_wait_in_memory: bool) -> "Budget":
        on_gpu = load.backend.device != "cpu"
        limit = memory_limit or min(_MAX_DEFAULT_LIMIT, load.backend.memory().free // 4)
        if not may_wait_in_memory:
            host_bytes = 0
        elif memory_limit and not on_gpu:
            host_bytes = limit // _SPILL_SHARE  # On the CPU, the host is the device that the limit is for.
        else:
            host_bytes = host.memory(ranks.local_size()).free // 3
        return cls(limit, host_bytes, on_gpu)

    @classmethod
    def for_mapper(cls, nbytes: int) -> "Budget":
        """One of which the mapper gets `nbytes`, where nothing else takes a share."""
        return cls(_MAPPER_SHARE * nbytes, 0, on_gpu=False)

    def bucket_bytes(self, epoch_bytes: float) -> int:
        easy = self.limit if self.on_gpu else max(_EASY_BUCKET_BYTES, epoch_bytes / _EASY_BUCKETS)
        return int(min(self._beside_batches // _USUAL_BUCKET_SHARE, easy))

    @property
    def max_bucket_bytes(self) -> int:
        return self.limit // _BUCKET_SHARE

    def bucket_rows(self, table: Table, epoch_rows: int) -> int:
        row_bytes = _with_overhead(table.row_bytes, BUCKET_INDEX_BYTES)
        return int(self.bucket_bytes(row_bytes * epoch_rows) * (_LIST_HEADROOM if table.list_kinds else 1) / row_bytes)

    def mapper_rows(self, table: Table, buckets: int, *, dense: bool) -> int:
        """In a block. Unless the pass is `dense`, the wanted rows of several blocks wait beside it."""
        return _dealt_rows(table, buckets, self._beside_batches // _MAPPER_SHARE // (1 if dense else 2))

    def split_bytes(self, table: Table, buckets: int) -> int:
        """What is read at once of a bucket that is being split. That takes the place of a bucket being read."""
        return int(_dealt_rows(table, buckets, self._beside_batches // _USUAL_BUCKET_SHARE) * (table.row_bytes + 4))

    @property
    def index_bytes(self) -> int:
        """Of the map outputs' indexes, which are read for several buckets at once."""
        return min(_MAX_INDEX_BYTES, self.limit // _INDEX_SHARE)

    def chunk_bytes(self, load: Load) -> int:
        in_flight = load.backend.gather_threads + 4
        return min(load.backend.chunk_bytes, self.limit // (_BATCHES_SHARE * in_flight))

    @property
    def batches_ahead(self) -> int:
        """The caller holds two batches as it takes the next. At least one more is made, so that training overlaps."""
        return max(1, int(self.limit / _BATCHES_SHARE / max(1.0, self.batch_bytes)) - 2)

    @property
    def _beside_batches(self) -> int:
        """The limit, less the threads' own memory, and what the fewest batches in flight take beyond their share."""
        fixed = min(_THREADS_BYTES, self.limit // 4)
        excess = max(0, _MIN_BATCHES * self.batch_bytes - self.limit / _BATCHES_SHARE)
        return int(max(self.limit / _MIN_BATCHES, self.limit - fixed - excess))

    def check_batch(self, rows: int, nbytes: float) -> None:
        """A bucket holds at least one batch, of `nbytes` with its index."""
        if nbytes > self.max_bucket_bytes:
            needed = int(nbytes * _BUCKET_SHARE) + _BUCKET_SHARE
            raise ValueError(
                f"A memory_limit of {readable_bytes(self.limit)} is too small: batches of {rows:,} rows need at "
                f"least {needed:,} bytes. Raise memory_limit, or lower batch_size."
            )


def _dealt_rows(table: Table, buckets: int, nbytes: int) -> int:
    """Rows that are being dealt are in memory twice: as read, and sorted by bucket."""
    easy = _EASY_SEGMENT_BYTES * max(_EASY_BUCKETS // 4, buckets) / max(1.0, table.row_bytes)
    room = nbytes * (_LIST_HEADROOM if table.list_kinds else 1)
    return max(1, int(min(easy, room / _with_overhead(2 * table.row_bytes, _MAPPER_INDEX_BYTES))))


def _with_overhead(row_bytes: float, index_bytes: int) -> float:
    """A narrow row's indices leave allocators some slack, since few are there at once. A wide row's do not."""
    return row_bytes + max(index_bytes, row_bytes / 3)
