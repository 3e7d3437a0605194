"""The `Buckets` engine's settings."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gpu_shuffle.common import checks
from gpu_shuffle.engines.base import Job, ReducingEngine, Session
from gpu_shuffle.engines.buckets.budget import Budget
from gpu_shuffle.engines.buckets.session import BucketsSession
from gpu_shuffle.engines.storage.tapes import unwritable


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
            if not isinstance(self.spill_dir, str | os.PathLike) or "://" in str(self.spill_dir):
                raise TypeError("spill_dir must be the path of a local folder.")
            try:
                self._folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise unwritable(error, self._folder(), "spill_dir") from None

    def open(self, job: Job) -> Session:
        budget = Budget.of(job, self._limit(), may_wait_in_memory=self.spill_dir is None)
        return BucketsSession(job, self, budget, self._folder())

    def _limit(self) -> int | None:
        return None if self.memory_limit is None else checks.byte_count("memory_limit", self.memory_limit)

    def _folder(self) -> Path:
        return Path(tempfile.gettempdir() if self.spill_dir is None else self.spill_dir).expanduser().absolute()
