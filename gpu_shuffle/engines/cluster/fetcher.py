"""One rank's buckets, fetched from the shards.

A rank works out which source rows a bucket has and asks each shard for its own. So workers never see a
plan, however large, and no rank waits for another.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpu_shuffle.backends.blocks import concatenate
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.base import Bucket
from gpu_shuffle.engines.cluster import tasks
from gpu_shuffle.engines.cluster.client import ClusterClient
from gpu_shuffle.engines.cluster.shards import Shards
from gpu_shuffle.engines.reducers import bucket_steps, reduce_bucket, rows_of
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.rows import Block, DeferredWarning, Layout, Lists
from gpu_shuffle.rows.layout import common_layout

# What a take should move, to be worth its task.
_CPU_TAKE_BYTES = 16 << 20
_GPU_TAKE_BYTES = 64 << 20
_MIN_BUCKET_BYTES = 1 << 20
# A bucket is a small part both of a worker's share of the rows and of the rank's memory.
_BUCKETS_IN_SHARE = 8
_BUCKETS_IN_MEMORY = 64


@dataclass(frozen=True)
class Fetcher:
    backend: Backend
    shards: Shards
    layout: Layout
    warnings: frozenset[DeferredWarning]
    nbytes: int
    on_gpus: bool
    receiver: str
    """The device that Dask can put rows on for this rank."""

    @classmethod
    def load(cls, backend: Backend, shards: Shards, cluster: ClusterClient) -> "Fetcher":
        layouts, warnings, sizes, devices = zip(*shards.summaries(), strict=True)
        direct = backend.device == tasks.WORKER_GPU and (cluster.own_worker or cluster.carries_device_memory)
        on_gpus, receiver = tasks.WORKER_GPU in devices, backend.device if direct else "cpu"
        return cls(backend, shards, common_layout(layouts), frozenset().union(*warnings), sum(sizes), on_gpus, receiver)

    def buckets(self, rank_plan: RankPlan, at_least: int | None) -> list[range]:
        shards, world_size = self.shards, rank_plan.schedule.batching.world_size
        nbytes = min(
            (_GPU_TAKE_BYTES if self.on_gpus else _CPU_TAKE_BYTES) * (len(shards.bounds) - 1),
            self.nbytes // (max(world_size, shards.num_workers) * _BUCKETS_IN_SHARE),
            self.backend.memory().total // _BUCKETS_IN_MEMORY,
        )
        row_bytes = self.nbytes / int(shards.bounds[-1]) + 8  # 8 for the row's place.
        return bucket_steps(rank_plan, int(max(nbytes, _MIN_BUCKET_BYTES) / row_bytes), at_least)

    def fetch(self, rank_plan: RankPlan, steps: range, stop: Stop) -> Bucket:
        backend, bounds = self.backend, self.shards.bounds
        with backend.background():
            rows = rows_of(backend, rank_plan, steps)
            places, counts = backend.group(rows, bounds)
            grouped = np.split(backend.download(rows[places]), np.cumsum(counts)[:-1])
        narrow = np.int32 if np.diff(bounds).max() < 2**31 else np.int64
        wanted = [(rows - first).astype(narrow) for rows, first in zip(grouped, bounds, strict=False)]
        del rows, grouped
        sent = self.shards.take(wanted, rank_plan.rank, self.receiver, stop)
        # Device memory would return to the serving stream, so it is held until this stream has read it.
        borrowed = [one for one in sent if one[-1] != "cpu"]
        with backend.background():
            blocks = [tasks.unwrap(one, backend) for one in sent]
            del sent
            bucket = reduce_bucket(backend, rank_plan, steps, self._joined(blocks), places)
        del borrowed
        return bucket

    def _joined(self, blocks: list[Block]) -> Block:
        """In the whole data's layout, which the shards that gave these rows may not have needed."""
        # On a GPU they are copied in any case, since their memory returns to a stream that no fence reaches.
        if len(blocks) == 1 and blocks[0].layout == self.layout and self.backend.device == "cpu":
            return replace(blocks[0], warnings=self.warnings)
        lists = tuple(Lists(values[:0], offsets[:1]) for values, offsets in blocks[0].lists)
        blocks.append(Block(self.layout, self.backend.empty((0, self.layout.words), np.uint64), lists, self.warnings))
        return concatenate(self.backend, blocks)
