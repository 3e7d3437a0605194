"""How `memory_limit` is shared out.

At most three buckets are in memory at once: one being read, one being gathered from, and the end of the
one before. Each aims at an eighth of the limit and may reach a sixth. The mapper gets a fifth, and the gathered
batches an eighth. The rest is for what allocators keep.
"""

from dataclasses import dataclass

from gpu_shuffle.common import host, ranks
from gpu_shuffle.common.checks import readable_bytes
from gpu_shuffle.storage.loading import Load

BUCKET_INDEX_BYTES = 24
"""For each row of a bucket: its place as stored and as used, and the index that orders it."""
MAPPER_INDEX_BYTES = 80
"""For each row of a mapped block: its row number, place and bucket, in their several stages."""

_BUCKET_SHARE, _MAPPER_SHARE, _BATCHES_SHARE, _SPILL_SHARE = 6, 5, 8, 32
_USUAL_BUCKET_SHARE = 8
_MIN_BATCHES = 4
_MAX_DEFAULT_LIMIT = 4 << 30
_EASY_BUCKET_BYTES = 32 << 20  # Smaller buckets gather faster, but need more writes.
_EASY_BUCKETS = 128
_EASY_WRITE_BYTES = 256 << 10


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

    def bucket_bytes(self, epoch_bytes: float) -> int:
        easy = self.limit if self.on_gpu else max(_EASY_BUCKET_BYTES, epoch_bytes / _EASY_BUCKETS)
        return int(min(self._beside_batches // _USUAL_BUCKET_SHARE, easy))

    @property
    def max_bucket_bytes(self) -> int:
        return self.limit // _BUCKET_SHARE

    def mapper_bytes(self, buckets: int, world_size: int) -> int:
        easy = self.limit if self.on_gpu else 4 * _EASY_WRITE_BYTES * max(16, buckets * world_size)
        return min(self._beside_batches // _MAPPER_SHARE, easy)

    def chunk_bytes(self, load: Load) -> int:
        in_flight = load.backend.gather_threads + 4
        return min(load.backend.chunk_bytes, self.limit // (_BATCHES_SHARE * in_flight))

    @property
    def batches_ahead(self) -> int:
        """The caller holds two batches as it takes the next. At least one more is made, so that training overlaps."""
        return max(1, int(self.limit / _BATCHES_SHARE / max(1.0, self.batch_bytes)) - 2)

    @property
    def _beside_batches(self) -> int:
        """The limit, less what the fewest batches in flight take beyond their share."""
        excess = max(0, _MIN_BATCHES * self.batch_bytes - self.limit / _BATCHES_SHARE)
        return int(max(self.limit / _MIN_BATCHES, self.limit - excess))

    def check_batch(self, rows: int, nbytes: float) -> None:
        """A bucket holds at least one batch, of `nbytes` with its index."""
        if nbytes > self.max_bucket_bytes:
            needed = int(nbytes * _BUCKET_SHARE) + _BUCKET_SHARE
            raise ValueError(
                f"A memory_limit of {readable_bytes(self.limit)} is too small: batches of {rows:,} rows need at "
                f"least {needed:,} bytes. Raise memory_limit, or lower batch_size."
            )
