"""One rank's buckets, asked of the workers directly.

Each shard deals an epoch once for all ranks, and sends a rank its rows of a bucket with their places. So the scheduler
has no part in an epoch, and no rank waits for another.
"""

import itertools
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import concatenate
from gpu_shuffle.common.digests import digest, digest_bytes
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.base import Bucket
from gpu_shuffle.engines.cluster import messages
from gpu_shuffle.engines.cluster.client import ClusterClient, in_any_order
from gpu_shuffle.engines.cluster.messages import WORKER_GPU, EpochTerms, Excerpt, Lease, Summary
from gpu_shuffle.engines.cluster.spread import Placed, Spread
from gpu_shuffle.engines.reducers import bucket_count, even_cuts, reduce_bucket
from gpu_shuffle.engines.scheduler import MappedEpoch
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.rows import Block
from gpu_shuffle.rows.layout import common_layout
from gpu_shuffle.storage.loading import Load

# What an answer should carry at most.
_CPU_ANSWER_BYTES = 16 << 20
_GPU_ANSWER_BYTES = 64 << 20
_MIN_BUCKET_BYTES = 1 << 20
# A bucket is a small part both of a worker's share of the rows and of the rank's memory.
_BUCKETS_IN_SHARE = 4
_BUCKETS_IN_MEMORY = 64
_INDEX_BYTES = 8


@dataclass(frozen=True, eq=False)
class _Epoch:
    name: str
    """The same for all ranks that can share a deal."""
    rank_plan: RankPlan
    buckets: int
    stop: Stop
    """Set once it is no longer in flight."""


