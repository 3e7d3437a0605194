"""The `Cluster` engine at work."""

import warnings
from collections.abc import Generator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.common.checks import readable_bytes
from gpu_shuffle.common.threads import Stop, result_if_ready
from gpu_shuffle.engines.base import Bucket, Upcoming, Usage
from gpu_shuffle.engines.cluster.client import ClusterClient
from gpu_shuffle.engines.cluster.fetcher import Fetcher
from gpu_shuffle.engines.cluster.shards import Shards
from gpu_shuffle.engines.scheduler import MappedEpoch, ReducingEngine, Scheduler
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.storage.loading import Load

_AHEAD = 2  # Buckets on their way or waiting, beside the one in use.

_warned_of_tcp: set[str] = set()


class RunningCluster(Scheduler[Fetcher]):
    _cluster: ClusterClient

    def __init__(self, load: Load, settings: ReducingEngine, client: Any) -> None:
        super().__init__(load, _AHEAD, settings.max_concurrent_epochs)
        self._settings, self._client, self._held = settings, client, ExitStack()
        self._shards: Shards | None = None

    def start(self) -> Future[Fetcher]:
        with self._lock:
            self._stop.check()
            if self._loaded is None:  # In the user's thread, where Dask keeps the default client.
                self._cluster = self._held.enter_context(closing(ClusterClient(self._client)))
            return super().start()

    def buckets(self, rank_plan: RankPlan, upcoming: Upcoming) -> Generator[Bucket, None, None]:
        self._warn_of_tcp(self.start().result())
        yield from super().buckets(rank_plan, upcoming)

    def lengths(self, index: int) -> NDArray[np.int64]:
        return self.start().result().shards.lengths(index)

    def explain(self) -> list[str]:
        size, epochs = readable_bytes(self.usage().held or self.load.packed_bytes), self._settings.max_concurrent_epochs
        where = "the Dask cluster's workers"
        if self._shards:
            shards, workers = len(self._shards.bounds) - 1, self._shards.num_workers
            where = f"the {workers} workers of {self._cluster.scheduler}, in {shards} shards"
        return [
            f"About {size} of packed rows are decoded by and kept on {where}, for all ranks.",
            f"This rank fetches up to {_AHEAD} buckets ahead, from up to {epochs} epoch{'s' * (epochs > 1)}.",
        ]

    def usage(self) -> Usage:
        fetcher = result_if_ready(self._loaded)
        return Usage(held=fetcher.nbytes if fetcher else 0)

    def close(self) -> None:
        super().close()
        with self._lock:
            shards, self._shards, held = self._shards, None, self._held.pop_all()
        with held:
            if shards:
                shards.release()
            self.load.scan.release()

    def _load(self) -> Fetcher:
        self._shards = shards = Shards(self.load, self._cluster, self._stop)
        try:
            return Fetcher.load(self.load.backend, shards, self._cluster)
        except BaseException:
            shards.release()  # While a failed task's key is held, Dask gives its error to all who ask.
            raise

    def _map(self, loaded: Fetcher, rank_plan: RankPlan, stop: Stop) -> MappedEpoch:
        buckets = loaded.buckets(rank_plan, self._settings.num_reducers)
        return MappedEpoch(rank_plan, lambda own: (partial(loaded.fetch, rank_plan, steps, own) for steps in buckets))

    def _warn_of_tcp(self, fetcher: Fetcher) -> None:
        cluster = self._cluster
        if cluster.carries_device_memory or cluster.scheduler in _warned_of_tcp:
            return
        if fetcher.on_gpus and cluster.own_worker is None:
            _warned_of_tcp.add(cluster.scheduler)
            warnings.warn(
                f"The GPU workers of {cluster.scheduler} do not use UCX, so every row is copied through host memory "
                'on its way. Start the cluster with protocol="ucx" to send rows from GPU to GPU.',
                stacklevel=2,
            )
