"""The `Buckets` engine."""

import os
import tempfile
import weakref
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.common.checks import byte_count, readable_bytes
from gpu_shuffle.common.folders import make_folder
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.base import Usage
from gpu_shuffle.engines.buckets.budget import BUCKET_INDEX_BYTES, Budget
from gpu_shuffle.engines.buckets.mapper import Mapper
from gpu_shuffle.engines.scheduler import MappedEpoch, ReducingEngine, Scheduler
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.storage.buffers import SpillFiles
from gpu_shuffle.storage.cache import Cache
from gpu_shuffle.storage.loading import Load
from gpu_shuffle.storage.tables import StoredTable, store_table


@dataclass(frozen=True, kw_only=True)
class Buckets(ReducingEngine):
    """Shuffles data of any size within a memory limit, giving the same batches as `Resident`.

    Parameters
    ----------
    memory_limit
        The working memory of the device that shuffles: bytes, or a size such as "4GB". By default a
        quarter of what is free, up to 4 GiB.
    spill_dir
        Where rows wait. By default they wait in host memory while it is plentiful, and then in the
        system's temporary folder.
    num_reducers
        The least number of buckets in a rank's epoch.
    max_concurrent_epochs
        The epochs in flight, the current one included.
    """

    memory_limit: int | str | None = None
    spill_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._limit()
        if self.spill_dir is not None:
            make_folder("spill_dir", self.spill_dir, 0o700)

    def open(self, load: Load) -> "_RunningBuckets":
        budget = Budget.of(load, self._limit(), may_wait_in_memory=self.spill_dir is None)
        folder = Path(tempfile.gettempdir() if self.spill_dir is None else self.spill_dir).expanduser().absolute()
        return _RunningBuckets(load, self, budget, folder)

    def _limit(self) -> int | None:
        return None if self.memory_limit is None else byte_count("memory_limit", self.memory_limit)


class _RunningBuckets(Scheduler[StoredTable]):
    def __init__(self, load: Load, settings: Buckets, budget: Budget, spill_dir: Path) -> None:
        super().__init__(load, settings, ahead=1)
        self.chunk_bytes = budget.chunk_bytes(load)
        self._budget, self._cache = budget, Cache.of(load)
        files = settings.max_concurrent_epochs + (self._cache is None)
        self._spills = SpillFiles(spill_dir, budget.host_bytes // files)
        if threads := load.backend.gather_threads:
            self.gatherers = self._pool("gather", threads)

    def chunks_ahead(self, rank_plan: RankPlan) -> int:
        return min(super().chunks_ahead(rank_plan), self._budget_for(rank_plan).batches_ahead)

    def lengths(self, index: int) -> NDArray[np.int64]:
        return self.start().result().lengths(index)

    def explain(self) -> list[str]:
        budget, packed, epochs = self._budget, self.load.packed_bytes, self._settings.max_concurrent_epochs
        in_memory = f"in up to {readable_bytes(budget.host_bytes)} of host memory, then " if budget.host_bytes else ""
        return [
            f"About {readable_bytes(packed)} of packed rows are shuffled within {readable_bytes(budget.limit)} on "
            f"{self.load.backend.device}, in buckets of up to {readable_bytes(budget.bucket_bytes(packed))}, with up "
            f"to {epochs} epoch{'s' * (epochs > 1)} in flight.",
            f"Rows wait {in_memory}in unnamed files in {self._spills.folder}.",
            *([self._cache.explain()] if self._cache else []),
        ]

    def usage(self) -> Usage:
        return Usage(self._spills.held, self._spills.spilled)

    def close(self) -> None:
        super().close()
        self._spills.close()

    def _budget_for(self, rank_plan: RankPlan) -> Budget:
        return replace(self._budget, batch_bytes=rank_plan.sizes(range(1))[0] * self.load.encoder.unpacked_row_bytes)

    def _load(self) -> StoredTable:
        try:
            if self._cache:
                return self._cache.stored(self._stop, self._budget.limit)
            with self._spills.take() as spill:
                return store_table(self.load, self._stop, self._budget.limit, lambda _, nbytes: spill.buffer(nbytes))
        finally:
            self.load.backend.trim()

    def _check(self, rank_plan: RankPlan) -> None:
        """Refuse at once a limit that no packing could meet. The map pass checks the real sizes."""
        encoder, rows = self.load.encoder, rank_plan.sizes(range(1))[0]
        least = encoder.guess.row_bytes if encoder.guess_is_complete else 0
        # Long windows pack to a quarter, but their batches must fit too.
        least = max(least, sum(slot.width * slot.itemsize for slot in encoder.guess.slots if slot.straight))
        self._budget.check_batch(rows, rows * (least + BUCKET_INDEX_BYTES))

    def _map(self, loaded: StoredTable, rank_plan: RankPlan, stop: Stop) -> MappedEpoch:
        with self._spills.take() as spill:
            mapper = Mapper(self.load.backend, loaded, self._budget_for(rank_plan), self._settings.num_reducers)
            mapped = mapper.map(rank_plan, spill, stop)
        weakref.finalize(mapped, self._spills.give_back, spill).atexit = False
        return mapped
