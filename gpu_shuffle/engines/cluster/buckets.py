"""One rank's buckets, fetched from the shards.

A rank works out which source rows a bucket has and asks each shard for its own. So workers never see a
plan, however large, and no rank waits for another.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpu_shuffle.backends.blocks import Block, Note, concatenate
from gpu_shuffle.backends.layout import Layout, common_layout
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.base import Round
from gpu_shuffle.engines.cluster import tasks
from gpu_shuffle.engines.cluster.link import Link
from gpu_shuffle.engines.cluster.shards import Shards
from gpu_shuffle.engines.reducers import bucket_steps, reduce_bucket
from gpu_shuffle.orders.route import Route

# What a take should move, to be worth its task.
_CPU_PIECE_BYTES = 16 << 20
_GPU_PIECE_BYTES = 64 << 20
_MIN_BUCKET_BYTES = 1 << 20
# A bucket is a small part both of a worker's share of the rows and of the rank's memory.
_BUCKETS_IN_SHARE = 8
_BUCKETS_IN_MEMORY = 64


@dataclass(frozen=True)
class Fetcher:
    backend: Backend
    shards: Shards
    layout: Layout
    notes: frozenset[Note]
    nbytes: int
    on_gpus: bool
    receiver: str
    """The device that Dask can put pieces on for this rank."""

    @classmethod
    def load(cls, backend: Backend, shards: Shards, link: Link) -> "Fetcher":
        layouts, notes, sizes, devices = zip(*shards.summaries(), strict=True)
        direct = backend.device == tasks.WORKER_GPU and (link.own_worker or link.carries_device_memory)
        on_gpus, receiver = tasks.WORKER_GPU in devices, backend.device if direct else "cpu"
        return cls(backend, shards, common_layout(layouts), frozenset().union(*notes), sum(sizes), on_gpus, receiver)

    def buckets(self, route: Route, at_least: int | None) -> list[range]:
        shards, world_size = self.shards, route.schedule.geometry.world_size
        nbytes = min(
            (_GPU_PIECE_BYTES if self.on_gpus else _CPU_PIECE_BYTES) * (len(shards.bounds) - 1),
            self.nbytes // (max(world_size, shards.num_workers) * _BUCKETS_IN_SHARE),
            self.backend.memory().total // _BUCKETS_IN_MEMORY,
        )
        row_bytes = self.nbytes / int(shards.bounds[-1]) + 8  # 8 for the row's place.
        return bucket_steps(route, int(max(nbytes, _MIN_BUCKET_BYTES) / row_bytes), at_least)

    def fetch(self, route: Route, steps: range, stop: Stop) -> Round:
        stop.check()
        backend, bounds = self.backend, self.shards.bounds
        with backend.background():
            runs = [route.rows(backend, run) for run in route.cut(steps, route.plan.size)]
            rows = runs[0] if len(runs) == 1 else backend.xp.concatenate(runs)
            places, counts = backend.group(rows, bounds)
            grouped = np.split(backend.download(rows[places]), np.cumsum(counts)[:-1])
        narrow = np.int32 if np.diff(bounds).max() < 2**31 else np.int64
        wanted = [(rows - first).astype(narrow) for rows, first in zip(grouped, bounds, strict=False)]
        del runs, rows, grouped
        parcels = self.shards.take(wanted, route.rank, self.receiver, stop)
        with backend.background():
            pieces = [tasks.unwrap(parcel, backend) for parcel in parcels]
            del parcels
            return reduce_bucket(backend, route, steps, self._joined(pieces), places)

    def _joined(self, pieces: list[Block]) -> Block:
        """In the whole data's layout, which the shards that gave these pieces may not have needed."""
        if len(pieces) == 1 and pieces[0].layout == self.layout:
            return replace(pieces[0], notes=self.notes)
        lists = tuple(part._replace(values=part.values[:0], offsets=part.offsets[:1]) for part in pieces[0].lists)
        pieces.append(Block(self.layout, self.backend.empty((0, self.layout.words), np.uint64), lists, self.notes))
        return concatenate(self.backend, pieces)
