"""Which worker holds which source rows, and what happens when one is lost."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from gpu_shuffle.common.digests import digest, digest_bytes
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.base import Job
from gpu_shuffle.engines.cluster import tasks
from gpu_shuffle.engines.cluster.link import Link, LostError, Remote, neighbours, pickled, releasing, unique_key

log = logging.getLogger(__name__)

T = TypeVar("T")

# A worker needs room for a shard twice over while it loads, and spills whole shards. But each one
# costs a task in every bucket, so there are only ever a few.
_SHARD_BYTES = 4 << 30
_MAX_SHARDS_ON_WORKER = 4
_ATTEMPTS = 4
_REPLACEMENT_SECONDS = 5.0  # A nanny restarts its worker in about this long.


class Shard(NamedTuple):
    parts: range
    worker: str
    rows: Remote

    def task(self, kind: str, function: Callable[..., Any], *arguments: Any) -> Task:
        return Task(unique_key(kind), function, TaskRef(self.rows.key), *arguments)


def cut_parts(sizes: Sequence[float], workers: int, packed_bytes: int) -> list[tuple[range, int]]:
    """Runs of consecutive parts of about equal size, each with the number of its worker."""
    each = min(_MAX_SHARDS_ON_WORKER, max(1, -(-packed_bytes // (workers * _SHARD_BYTES))))
    count = min(len(sizes), workers * each)
    ends = np.cumsum(sizes, dtype=np.float64)
    middles = ends - np.asarray(sizes) / 2
    cuts = np.unique([0, *np.searchsorted(middles, ends[-1] * np.arange(1, count) / count), len(sizes)]).tolist()
    return [(range(*run), index % workers) for index, run in enumerate(pairwise(cuts))]


class Shards:
    """A loader's packed rows on the cluster. Loaders of the same rows share them, by their keys alone."""

    def __init__(self, job: Job, link: Link, stop: Stop) -> None:
        self._job, self._link, self._stop = job, link, stop
        self._shards: list[Shard] = []
        self._lock = threading.Lock()
        self._recipe = pickled(job.recipe)
        # A recipe with no fingerprint has a function in it. Workers run what the bytes say, so equal bytes will do.
        self._recipe_name = job.recipe.fingerprint() or digest_bytes(self._recipe)
        self._for_gpu = job.backend.device != "cpu"
        parts, workers = job.scan.parts, link.await_workers(stop)
        sizes = [part.num_rows * part.stored_row_bytes(job.recipe.types) for part in parts]
        self._runs = cut_parts(sizes, len(workers), job.packed_bytes)
        self._first_rows = np.cumsum([0, *(part.num_rows for part in parts)])
        self._workers = workers
        self.num_workers = len(workers)
        self.bounds: NDArray[np.int64] = self._first_rows[[0, *(run.stop for run, _ in self._runs)]]
        """Each shard's first source row, and the end of the last."""

    def load(self) -> list[tasks.Summary]:
        def summarize(shards: Sequence[Shard]) -> list[tasks.Summary]:
            keys = [f"gpu_shuffle_summary-{digest(shard.rows.key)}" for shard in shards]
            work = {
                Task(key, tasks.summarize, TaskRef(shard.rows.key)): shard.worker
                for key, shard in zip(keys, shards, strict=True)
            }
            return self._link.run(work, self._stop)

        return self._recovering(summarize, self._stop)

    def lengths(self, index: int) -> NDArray[np.int64]:
        def measure(shards: Sequence[Shard]) -> list[NDArray[np.int64]]:
            work = {shard.task("lengths", tasks.lengths, index): shard.worker for shard in shards}
            return self._link.run(work, self._stop)

        return np.concatenate(self._recovering(measure, self._stop))

    def take(self, wanted: Sequence[NDArray[Any]], rank: int, receiver: str, stop: Stop) -> list[tasks.Parcel]:
        """From each shard for which any are listed, the rows with those numbers within it."""

        def fetch(shards: Sequence[Shard]) -> list[tasks.Parcel]:
            asked = [(shard, rows) for shard, rows in zip(shards, wanted, strict=True) if len(rows)]
            # The row numbers go to one worker in one message, and Dask takes them on from there.
            relay = self._link.own_worker or asked[rank % len(asked)][0].worker
            with releasing(self._link.scatter([rows for _, rows in asked], relay, stop)) as numbers:
                work = {
                    shard.task("take", tasks.take, TaskRef(remote.key), receiver): shard.worker
                    for (shard, _), remote in zip(asked, numbers, strict=True)
                }
                return self._link.run(work, stop)

        return self._recovering(fetch, stop)

    def release(self) -> None:
        shards, self._shards = self._shards, []
        for shard in shards:
            shard.rows.release()

    def _recovering(self, action: Callable[[Sequence[Shard]], T], stop: Stop) -> T:
        failed: list[Shard] | None = None
        for _ in range(_ATTEMPTS):
            try:
                with self._lock:
                    stop.check()
                    if not self._shards:
                        self._shards = self._place([(run, self._workers[number]) for run, number in self._runs])
                    elif self._shards is failed:  # Else another thread has seen to it.
                        self._mend()
                    failed = self._shards
                return action(failed)
            except LostError as error:
                reason = str(error)
                log.warning("Going on after a loss: %s.", reason)
                if not self._shards:
                    live = self._link.await_workers(stop)
                    self._workers = [live[number % len(live)] for number in range(self.num_workers)]
        raise RuntimeError(
            f"The cluster failed {_ATTEMPTS} times in a row to deliver rows; the last time, {reason}. If its logs "
            "show workers out of memory, add workers or load fewer columns."
        )

    def _mend(self) -> None:
        """Decode the lost shards again, on the workers that hold the fewest."""
        live = self._link.await_workers(self._stop, self.num_workers, _REPLACEMENT_SECONDS)
        kept = [shard for shard in self._shards if shard.worker in live and not shard.rows.cancelled()]
        lost = [shard for shard in self._shards if shard not in kept]
        held, homes = Counter(shard.worker for shard in kept), []
        for shard in lost:
            homes.append((shard.parts, min(live, key=held.__getitem__)))
            held[homes[-1][1]] += 1
            shard.rows.release()
        self._workers = live
        self._shards = sorted([*kept, *self._place(homes)], key=lambda shard: shard.parts.start)

    def _place(self, homes: Sequence[tuple[range, str]]) -> list[Shard]:
        if not homes:
            return []
        scan, link, work = self._job.scan, self._link, {}
        with ExitStack() as inputs:
            recipe = link.ship(f"gpu_shuffle_recipe-{self._recipe_name}", self._recipe)
            inputs.callback(recipe.release)
            for run, worker in homes:
                data = pickled(scan.parts[run.start : run.stop])
                if scan.identity is None:
                    # Nothing says that another rank has the same rows, and the parts may hold them all.
                    key, (parts,) = unique_key("shard"), link.scatter([data], worker, self._stop)
                else:
                    rows = self._first_rows[[run.start, run.stop]].tolist()
                    name = digest(scan.identity, self._recipe_name, self._for_gpu, rows, worker)
                    key, parts = f"gpu_shuffle_shard-{name}", link.ship(f"gpu_shuffle_parts-{name}", data)
                inputs.callback(parts.release)
                arguments = scan.description, self._for_gpu, len(neighbours(worker, set(self._workers)))
                work[Task(key, tasks.load, TaskRef(recipe.key), TaskRef(parts.key), *arguments)] = worker
            return [Shard(*home, rows) for home, rows in zip(homes, link.submit(work), strict=True)]
