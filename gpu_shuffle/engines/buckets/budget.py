"""How `memory_limit` is shared out.

At most three buckets are in memory at once: one being read, one being gathered from, and the end of the
one before. Each aims at an eighth of the limit and may reach a sixth. The mapper gets a fifth, and the gathered
batches an eighth. The rest is for what allocators keep.
"""

from dataclasses import dataclass

from gpu_shuffle.common import host, ranks
from gpu_shuffle.common.checks import readable_bytes
from gpu_shuffle.engines.base import Job

BUCKET_INDEX_BYTES = 24
"""For each row of a bucket: its place as stored and as used, and the index that orders it."""
MAPPER_INDEX_BYTES = 80
"""For each row of a mapped block: its row number, place and bucket, in their several stages."""

_BUCKET_SHARE, _MAPPER_SHARE, _BATCHES_SHARE, _SPOOLS_SHARE = 6, 5, 8, 32
_USUAL_BUCKET_SHARE = 8
_MAX_DEFAULT_LIMIT = 4 << 30
_EASY_BUCKET_BYTES = 32 << 20  # Smaller buckets gather faster, but cut blocks into more pieces.
_EASY_BUCKETS = 128
_EASY_PIECE_BYTES = 256 << 10


@dataclass(frozen=True)
class Budget:
    limit: int
    host_bytes: int
    """Host memory in which packed rows may wait before they spill to disk."""
    on_gpu: bool

    @classmethod
    def of(cls, job: Job, memory_limit: int | None, *, may_wait_in_memory: bool) -> "Budget":
        on_gpu = job.backend.device != "cpu"
        limit = memory_limit or min(_MAX_DEFAULT_LIMIT, job.backend.memory().free // 4)
        if not may_wait_in_memory:
            host_bytes = 0
        elif memory_limit and not on_gpu:
            host_bytes = limit // _SPOOLS_SHARE  # On the CPU, the host is the device that the limit is for.
        else:
            host_bytes = host.memory(ranks.local_size()).free // 3
        return cls(limit, host_bytes, on_gpu)

    def bucket_bytes(self, epoch_bytes: float) -> int:
        easy = self.limit if self.on_gpu else max(_EASY_BUCKET_BYTES, epoch_bytes / _EASY_BUCKETS)
        return int(min(self.limit // _USUAL_BUCKET_SHARE, easy))

    @property
    def max_bucket_bytes(self) -> int:
        return self.limit // _BUCKET_SHARE

    def mapper_bytes(self, buckets: int, world_size: int) -> int:
        easy = self.limit if self.on_gpu else 4 * _EASY_PIECE_BYTES * max(16, buckets * world_size)
        return min(self.limit // _MAPPER_SHARE, easy)

    def chunk_bytes(self, job: Job) -> int:
        in_flight = job.backend.gather_threads + 4
        return min(job.backend.chunk_bytes, self.limit // (_BATCHES_SHARE * in_flight))

    def batches_ahead(self, batch_bytes: float) -> int:
        """The caller holds two batches as it takes the next. At least one more is made, so that training overlaps."""
        return max(1, int(self.limit / _BATCHES_SHARE / max(1.0, batch_bytes)) - 2)

    def check_batch(self, rows: int, nbytes: float) -> None:
        """A bucket holds at least one batch, of `nbytes` with its index."""
        if nbytes > self.max_bucket_bytes:
            needed = int(nbytes * _BUCKET_SHARE) + _BUCKET_SHARE
            raise ValueError(
                f"A memory_limit of {readable_bytes(self.limit)} is too small: batches of {rows:,} rows need at "
                f"least {needed:,} bytes. Raise memory_limit, or lower batch_size."
            )
