"""Keeping the wanted epochs in flight."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.common.checks import readable_bytes
from gpu_shuffle.common.threads import Pool, Stop, result_if_ready
from gpu_shuffle.engines.base import Job, ReducingEngine, Round, Session, Upcoming, Usage
from gpu_shuffle.engines.buckets.budget import BUCKET_INDEX_BYTES, Budget
from gpu_shuffle.engines.buckets.dealing import Dealer, DealtEpoch
from gpu_shuffle.engines.loading import Loading
from gpu_shuffle.engines.storage.cache import Cache
from gpu_shuffle.engines.storage.shelf import Shelf, fill_shelf
from gpu_shuffle.engines.storage.tapes import Spool
from gpu_shuffle.orders.route import Route


@dataclass
class _InFlight:
    dealt: Future[DealtEpoch | None]
    stop: Stop
    first_round: Future[Round] | None = None

    def serves(self, route: Route) -> bool:
        """False if it has finished without giving that route; one that is unfinished may still."""
        if not self.dealt.done():
            return True
        dealt = result_if_ready(self.dealt)
        return dealt is not None and dealt.route.key == route.key

    def cancel(self) -> None:
        self.stop.set()
        self.dealt.cancel()


@dataclass
class _Spools:
    """Makes spools, and takes them back for reuse when their epoch is gone."""

    folder: Path
    allowance: int
    spilled: int = 0
    spare: list[Spool] = field(default_factory=list)
    live: "weakref.WeakSet[Spool]" = field(default_factory=weakref.WeakSet)

    def take(self) -> Spool:
        with contextlib.suppress(IndexError):
            return self.spare.pop()
        spool = Spool(self.folder, self.allowance, partial(_count, weakref.ref(self)))
        self.live.add(spool)
        return spool


def _count(owner: "weakref.ref[_Spools]", nbytes: int) -> None:
    if spools := owner():
        spools.spilled += nbytes


def _give_back(owner: "weakref.ref[_Spools]", spool: Spool) -> None:
    spool.rewind()
    if spools := owner():
        spools.spare[:] = [spool]


class BucketsSession(Session):
    def __init__(self, job: Job, settings: ReducingEngine, budget: Budget, spill_dir: Path) -> None:
        super().__init__(job)
        self.chunk_bytes = budget.chunk_bytes(job)
        self._settings, self._budget, self._cache = settings, budget, Cache.of(job)
        spools = settings.max_concurrent_epochs + (self._cache is None)
        self._spools = _Spools(spill_dir, budget.host_bytes // spools)
        self._stop = Stop()
        self._planner, self._mapper, self._reducer = (Pool(name, 1, self._stop) for name in ("plan", "map", "reduce"))
        if threads := job.backend.gather_threads:
            self.gatherers = Pool("gather", threads, self._stop)
        self._shelf: Future[Shelf] | None = None
        self._epochs: dict[tuple[object, ...], _InFlight] = {}
        self._wishes = 0
        self._lock = threading.RLock()

    def start(self) -> None:
        self._loaded()

    def prepare(self, route: Callable[[], Route], upcoming: Upcoming) -> None:
        with self._lock:
            self._wishes += 1
            # A failure to plan is not lost: the pass plans the route again, in the caller's thread.
            self._planner.submit(self._plan_and_want, self._wishes, route, upcoming)

    def rounds(self, route: Route, upcoming: Upcoming) -> Generator[Round, None, None]:
        self._check_limit(route)
        dealt = None
        while dealt is None or dealt.route.key != route.key:
            with self._lock:
                self._wishes += 1
                flight, *later = self._want(route, upcoming)
            dealt = flight.dealt.result()
        coming, flight.first_round = flight.first_round or self._reducer.submit(dealt.reduce, 0), None
        for index in range(1, len(dealt.buckets) + 1):
            current = coming.result()
            if index < len(dealt.buckets):
                coming = self._reducer.submit(dealt.reduce, index)
            elif later:
                self._reduce_first(later[0])
            yield current
            del current
        if later:
            self._reduce_first(later[0])

    def chunks_ahead(self, route: Route) -> int:
        recipe = self.job.recipe
        batch_bytes = route.sizes(range(1))[0] * (recipe.guess.unpacked_row_bytes + recipe.list_row_bytes)
        return min(super().chunks_ahead(route), self._budget.batches_ahead(batch_bytes))

    def lengths(self, index: int) -> NDArray[np.int64]:
        return self._loaded().result().lengths(index)

    def explain(self) -> list[str]:
        budget, packed, epochs = self._budget, self.job.packed_bytes, self._settings.max_concurrent_epochs
        in_memory = f"in up to {readable_bytes(budget.host_bytes)} of host memory, then " if budget.host_bytes else ""
        return [
            f"About {readable_bytes(packed)} of packed rows are shuffled within {readable_bytes(budget.limit)} on "
            f"{self.job.backend.device}, in buckets of up to {readable_bytes(budget.bucket_bytes(packed))}, with up "
            f"to {epochs} epoch{'s' * (epochs > 1)} in flight.",
            f"Rows wait {in_memory}in unnamed files in {self._spools.folder}.",
            *([self._cache.explain()] if self._cache else []),
        ]

    def usage(self) -> Usage:
        return Usage(sum(spool.held for spool in list(self._spools.live)), self._spools.spilled)

    def close(self) -> None:
        self._stop.set()
        with self._lock:
            self._keep_only([])
        for pool in filter(None, (self._mapper, self._reducer, self._planner, self.gatherers)):
            pool.close()
        self._shelf = None
        spools, self._spools = self._spools, _Spools(self._spools.folder, 0, self._spools.spilled)
        # An exception's traceback can keep a spool alive, and must not keep its disk space too.
        for spool in list(spools.live):
            spool.close()

    def _loaded(self) -> Future[Shelf]:
        with self._lock:
            if self._shelf is None:
                self._shelf = self._mapper.submit(self._load)
            return self._shelf

    def _load(self) -> Shelf:
        try:
            if self._cache:
                return self._cache.shelf(self._stop, self._budget.limit)
            with (
                _closed_on_failure(self._spools.take()) as spool,
                contextlib.closing(Loading(self.job, self._stop, self._budget.limit).blocks()) as blocks,
            ):
                return fill_shelf(self.job, blocks, lambda _, expected: spool.tape(expected), self._stop)
        finally:
            self.job.backend.trim()

    def _check_limit(self, route: Route) -> None:
        """Refuse at once a limit that no packing could meet. The map pass checks the real sizes."""
        recipe, rows = self.job.recipe, route.sizes(range(1))[0]
        least = recipe.guess.row_bytes if recipe.guess_is_complete else 0
        self._budget.check_batch(rows, rows * (least + BUCKET_INDEX_BYTES))

    def _plan_and_want(self, wish: int, plan: Callable[[], Route], upcoming: Upcoming) -> None:
        if wish == self._wishes:
            route = plan()
            self._check_limit(route)
            with self._lock:
                if wish == self._wishes:
                    self._want(route, upcoming)

    def _want(self, route: Route, upcoming: Upcoming) -> list[_InFlight]:
        """Put `route` and the epochs after it in flight, and cancel all else."""
        self._stop.check()
        epoch, origin, geometry, rank, _ = route.key
        planners: dict[tuple[object, ...], Callable[[], Route | None]] = {
            (epoch, origin, geometry, rank): lambda: route
        }
        for later in range(epoch + 1, epoch + self._settings.max_concurrent_epochs):
            planners[later, 0, geometry, rank] = partial(upcoming, later)
        first, *rest = planners
        if first in self._epochs and self._epochs[first].serves(route):
            self._keep_only([first, *rest])
        else:  # The mapper takes epochs in turn, and this one must not wait for later ones.
            self._keep_only([key for key in rest if key in self._epochs and self._epochs[key].dealt.done()])
        for key, planner in planners.items():
            if key not in self._epochs:
                stop = Stop(self._stop)
                self._epochs[key] = _InFlight(self._mapper.submit(self._deal, self._loaded(), planner, stop), stop)
        for key in rest:
            self._epochs[key].first_round = None
        return [self._epochs[key] for key in planners]

    def _keep_only(self, keys: list[tuple[object, ...]]) -> None:
        for key in self._epochs.keys() - keys:
            self._epochs.pop(key).cancel()

    def _deal(self, shelf: Future[Shelf], planner: Callable[[], Route | None], stop: Stop) -> DealtEpoch | None:
        dealer = Dealer(self.job.backend, shelf.result(), self._budget, self._settings.num_reducers)
        route = planner()
        if route is None:
            return None
        with _closed_on_failure(self._spools.take()) as spool:
            dealt = dealer.deal(route, spool, stop)
        weakref.finalize(dealt, _give_back, weakref.ref(self._spools), spool).atexit = False
        return dealt

    def _reduce_first(self, flight: _InFlight) -> None:
        """Read the next epoch's first bucket, if that epoch is dealt, so that it starts with no wait."""
        if flight.first_round is None and (dealt := result_if_ready(flight.dealt)):
            flight.first_round = self._reducer.submit(dealt.reduce, 0)


@contextlib.contextmanager
def _closed_on_failure(spool: Spool) -> Generator[Spool, None, None]:
    try:
        yield spool
    except BaseException:
        spool.close()
        raise
