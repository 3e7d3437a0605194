"""One rank's buckets, read back from a map pass. A coarse one is split again, shortly before it is due."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.base import Bucket
from gpu_shuffle.engines.buckets.budget import BUCKET_INDEX_BYTES, Budget
from gpu_shuffle.engines.buckets.mapper import Deal
from gpu_shuffle.engines.reducers import bucket_bounds, even_cuts, reduce_bucket
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.sharing.workspace import Address, Workspace
from gpu_shuffle.storage.loading import Load
from gpu_shuffle.storage.map_outputs import KeyedBlock, MapOutputs, Segments, write_output

_GROUPS_AHEAD = 2  # That the disk has been asked for.


class _Spilled(NamedTuple):
    segments: Segments
    buckets: Sequence[range]
    """The steps that it holds, as they are to be cut."""


class BucketReader:
    def __init__(
        self,
        load: Load,
        rank_plan: RankPlan,
        budget: Budget,
        outputs: MapOutputs,
        deal: Deal,
        new_workspace: Callable[[object], Workspace],
    ) -> None:
        self._load, self._rank_plan, self._budget = load, rank_plan, budget
        self._outputs, self._deal, self._new_workspace = outputs, deal, new_workspace
        self._prepared: Iterator[_Split] | None = None

    def prepare(self, stop: Stop) -> None:
        """Split the first coarse bucket now, so that the epoch starts with no wait."""
        splits = self._splits()
        first = next(splits)
        first.advance(1, stop)
        self._prepared = _chained([first], splits)

    def buckets(self, stop: Stop) -> Iterator[Bucket]:
        splits, self._prepared = self._prepared or self._splits(), None
        for segments, (steps,) in _small(splits, stop):
            stop.check()
            yield self._reduce(segments, steps)

    def _reduce(self, segments: Segments, steps: range) -> Bucket:
        with (backend := self._load.backend).background():
            block, places = segments.read(backend)
            return reduce_bucket(backend, self._rank_plan, steps, block, places)

    def _splits(self) -> Iterator["_Split"]:
        """It does not refer to the reader, which holds it and whose end frees the map pass's space."""
        new = partial(_Split, self._load.host, self._rank_plan, self._budget, self._new_workspace, on_disk=True)
        first = self._deal.ranks.index(self._rank_plan.rank) * self._deal.coarse_buckets
        segments = self._outputs.segments(range(first, first + self._deal.coarse_buckets))
        return map(new, map(_Spilled, segments, self._deal.steps(self._rank_plan)))


def _small(splits: Iterator["_Split"], stop: Stop) -> Iterator[_Spilled]:
    """Each bucket that is handed on pays for a like share of the next split, so that no reducer takes long."""
    current = next(splits, None)
    while current:
        current.advance(1, stop)
        following, buckets = next(splits, None), current.spilled.buckets
        for part in _small(current.parts(), stop) if len(buckets) > 1 else [current.spilled]:
            yield part
            if following:
                done = part.buckets[0].stop - buckets[0].start
                following.advance(done / (buckets[-1].stop - buckets[0].start), stop)
        current = following


def _chained(first: list["_Split"], rest: Iterable["_Split"]) -> Iterator["_Split"]:
    """Unlike `chain`, it lets go of the first once that is handed on."""
    while first:
        yield first.pop()
    yield from rest


class _Split:
    """The second level of dealing, for a bucket that needs one. What it writes is read again within moments."""

    def __init__(
        self,
        host: Backend,
        rank_plan: RankPlan,
        budget: Budget,
        new_workspace: Callable[[object], Workspace],
        spilled: _Spilled,
        *,
        on_disk: bool = False,
    ) -> None:
        """Rows that may have left the page cache are `on_disk`."""
        self._host, self._budget, self._on_disk = host, budget, on_disk
        self._new = partial(_Split, host, rank_plan, budget, new_workspace)
        self.spilled = segments, buckets = _within_limit(spilled, budget)
        self._groups, self._outputs = deque[Segments](), list[Address]()
        if len(buckets) > 1:
            self._groups += segments.cut(budget.split_bytes(segments.table, len(buckets)))
            self._bounds = bucket_bounds(rank_plan, buckets) - rank_plan.place(buckets[0].start)
            self._workspace = new_workspace(self)
        for first in (list(self._groups)[:_GROUPS_AHEAD] or [segments]) if on_disk else []:
            first.read_ahead()

    def advance(self, share: float, stop: Stop) -> None:
        """Have that share of the rows split."""
        while self._groups and len(self._outputs) < share * (len(self._outputs) + len(self._groups)):
            stop.check()
            if self._on_disk and len(self._groups) > _GROUPS_AHEAD:
                self._groups[_GROUPS_AHEAD].read_ahead()
            block, places = self._groups.popleft().read(self._host)
            part = KeyedBlock(block, places.astype(np.int64))
            self._outputs.append(write_output(self._host, self._workspace, [part], self._bounds))
            del block, places, part

    def parts(self) -> Iterator["_Split"]:
        """They can be read for as long as this lasts."""
        table, buckets = self.spilled.segments.table, self.spilled.buckets
        outputs = MapOutputs(table, self._workspace, self._outputs, self._budget.index_bytes)
        pairs = zip(outputs.segments(range(len(buckets))), buckets, strict=True)
        return (self._new(_Spilled(segments, [steps])) for segments, steps in pairs)


def _within_limit(spilled: _Spilled, budget: Budget) -> _Spilled:
    """An order may put long lists together, which shows only once they are dealt."""
    segments, (steps, *others) = spilled
    if others or (nbytes := segments.nbytes + segments.rows * (BUCKET_INDEX_BYTES - 4)) <= budget.max_bucket_bytes:
        return spilled
    if len(steps) == 1:
        budget.check_batch(segments.rows, nbytes)
    count = min(len(steps), max(2, -(-nbytes // budget.bucket_bytes(nbytes))))
    return _Spilled(segments, [steps[own.start : own.stop] for own in even_cuts(len(steps), count)])
