"""The engine that keeps every packed row on the device."""

import weakref
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import Block, concatenate
from gpu_shuffle.common.checks import readable_bytes
from gpu_shuffle.common.threads import Pool, result_if_ready
from gpu_shuffle.engines.base import Engine, Job, Round, Session, Upcoming, Usage
from gpu_shuffle.engines.loading import Loading
from gpu_shuffle.engines.storage.cache import Cache
from gpu_shuffle.orders.route import Route

_running: "weakref.WeakSet[_ResidentSession]" = weakref.WeakSet()


@dataclass(frozen=True)
class Resident(Engine):
    """Keeps all the packed rows in the device's memory; each rank holds a copy."""

    def open(self, job: Job) -> Session:
        return _ResidentSession(job)


def resident_bytes(device: str) -> tuple[int, int]:
    """What this process's resident loaders take on `device` when loaded, and how much is yet to load."""
    sessions = [session for session in list(_running) if session.job.backend.device == device]
    loading = sum(session.job.packed_bytes for session in sessions if not session.usage().held)
    return loading + sum(session.usage().held for session in sessions), loading


class _ResidentSession(Session):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._pool, self._cache = Pool("load"), Cache.of(job)
        self._table: Future[Block] | None = None

    def start(self) -> None:
        self._loaded()

    def rounds(self, route: Route, upcoming: Upcoming) -> Generator[Round, None, None]:
        backend = self.job.backend
        yield Round(range(route.steps), self._loaded().result(), lambda steps: route.rows(backend, steps))

    def lengths(self, index: int) -> NDArray[np.int64]:
        offsets = self._loaded().result().lists[index].offsets
        with self.job.backend.background():
            return np.diff(self.job.backend.download(offsets))

    def explain(self) -> list[str]:
        size = readable_bytes(self.usage().held or self.job.packed_bytes)
        cached = [self._cache.explain()] if self._cache else []
        return [f"All packed rows, about {size}, stay on {self.job.backend.device}.", *cached]

    def usage(self) -> Usage:
        table = result_if_ready(self._table)
        return Usage(held=table.nbytes if table else 0)

    def close(self) -> None:
        self._pool.stop.set()
        self._pool.close()
        self._table = None
        _running.discard(self)

    def _loaded(self) -> Future[Block]:
        if self._table is None:
            self._table = self._pool.submit(self._load)
            _running.add(self)
        return self._table

    def _load(self) -> Block:
        backend, recipe, room = self.job.backend, self.job.recipe, None
        try:
            if self._cache:
                return self._cache.table(self._pool.stop)
            if recipe.guess_is_complete:
                with backend.background():
                    room = backend.empty((self.job.scan.num_rows, recipe.guess.words), np.uint64)
            blocks = list(Loading(self.job, self._pool.stop, room=room).blocks())
            if any(block.layout != recipe.guess for block in blocks):
                room = None
            with backend.background():
                return concatenate(backend, blocks, room)
        finally:
            backend.trim()
            self._pool.close()
