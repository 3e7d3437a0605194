"""The keys that a map pass sorts rows by."""

from collections.abc import Sequence

import numpy as np

from gpu_shuffle.backends.cpu.scattering import UNWANTED, Indices, to_keys
from gpu_shuffle.engines.reducers import bucket_bounds
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.rows import offsets_of


class Keys:
    """A row's key is its place, counted on through some ranks in turn."""

    def __init__(self, rank_plan: RankPlan, ranks: Sequence[int]) -> None:
        self._schedule, self._plans = rank_plan.schedule, list(map(rank_plan.of_rank, ranks))
        *self._firsts, self.count = offsets_of([plan.place(plan.steps) for plan in self._plans]).tolist()
        world_size, self._tail = self._schedule.batching.world_size, np.ascontiguousarray(self._schedule.tail, np.int64)
        self._of_ranks, self._of_tail = np.full(world_size, UNWANTED), np.full(len(self._tail) - 1, UNWANTED)
        for plan, first in zip(self._plans, self._firsts, strict=True):
            self._of_ranks[plan.rank], self._of_tail[plan.rank :: world_size] = first, first + plan.tail_places

    def replace_positions(self, positions: Indices) -> None:
        """Each becomes its key, or `UNWANTED`."""
        origin, batch_size = self._schedule.origin, self._schedule.batching.batch_size
        to_keys(positions, origin, batch_size, self._of_ranks, self._tail, self._of_tail)

    def bounds(self, buckets: Sequence[range]) -> Indices:
        """The first key of each of those buckets of steps, for each rank in turn, and the end."""
        pairs = zip(self._plans, self._firsts, strict=True)
        return np.concatenate([*(first + bucket_bounds(plan, buckets)[:-1] for plan, first in pairs), [self.count]])
