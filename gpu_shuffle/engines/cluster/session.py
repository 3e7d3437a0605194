"""Keeping a few buckets ahead of the trainer, from one epoch into the next."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.common.checks import readable_bytes
from gpu_shuffle.common.threads import Pool, Stop, result_if_ready
from gpu_shuffle.engines.base import Job, ReducingEngine, Round, Session, Upcoming, Usage
from gpu_shuffle.engines.cluster.buckets import Fetcher
from gpu_shuffle.engines.cluster.link import Link
from gpu_shuffle.engines.cluster.shards import Shards
from gpu_shuffle.orders.route import Route
from gpu_shuffle.sources.dask_frames import release_partitions

_AHEAD = 2  # Buckets on their way or waiting, beside the one in use.

_warned_of_tcp: set[str] = set()


@dataclass
class _Feed:
    """A route's buckets: those not yet asked for, and those not yet handed out."""

    route: Route
    fetcher: Fetcher
    unasked: deque[range]
    stop: Stop
    coming: deque[Future[Round]] = field(default_factory=deque)

    def fill(self, pool: Pool, count: int) -> int:
        """Have `count` buckets coming, and return by how many the route falls short."""
        while self.unasked and len(self.coming) < count:
            self.coming.append(pool.submit(self.fetcher.fetch, self.route, self.unasked.popleft(), self.stop))
        return max(0, count - len(self.coming))

    def cancel(self) -> None:
        self.stop.set()
        self.coming.clear()


class ClusterSession(Session):
    def __init__(self, job: Job, settings: ReducingEngine, client: Any) -> None:
        super().__init__(job)
        self._settings, self._client = settings, client
        self._stop = Stop()
        self._planner, self._reducers = Pool("cluster", 1, self._stop), Pool("cluster", _AHEAD, self._stop)
        self._link: Link | None = None
        self._shards: Shards | None = None
        self._fetcher: Future[Fetcher] | None = None
        self._feeds: dict[tuple[object, ...], _Feed] = {}
        """Routes begun before their passes. Only the planner's thread uses them."""
        self._wishes = 0
        self._lock = threading.RLock()

    def start(self) -> None:
        self._loaded()

    def prepare(self, route: Callable[[], Route], upcoming: Upcoming) -> None:
        self._loaded()
        self._wishes += 1
        wish = self._wishes
        # A failure here is not lost: the pass meets it again.
        self._planner.submit(lambda: self._select(route()) if wish == self._wishes else None)

    def rounds(self, route: Route, upcoming: Upcoming) -> Generator[Round, None, None]:
        self._warn_of_tcp(self._loaded().result())
        feed = self._planner.submit(lambda: self._feeds.pop(self._select(route).route.key)).result()
        try:
            while feed.coming:
                current = feed.coming.popleft().result()
                if spare := feed.fill(self._reducers, _AHEAD):
                    self._planner.submit(self._look_ahead, route.epoch, spare, upcoming)
                yield current
                del current
        finally:
            feed.cancel()

    def lengths(self, index: int) -> NDArray[np.int64]:
        return self._loaded().result().shards.lengths(index)

    def explain(self) -> list[str]:
        size, epochs = readable_bytes(self.usage().held or self.job.packed_bytes), self._settings.max_concurrent_epochs
        where = "the Dask cluster's workers"
        if self._shards and self._link:
            shards, workers = len(self._shards.bounds) - 1, self._shards.num_workers
            where = f"the {workers} workers of {self._link.scheduler}, in {shards} shards"
        return [
            f"About {size} of packed rows are decoded by and kept on {where}, for all ranks.",
            f"This rank fetches up to {_AHEAD} buckets ahead, from up to {epochs} epoch{'s' * (epochs > 1)}.",
        ]

    def usage(self) -> Usage:
        fetcher = result_if_ready(self._fetcher)
        return Usage(held=fetcher.nbytes if fetcher else 0)

    def close(self) -> None:
        self._stop.set()
        self._planner.close()
        self._reducers.close()
        with self._lock:
            link, shards = self._link, self._shards
            self._link, self._shards, self._fetcher, self._feeds = None, None, None, {}
        if shards:
            shards.release()
        release_partitions(self.job.scan)
        if link:
            link.close()

    def _loaded(self) -> Future[Fetcher]:
        with self._lock:
            self._stop.check()
            if self._fetcher is None:
                self._link = Link(self._client)
                self._fetcher = self._planner.submit(self._load, self._link)
            return self._fetcher

    def _load(self, link: Link) -> Fetcher:
        self._shards = shards = Shards(self.job, link, self._stop)
        try:
            return Fetcher.load(self.job.backend, shards, link)
        except BaseException:
            shards.release()  # While a failed task's key is held, Dask gives its error to all who ask.
            raise

    def _select(self, route: Route) -> _Feed:
        """Start on `route`, and drop whatever was begun that does not follow it."""
        expected = route.key in self._feeds
        for key, feed in list(self._feeds.items()):
            if key != route.key and not (expected and feed.route.epoch > route.epoch):
                self._feeds.pop(key).cancel()
        feed = self._feed(route)
        feed.fill(self._reducers, _AHEAD)
        return feed

    def _look_ahead(self, epoch: int, count: int, upcoming: Upcoming) -> None:
        for later in range(epoch + 1, epoch + self._settings.max_concurrent_epochs):
            if not count or (route := upcoming(later)) is None:
                return
            count = self._feed(route).fill(self._reducers, count)

    def _feed(self, route: Route) -> _Feed:
        if route.key not in self._feeds:
            fetcher = self._loaded().result()
            buckets = fetcher.buckets(route, self._settings.num_reducers)
            self._feeds[route.key] = _Feed(route, fetcher, deque(buckets), Stop(self._stop))
        return self._feeds[route.key]

    def _warn_of_tcp(self, fetcher: Fetcher) -> None:
        link = self._link
        if link is None or link.carries_device_memory or link.scheduler in _warned_of_tcp:
            return
        if fetcher.on_gpus and (fetcher.shards.num_workers > 1 or link.own_worker is None):
            _warned_of_tcp.add(link.scheduler)
            warnings.warn(
                f"The GPU workers of {link.scheduler} do not use UCX, so every row is copied through host memory "
                'on its way. Start the cluster with protocol="ucx" to send rows from GPU to GPU.',
                stacklevel=2,
            )
