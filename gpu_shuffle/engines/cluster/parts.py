"""Cutting a scan into parts for the workers, and choosing a worker for each."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.orders.plan import Plan
from gpu_shuffle.rows import offsets_of

# A GPU needs room for a shard twice over while it loads, and a lost worker's shards are shared out whole.
_PART_BYTES = 4 << 30
_MAX_PARTS_ON_WORKER = 4
_SENT_BYTES = 64 << 20


class SourceRows:
    """Runs of a source's rows, numbered through."""

    def __init__(self, runs: Sequence[range]) -> None:
        self.runs, self._starts = runs, offsets_of([len(run) for run in runs])

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def bounds(self) -> list[tuple[int, int]]:
        return [(run.start, run.stop) for run in self.runs]

    def positions_of(
        self, plan: Plan, host: Backend, first: int, stop: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """`plan.positions_of`, in that numbering."""
        found = []
        for index in range(int(np.searchsorted(self._starts, first, side="right")) - 1, len(self.runs)):
            if (start := int(self._starts[index])) >= stop:
                break
            run = self.runs[index][max(0, first - start) : stop - start]
            rows, positions = plan.positions_of(host, run.start, run.stop)
            found.append((rows + (start - first) if start > first else rows, positions))
        rows, positions = found[0] if len(found) == 1 else map(np.concatenate, zip(*found, strict=True))
        return rows, positions


class Part(NamedTuple):
    fragments: Sequence[int]
    """Ascending."""
    rows: SourceRows
    home: str | None
    """The worker that holds them, if they are partitions of a Dask frame."""

    def after(self, fragments: int, rows: int) -> "Part":
        """In a scan that has so many more before its own."""
        runs = [range(rows + start, rows + stop) for start, stop in self.rows.bounds]
        return Part([fragments + index for index in self.fragments], SourceRows(runs), self.home)


def cut_parts(
    rows: Sequence[int],
    sizes: Sequence[float],
    homes: Sequence[str | None],
    workers: int,
    nbytes: int,
    *,
    made_here: bool = False,
) -> list[Part]:
    """From each fragment's rows, size and home. What is made of them all will take `nbytes`.

    Parts that are `made_here` are small, since the rank holds each one whole to send it.
    """
    starts, by_home, parts = offsets_of(rows).tolist(), defaultdict[str | None, list[int]](list), []
    for index, home in enumerate(homes):
        by_home[home].append(index)
    total = sum(sizes)
    for home, indexes in by_home.items():
        own = [sizes[index] for index in indexes]
        least = (1 if home else workers) * (math.ceil(total / workers / _SENT_BYTES) if made_here else 1)
        for cut in cut_fragments(own, least, int(nbytes * sum(own) / total)):
            fragments, runs = indexes[cut.start : cut.stop], list[range]()
            for index in fragments:
                start = runs.pop().start if runs and runs[-1].stop == starts[index] else starts[index]
                runs.append(range(start, starts[index + 1]))
            parts.append(Part(fragments, SourceRows(runs), home))
    return parts


def cut_fragments(sizes: Sequence[float], workers: int, nbytes: int) -> list[range]:
    """Runs of consecutive fragments of about equal size, as many for each worker as far as the fragments allow."""
    each = min(_MAX_PARTS_ON_WORKER, max(1, -(-nbytes // (workers * _PART_BYTES))))
    count = min(len(sizes), workers * each)
    ends = np.cumsum(sizes, dtype=np.float64)
    middles = ends - np.asarray(sizes) / 2
    cuts = np.unique([0, *np.searchsorted(middles, ends[-1] * np.arange(1, count) / count), len(sizes)]).tolist()
    return [range(*run) for run in pairwise(cuts)]


def assign(workers: Sequence[str], required: Sequence[str | None], preferred: Sequence[Collection[str]]) -> list[str]:
    """A worker for each part: the one that it requires, or one that it prefers and that has room, or the least loaded.

    Ranks look at different moments, and must agree. So they deal the parts in turn, if that fits all that they see.
    """
    in_turn = [workers[index % len(workers)] for index in range(len(required))]
    wishes = zip(in_turn, required, preferred, strict=True)
    if all(must == worker if must else not likes or worker in likes for worker, must, likes in wishes):
        return in_turn
    chosen, held, most = list(required), Counter(filter(None, required)), -(-len(required) // len(workers))
    for only_preferred in (True, False):
        for index, likes in enumerate(preferred):
            if chosen[index] is None:
                able = [one for one in workers if not only_preferred or (one in likes and held[one] < most)]
                if able:
                    chosen[index] = worker = min(able, key=held.__getitem__)
                    held[worker] += 1
    return list(filter(None, chosen))
