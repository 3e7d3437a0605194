"""One rank's buckets, read back from a map pass. A coarse one is split again, shortly before it is due."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.base import Bucket
from gpu_shuffle.engines.buckets.budget import BUCKET_INDEX_BYTES, Budget
from gpu_shuffle.engines.reducers import bucket_bounds, even_cuts, reduce_bucket
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.storage.loading import Load
from gpu_shuffle.storage.map_outputs import KeyedBlock, MapOutputs, Segments, write_output
from gpu_shuffle.storage.sharing.workspace import Address, Workspace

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
        coarse: Mapping[int, Sequence[range]],
        new_workspace: Callable[[object], Workspace],
    ) -> None:
        """`coarse` has this rank's buckets of the outputs, and the smaller ones that each is to become."""
        self._load, self._rank_plan, self._budget = load, rank_plan, budget
        self._outputs, self._coarse, self._new_workspace = outputs, coarse, new_workspace
        self._first: list[_Split] = []

    def prepare(self, stop: Stop) -> None:
        """Split the first coarse bucket now, so that the epoch starts with no wait."""
        first = next(self._splits())
        first.advance(1, stop)
        self._first = [first]

    def buckets(self, stop: Stop) -> Iterator[Bucket]:
        splits, first, self._first = self._splits(), self._first, []
        if first:
            next(splits)
        for segments, (steps,) in self._small(_chained(first, splits), stop):
            stop.check()
            yield self._reduce(segments, steps)

    def _reduce(self, segments: Segments, steps: range) -> Bucket:
        with (backend := self._load.backend).background():
            block, places = segments.read(backend)
            return reduce_bucket(backend, self._rank_plan, steps, block, places.astype(np.int64))

    def _splits(self) -> Iterator["_Split"]:
        return (self._split(_Spilled(self._outputs.segments(number), own)) for number, own in self._coarse.items())

    def _split(self, spilled: _Spilled) -> "_Split":
        (segments, buckets), budget = spilled, self._budget
        nbytes = segments.nbytes + segments.rows * (BUCKET_INDEX_BYTES - 4)
        if len(buckets) == 1 and nbytes > budget.max_bucket_bytes:  # The order put long lists together.
            (steps,) = buckets
            if len(steps) == 1:
                budget.check_batch(segments.rows, nbytes)
            count = min(len(steps), max(2, -(-nbytes // budget.bucket_bytes(nbytes))))
            buckets = [steps[own.start : own.stop] for own in even_cuts(len(steps), count)]
        return _Split(self._load, self._rank_plan, _Spilled(segments, buckets), budget, self._new_workspace)

    def _small(self, splits: Iterator["_Split"], stop: Stop) -> Iterator[_Spilled]:
        """Each bucket that is handed on pays for a like share of the next split, so that no reducer takes long."""
        current = next(splits, None)
        while current:
            current.advance(1, stop)
            following, buckets = next(splits, None), current.spilled.buckets
            parts = self._small(map(self._split, current.parts()), stop) if buckets[1:] else [current.spilled]
            for part in parts:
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
    """The second level of dealing. Its outputs are read again within moments, so they seldom reach the disk."""

    def __init__(
        self,
        load: Load,
        rank_plan: RankPlan,
        spilled: _Spilled,
        budget: Budget,
        new_workspace: Callable[[object], Workspace],
    ) -> None:
        self.spilled, self._host = spilled, load.host
        self._groups, self._outputs = deque[Segments](), list[Address]()
        if len(spilled.buckets) > 1:
            self._groups += spilled.segments.cut(budget.split_bytes(spilled.segments.table, len(spilled.buckets)))
            self._bounds = bucket_bounds(rank_plan, spilled.buckets) - rank_plan.place(spilled.buckets[0].start)
            self._workspace = new_workspace(self)
        for first in list(self._groups)[:_GROUPS_AHEAD] or [spilled.segments]:
            first.read_ahead()

    def advance(self, share: float, stop: Stop) -> None:
        """Have that share of the rows split."""
        while self._groups and len(self._outputs) < share * (len(self._outputs) + len(self._groups)):
            stop.check()
            if len(self._groups) > _GROUPS_AHEAD:
                self._groups[_GROUPS_AHEAD].read_ahead()
            block, places = self._groups.popleft().read(self._host)
            part = KeyedBlock(block, places.astype(np.int64))
            self._outputs.append(write_output(self._host, self._workspace, [part], self._bounds))
            del block, places, part

    def parts(self) -> Iterator[_Spilled]:
        """They can be read for as long as this lasts."""
        outputs = MapOutputs(self.spilled.segments.table, self._workspace, self._outputs)
        return (_Spilled(outputs.segments(number), [steps]) for number, steps in enumerate(self.spilled.buckets))