class Fetcher:
    def __init__(self, load: Load, shards: Spread, cluster: ClusterClient) -> None:
        self._load, self._shards, self._cluster = load, shards, cluster
        summaries: list[Summary] = [placed.result for placed in shards.finished()]
        self._layout = common_layout(summary.layout for summary in summaries)
        self._warnings = frozenset().union(*(summary.warnings for summary in summaries))
        self.num_shards, self.nbytes = len(summaries), sum(summary.nbytes for summary in summaries)
        self.kept = Counter[str]()
        """The bytes in each kind of storage, as first loaded."""
        for summary in summaries:
            self.kept[summary.kept] += summary.nbytes
        self._name, self._serials, self._lock = uuid.uuid4().hex, itertools.count(), threading.Lock()
        self._epochs: list[_Epoch] = []

    def map(self, rank_plan: RankPlan, at_least: int | None, stop: Stop) -> MappedEpoch:
        """Have the workers begin to deal the epoch."""
        schedule, buckets = rank_plan.schedule, self._bucket_count(rank_plan, at_least)
        steps = schedule.batching, schedule.origin, schedule.even_steps, digest_bytes(schedule.tail.tobytes())
        epoch = _Epoch(digest(rank_plan.plan.identity(), steps, buckets), rank_plan, buckets, stop)
        with self._lock:
            self._epochs.append(epoch)
        self._shards.recovering(lambda shards: self._deal(epoch, shards, stop), stop)

        def reducers(own: Stop) -> Iterator[Callable[[], Bucket]]:
            cuts = even_cuts(rank_plan.steps, buckets)
            return (partial(self._fetch, epoch, bucket, steps, own) for bucket, steps in enumerate(cuts))

        return MappedEpoch(rank_plan, reducers)

    def lengths(self, index: int, stop: Stop) -> NDArray[np.int64]:
        def ask(shards: Sequence[Placed]) -> list[tuple[Placed, Any]]:
            return self._shards.ask(shards, lambda _, keys: messages.Lengths(keys, index), stop)

        lengths = np.empty(self._load.scan.num_rows, np.int64)
        for shard, (own,) in self._shards.recovering(ask, stop):
            first = 0
            for run in shard.part.rows.runs:
                lengths[run.start : run.stop] = own[first : first + len(run)]
                first += len(run)
        return lengths

    def close(self) -> None:
        """Other loaders may keep the shards, but not the epochs that were dealt for this one."""
        lease = self._lease()._replace(epochs=())
        self._shards.tell(lambda keys: messages.Renew(keys, lease))

    def _bucket_count(self, rank_plan: RankPlan, at_least: int | None) -> int:
        workers, world_size = self._shards.num_workers, rank_plan.schedule.batching.world_size
        nbytes = min(
            (_GPU_ANSWER_BYTES if self._load.backend.device != "cpu" else _CPU_ANSWER_BYTES) * workers,
            self.nbytes // (max(world_size, workers) * _BUCKETS_IN_SHARE),
            min(self._load.backend.memory().total, self._cluster.memory_limit or sys.maxsize) // _BUCKETS_IN_MEMORY,
        )
        row_bytes = self.nbytes / self._load.scan.num_rows + _INDEX_BYTES
        # By one rank's batches, so that all ranks come to the same count.
        return bucket_count(rank_plan.of_rank(0), int(max(nbytes, _MIN_BUCKET_BYTES) / row_bytes), at_least)

    def _lease(self) -> Lease:
        with self._lock:
            self._epochs = [epoch for epoch in self._epochs if not epoch.stop.is_set()]
            return Lease(self._name, next(self._serials), tuple(epoch.name for epoch in self._epochs))

    def _request(self, epoch: _Epoch, keys: Sequence[str], excerpt: Excerpt | None = None) -> messages.Deal:
        plan = excerpt or (epoch.rank_plan.plan if epoch.rank_plan.plan.is_closed_form else None)
        terms = None if plan is None else EpochTerms(plan, epoch.rank_plan.schedule, epoch.buckets)
        return messages.Deal(keys, self._lease(), epoch.name, terms)

    def _deal(self, epoch: _Epoch, shards: Sequence[Placed], stop: Stop) -> None:
        """A shard needs its excerpt of an index from only one rank, so each starts with other shards."""

        def lacking(some: Sequence[Placed], excerpt: Excerpt | None = None) -> list[Placed]:
            answers = self._shards.ask(some, lambda _, keys: self._request(epoch, keys, excerpt), stop)
            return [shard for shard, needs_terms in answers if needs_terms]

        for turn, shard in enumerate(in_any_order(lacking(shards))):
            if not turn or lacking([shard]):
                rows = shard.part.rows
                pairs = rows.positions_of(epoch.rank_plan.plan, self._load.host, 0, len(rows))
                lacking([shard], Excerpt(*(array.astype(np.uint32) for array in pairs)))

    def _take(self, epoch: _Epoch, bucket: int, stop: Stop, shards: Sequence[Placed]) -> list[tuple[Placed, Any]]:
        own, on_workers_gpu = self._cluster.own_worker, self._load.backend.device == WORKER_GPU

        def request(worker: str, keys: list[str]) -> messages.Take:
            # A worker that received device memory would wait for its training, and serve nobody meanwhile.
            to_device = on_workers_gpu and (worker == own if own else self._cluster.carries_device_memory)
            return messages.Take(self._request(epoch, keys), epoch.rank_plan.rank, bucket, to_device)

        taken = []
        while shards:
            answers = self._shards.ask(shards, request, stop)
            taken += [(shard, arrays) for shard, arrays in answers if arrays]
            if shards := [shard for shard, arrays in answers if arrays is None]:  # Loaded again, or long idle.
                self._deal(epoch, shards, stop)
        return taken

    def _fetch(self, epoch: _Epoch, bucket: int, steps: range, stop: Stop) -> Bucket:
        backend, blocks, places = self._load.backend, [], []
        # Device memory would return to the serving stream, so it is held until this stream has read it.
        taken = self._shards.recovering(partial(self._take, epoch, bucket, stop), stop)
        with backend.background():
            for shard, (*arrays, own_places) in taken:
                here = backend.upload_all(arrays) if isinstance(arrays[0], np.ndarray) else arrays
                blocks.append(Block.from_arrays(shard.result.layout, here, self._warnings))
                places.append(own_places)
            joined = np.concatenate(places, out=backend.host_empty(4 * sum(map(len, places))).view(np.uint32))
            # In the whole data's layout, which the shards that gave these rows may not have needed.
            block = concatenate(backend, blocks, layout=self._layout, briefly=True)
            return reduce_bucket(backend, epoch.rank_plan, steps, block, backend.upload(joined))
