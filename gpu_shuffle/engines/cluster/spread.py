"""A job that runs on every part of a scan: which worker has which part, and what happens when one is lost."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from dask.task_spec import Task, TaskRef

from gpu_shuffle.common.digests import digest, digest_bytes
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.cluster import messages
from gpu_shuffle.engines.cluster.client import ClusterClient, Remote, in_any_order, neighbours, pickled, releasing
from gpu_shuffle.engines.cluster.messages import LostError, MissingError, Need, Request, items_of
from gpu_shuffle.engines.cluster.parts import Part, assign, cut_parts
from gpu_shuffle.engines.cluster.worker import plugin, tasks
from gpu_shuffle.sources.fragments import Fragment, Types
from gpu_shuffle.sources.frames.dask_frames import DaskSlice
from gpu_shuffle.sources.scan import Scan
from gpu_shuffle.storage.loading import rows_key

log = logging.getLogger(__name__)

T = TypeVar("T")

_ATTEMPTS = 4
_REPLACEMENT_SECONDS = 5.0  # A nanny restarts its worker in about this long.
_NOTICE_SECONDS = 0.25  # A rank can miss a worker before the scheduler has.
_MAX_POLL_SECONDS = 2.0  # A task needs its fragments again if it was begun for a loader that has closed.


@dataclass(frozen=True)
class Job:
    kind: str
    name: str
    """Jobs of one kind and name give the same results for the same rows."""
    function: bytes
    """A pickled `tasks.PartFunction`."""
    types: Types
    """The columns that it reads."""
    nbytes: int = 0
    """An estimate of what it keeps on all the workers."""
    cache: tuple[Path, str] | None = None
    """The workers' `cache_dir`, and the encoder's fingerprint."""
    start_seconds: float = math.inf
    """How long its tasks may wait for a thread."""


class Placed(NamedTuple):
    part: Part
    worker: str
    remote: Remote
    result: Any = None

    @property
    def key(self) -> str:
        return str(self.remote.key)


def by_worker(parts: Iterable[Placed]) -> dict[str, list[Placed]]:
    found = defaultdict[str, list[Placed]](list)
    for placed in parts:
        found[placed.worker].append(placed)
    return found


def keys_of(parts: Iterable[Placed]) -> list[str]:
    return [placed.key for placed in parts]


class Spread:
    """Ranks that run the same job on the same rows share its tasks, by their keys alone."""

    def __init__(self, cluster: ClusterClient, scan: Scan, job: Job, stop: Stop) -> None:
        self._cluster, self._scan, self._job, self._stop = cluster, scan, job, stop
        self.num_workers = len(cluster.await_workers(stop))
        self._parts, self._identities = self._cut()
        self._rows_names = list(map(self._name_rows, self._parts))
        self._placed: dict[int, Placed] = {}
        self._finished: list[Placed] | None = None
        """None at first, and after a loss."""
        self._spoilt: set[str] = set()
        """Keys whose shards are gone, whatever the scheduler believes."""
        self._lock = threading.Lock()

    def finished(self) -> list[Placed]:
        return self.recovering(list, self._stop)

    def recovering(self, action: Callable[[Sequence[Placed]], T], stop: Stop) -> T:
        """`action` on the finished parts. After a `LostError` those that are gone are done again, and so is it."""
        parts = None
        for attempt in range(_ATTEMPTS):
            try:
                stop.wait(attempt * _NOTICE_SECONDS)
                with self._lock:
                    stop.check()
                    if self._finished is None or self._finished is parts:  # Else another thread has seen to it.
                        self._finished = None
                        self._finished = self._finish()
                    parts = self._finished
                return action(parts)
            except LostError as error:
                reason = str(error)
                log.warning("Recovering, because %s.", reason)
        raise RuntimeError(
            f"The cluster failed {_ATTEMPTS} times in a row to deliver rows, the last time because {reason}. If "
            "its logs show workers out of memory, add workers or load fewer columns."
        )

    def ask(
        self, parts: Iterable[Placed], request: Callable[[str, list[str]], Request], stop: Stop
    ) -> list[tuple[Placed, Any]]:
        """Each part with its item of the answers. `request` takes a worker, and the keys of its parts."""
        held = by_worker(parts)
        answers = self._cluster.ask({worker: request(worker, keys_of(own)) for worker, own in held.items()}, stop)
        stop.check()
        for worker, answer in answers.items():
            if isinstance(answer, MissingError):
                self._spoilt.update(keys_of(held[worker]))
            elif isinstance(answer, CancelledError):
                answers[worker] = LostError(f"the worker {worker} dropped a shard while it answered")
        try:
            return [pair for worker, own in held.items() for pair in zip(own, items_of(answers[worker]), strict=True)]
        finally:
            answers.clear()

    def tell(self, request: Callable[[list[str]], Request]) -> None:
        held = by_worker(self._finished or ())
        self._cluster.tell({worker: request(keys_of(own)) for worker, own in held.items()})

    def release(self) -> None:
        placed, self._placed, self._finished = self._placed, {}, None
        for one in placed.values():
            one.remote.release()

    def _cut(self) -> tuple[list[Part], list[str | None]]:
        """With what identifies the rows of each in a cache. There, no part has rows of two sources of a concat."""
        scan, job, homes = self._scan, self._job, self._homes()
        sizes = [fragment.num_rows * fragment.row_bytes(job.types) for fragment in scan.fragments]
        parts, identities, first, first_row, total = [], [], 0, 0, sum(sizes)
        for member in scan.by_member(job.types) if job.cache else [scan]:
            own, rows = slice(first, first + len(member.fragments)), [one.num_rows for one in member.fragments]
            nbytes = int(job.nbytes * sum(sizes[own]) / total)
            made_here = any(one.is_made_here for one in member.fragments)
            for part in cut_parts(rows, sizes[own], homes[own], self.num_workers, nbytes, made_here=made_here):
                parts.append(part.after(first, first_row))
                identities.append(member.identity and digest(member.identity, part.rows.bounds))
            first, first_row = own.stop, first_row + member.num_rows
        return parts, identities

    def _homes(self) -> list[str | None]:
        keys = [one.key if isinstance(one, DaskSlice) else None for one in self._scan.fragments]
        known, client = list(set(filter(None, keys))), self._cluster.client
        holders = self._cluster.call(lambda: client.scheduler.who_has(keys=known), (), self._stop) if known else {}
        return [min(holders.get(key) or [None]) for key in keys]

    def _name_rows(self, part: Part) -> str:
        # With no identity, only equal bytes show that another rank has the same rows.
        source = self._scan.identity or digest_bytes(pickled(self._fragments(part)))
        return digest(source, part.rows.bounds)

    def _fragments(self, part: Part) -> list[Fragment]:
        return [self._scan.fragments[index].for_workers(self._job.types) for index in part.fragments]

    def _finish(self) -> list[Placed]:
        cluster, placed = self._cluster, self._placed
        live = cluster.await_workers(self._stop, self.num_workers, _REPLACEMENT_SECONDS)
        for number, one in list(placed.items()):
            if one.worker not in live or one.remote.status in ("cancelled", "error") or one.key in self._spoilt:
                placed.pop(number).remote.release()
        if len(placed) < len(self._parts):
            self._place_missing(live)
        parts = [placed[number] for number in sorted(placed)]
        results = cluster.gather([one.remote for one in parts], by_worker(parts), self._stop, self._supplier(parts))
        return [one._replace(result=result) for one, result in zip(parts, results, strict=True)]

    def _place_missing(self, live: Sequence[str]) -> None:
        cluster, job, placed = self._cluster, self._job, self._placed
        prefixes = [f"gpu_shuffle_{job.kind}-{digest(rows, job.name)}" for rows in self._rows_names]
        running, cached = self._survey(live)
        required = [
            placed[number].worker if number in placed else running[prefix][1] if prefix in running else part.home
            for number, (part, prefix) in enumerate(zip(self._parts, prefixes, strict=True))
        ]
        workers = assign(live, [worker if worker in live else None for worker in required], cached)
        with releasing([cluster.ship(f"gpu_shuffle_job-{digest(job.kind, job.name)}", job.function)]) as (function,):
            work = {}
            for number in sorted(set(range(len(self._parts))) - set(placed)):
                worker, prefix = workers[number], prefixes[number]
                spoilt = sorted(key for key in self._spoilt if key.startswith(prefix))
                key = running[prefix][0] if prefix in running else f"{prefix}-{digest(worker, spoilt)}"
                work[number] = Task(key, tasks.run, TaskRef(function.key), len(neighbours(worker, live))), worker
            for number, remote in zip(work, cluster.submit(list(work.values())), strict=True):
                placed[number] = Placed(self._parts[number], workers[number], remote)

    def _survey(self, live: Sequence[str]) -> tuple[Mapping[str, tuple[str, str]], list[list[str]]]:
        """By its prefix, the key and worker of each task that other ranks began; and who has each part cached."""
        cluster, (folder, fingerprint) = self._cluster, self._job.cache or (None, None)
        cluster.call(lambda: cluster.client.run(plugin.install, workers=list(live)), live, self._stop)
        keys = [rows_key(replace(self._scan, identity=name), fingerprint) or "" for name in self._identities]
        request = messages.FindTasks(folder, keys if folder else [])
        found = {worker: items_of(one) for worker, one in cluster.ask(dict.fromkeys(live, request), self._stop).items()}
        running = {
            key.rpartition("-")[0]: (key, worker)
            for worker, (own, _) in found.items()
            for key in own
            if key not in self._spoilt
        }
        cached = {worker: set(own) for worker, (_, own) in found.items()}
        return running, [[worker for worker in live if key in cached[worker]] for key in keys]

    def _supplier(self, parts: Sequence[Placed]) -> Callable[[], None]:
        """Fragments can hold rows, so they go past the scheduler, from the first rank that finds a task waiting."""
        due, began = dict.fromkeys(keys_of(parts), 0.0), time.monotonic()
        names = dict(zip(keys_of(parts), self._identities, strict=True))

        def needs(some: Sequence[Placed], *, offers: bool = False) -> list[tuple[Placed, int]]:
            return self.ask(some, lambda _, keys: messages.FindUnsupplied(keys, offers), self._stop) if some else []

        def supply() -> None:
            now = time.monotonic()
            for one, need in in_any_order(
                needs([one for one in parts if due[one.key] <= now and not one.remote.done()])
            ):
                due[one.key] = now + min(_MAX_POLL_SECONDS, math.inf if need == Need.SUPPLIED else (now - began) / 8)
                if need == Need.NOT_RUNNING and now - began > self._job.start_seconds and not one.remote.done():
                    raise TimeoutError(f"the worker {one.worker} has had no free thread for {now - began:.0f} s")
                if need == Need.WAITING and needs([one], offers=True)[0][1] == Need.WAITING:
                    scan = replace(self._scan, fragments=self._fragments(one.part), identity=names[one.key], members=())
                    request = messages.Supply(one.key, pickled((scan, one.part.rows)))
                    items_of(self._cluster.ask({one.worker: request}, self._stop)[one.worker])

        return supply
