"""The engine that keeps every packed row on the device."""

import weakref
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpu_shuffle.backends.blocks import concatenate
from gpu_shuffle.common.checks import readable_bytes
from gpu_shuffle.common.threads import result_if_ready
from gpu_shuffle.engines.base import Bucket, Engine, RunningEngine, Upcoming, Usage
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.rows import Array, Block
from gpu_shuffle.storage.cache import Cache
from gpu_shuffle.storage.loading import Load

_running: "weakref.WeakSet[_RunningResident]" = weakref.WeakSet()


@dataclass(frozen=True)
class Resident(Engine):
    """Keeps all the packed rows in the device's memory; each rank holds a copy."""

    def open(self, load: Load) -> RunningEngine[Block]:
        return _RunningResident(load)


def resident_bytes(device: str) -> tuple[int, int]:
    """What this process's resident loaders take on `device` when loaded, and how much is yet to load."""
    engines = [engine for engine in list(_running) if engine.load.backend.device == device]
    loading = sum(engine.load.packed_bytes for engine in engines if not engine.usage().held)
    return loading + sum(engine.usage().held for engine in engines), loading


class _RunningResident(RunningEngine[Block]):
    def __init__(self, load: Load) -> None:
        super().__init__(load)
        self._cache = Cache.of(load)

    def start(self) -> Future[Block]:
        _running.add(self)
        return super().start()

    def buckets(self, rank_plan: RankPlan, upcoming: Upcoming) -> Generator[Bucket, None, None]:
        yield Bucket(range(rank_plan.steps), self.start().result(), partial(rank_plan.row_numbers, self.load.backend))

    def lengths(self, index: int) -> Array:
        offsets = self.start().result().lists[index].offsets
        with self.load.backend.background():
            return offsets[1:] - offsets[:-1]

    def explain(self) -> list[str]:
        size = readable_bytes(self.usage().held or self.load.packed_bytes)
        cached = [self._cache.explain()] if self._cache else []
        return [f"All packed rows, about {size}, stay on {self.load.backend.device}.", *cached]

    def usage(self) -> Usage:
        table = result_if_ready(self._loaded)
        return Usage(held=table.nbytes if table else 0)

    def close(self) -> None:
        super().close()
        _running.discard(self)

    def _load(self) -> Block:
        backend, encoder, room = self.load.backend, self.load.encoder, None
        try:
            if self._cache:
                return self._cache.block(self._stop)
            if encoder.guess_is_complete:
                with backend.background():
                    room = backend.empty((self.load.scan.num_rows, encoder.guess.words), np.uint64)
            blocks = list(self.load.blocks(self._stop, room=room))
            if any(block.layout != encoder.guess for block in blocks):
                room = None
            with backend.background():
                return concatenate(backend, blocks, room)
        finally:
            backend.trim()
            self._worker.close()
