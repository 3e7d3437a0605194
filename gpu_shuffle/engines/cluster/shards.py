"""Which worker holds which source rows, and what happens when one is lost."""

import logging
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from gpu_shuffle.common.digests import digest, digest_bytes
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.cluster import tasks
from gpu_shuffle.engines.cluster.client import (
    ClusterClient,
    LostError,
    Pinned,
    Remote,
    neighbours,
    pickled,
    releasing,
    unique_key,
)
from gpu_shuffle.storage.loading import Load

log = logging.getLogger(__name__)

T = TypeVar("T")

# A worker needs room for a shard twice over while it loads, and spills whole shards. But each one
# costs a task in every bucket, so there are only ever a few.
_SHARD_BYTES = 4 << 30
_MAX_SHARDS_ON_WORKER = 4
_ATTEMPTS = 4
_REPLACEMENT_SECONDS = 5.0  # A nanny restarts its worker in about this long.


class Shard(NamedTuple):
    worker: str
    rows: Remote
    fragments: Remote
    """What it is made from, held until it is loaded."""

    def task(self, kind: str, function: Callable[..., Any], *arguments: Any) -> Pinned:
        return Task(unique_key(kind), function, TaskRef(self.rows.key), *arguments), self.worker

    def release(self) -> None:
        self.rows.release()
        self.fragments.release()


def cut_fragments(sizes: Sequence[float], workers: int, packed_bytes: int) -> list[range]:
    """Runs of consecutive fragments of about equal size, as many for each worker as far as the fragments allow."""
    each = min(_MAX_SHARDS_ON_WORKER, max(1, -(-packed_bytes // (workers * _SHARD_BYTES))))
    count = min(len(sizes), workers * each)
    ends = np.cumsum(sizes, dtype=np.float64)
    middles = ends - np.asarray(sizes) / 2
    cuts = np.unique([0, *np.searchsorted(middles, ends[-1] * np.arange(1, count) / count), len(sizes)]).tolist()
    return [range(*run) for run in pairwise(cuts)]


class Shards:
    """A loader's packed rows on the cluster. Loaders of the same rows share them, by their keys alone."""

    def __init__(self, load: Load, cluster: ClusterClient, stop: Stop) -> None:
        self._load, self._cluster, self._stop = load, cluster, stop
        self._encoder = pickled(load.encoder)
        # An encoder with no fingerprint has a function in it. Workers run what the bytes say, so equal bytes will do.
        self._encoder_name = load.encoder.fingerprint() or digest_bytes(self._encoder)
        self._for_gpu = load.backend.device != "cpu"
        self.num_workers, fragments = len(cluster.await_workers(stop)), load.scan.fragments
        sizes = [fragment.num_rows * fragment.row_bytes(load.encoder.types) for fragment in fragments]
        self._runs = cut_fragments(sizes, self.num_workers, load.packed_bytes)
        first_rows = np.cumsum([0, *(fragment.num_rows for fragment in fragments)])
        self.bounds: NDArray[np.int64] = first_rows[[0, *(run.stop for run in self._runs)]]
        """Each shard's first source row, and the end of the last."""
        self._placed: dict[int, Shard] = {}
        self._loaded: list[Shard] | None = None
        """None at first, and after a loss."""
        self._summaries: list[tasks.Summary] = []
        self._lock = threading.Lock()

    def summaries(self) -> list[tasks.Summary]:
        return self._recovering(lambda _: self._summaries, self._stop)

    def lengths(self, index: int) -> NDArray[np.int64]:
        def measure(shards: Sequence[Shard]) -> list[NDArray[np.int64]]:
            return self._cluster.run([shard.task("lengths", tasks.lengths, index) for shard in shards], self._stop)

        return np.concatenate(self._recovering(measure, self._stop))

    def take(self, wanted: Sequence[NDArray[Any]], rank: int, receiver: str, stop: Stop) -> list[tasks.BlockArrays]:
        """From each shard for which any are listed, the rows with those numbers within it."""

        own = self._cluster.own_worker

        def task(shard: Shard, numbers: str) -> Pinned:
            # A worker that received device memory would wait for its training, and serve nobody meanwhile.
            device = receiver if own in (None, shard.worker) else "cpu"
            return shard.task("take", tasks.take, TaskRef(numbers), device, own == shard.worker)

        def fetch(shards: Sequence[Shard]) -> list[tasks.BlockArrays]:
            asked = [(shard, rows) for shard, rows in zip(shards, wanted, strict=True) if len(rows)]
            numbers = {unique_key("numbers"): rows for _, rows in asked}
            # They go to one worker in one message, and Dask takes them on from there.
            relay = own or asked[rank % len(asked)][0].worker
            with releasing(self._cluster.scatter(numbers, relay, stop)):
                work = [task(shard, key) for (shard, _), key in zip(asked, numbers, strict=True)]
                return self._cluster.run(work, stop)

        return self._recovering(fetch, stop)

    def release(self) -> None:
        placed, self._placed, self._loaded = self._placed, {}, None
        for shard in placed.values():
            shard.release()

    def _recovering(self, action: Callable[[Sequence[Shard]], T], stop: Stop) -> T:
        shards = None
        for _ in range(_ATTEMPTS):
            try:
                with self._lock:
                    stop.check()
                    if self._loaded is None or self._loaded is shards:  # Else another thread has seen to it.
                        self._loaded = None
                        self._loaded = self._load_missing()
                    shards = self._loaded
                return action(shards)
            except LostError as error:
                reason = str(error)
                log.warning("Recovering, because %s.", reason)
        raise RuntimeError(
            f"The cluster failed {_ATTEMPTS} times in a row to deliver rows, the last time because {reason}. If "
            "its logs show workers out of memory, add workers or load fewer columns."
        )

    def _load_missing(self) -> list[Shard]:
        """Decode the shards that no live worker has, on the workers that hold the fewest."""
        cluster, placed = self._cluster, self._placed
        live = cluster.await_workers(self._stop, self.num_workers, _REPLACEMENT_SECONDS)
        for number, shard in list(placed.items()):
            if shard.worker not in live or shard.rows.status in ("cancelled", "error"):
                placed.pop(number).release()
        held = Counter(shard.worker for shard in placed.values())
        with releasing([cluster.ship(f"gpu_shuffle_encoder-{self._encoder_name}", self._encoder)]) as (encoder,):
            for number in sorted(set(range(len(self._runs))) - set(placed)):
                worker = min(live, key=held.__getitem__)
                held[worker] += 1
                placed[number] = self._place(number, worker, encoder, len(neighbours(worker, live)))
        shards = [placed[number] for number in sorted(placed)]
        self._summaries = cluster.run([shard.task("summary", tasks.summarize) for shard in shards], self._stop)
        for shard in shards:
            shard.fragments.release()
        return shards

    def _place(self, number: int, worker: str, encoder: Remote, workers_on_host: int) -> Shard:
        scan, run = self._load.scan, self._runs[number]
        data = pickled(scan.fragments[run.start : run.stop])
        # With no identity, only equal bytes show that another rank has the same rows.
        rows = [scan.identity, *self.bounds[number : number + 2].tolist()] if scan.identity else digest_bytes(data)
        name = digest(rows, self._encoder_name, self._for_gpu, worker)
        (fragments,) = self._cluster.scatter(
            {f"{tasks.fragments_prefix(name)}{uuid.uuid4().hex}": data}, worker, self._stop
        )
        arguments = name, TaskRef(encoder.key), scan.description, self._for_gpu, workers_on_host
        (shard,) = self._cluster.submit([(Task(f"gpu_shuffle_shard-{name}", tasks.load_shard, *arguments), worker)])
        return Shard(worker, shard, fragments)
