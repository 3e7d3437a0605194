"""One rank's share of an epoch's plan."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import as_array
from gpu_shuffle.backends.permutation import RowNumbers, Runs
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.orders.plan import Plan
from gpu_shuffle.orders.schedule import Batching, Schedule
from gpu_shuffle.rows import Array, offsets_of


@dataclass(frozen=True, eq=False)
class RankPlan:
    """Steps count from the schedule's origin. A *place* numbers this rank's rows as it receives them."""

    epoch: int
    plan: Plan
    schedule: Schedule
    rank: int

    @property
    def key(self) -> tuple[int, int, Batching, int, str]:
        """Within one loader, those with equal keys deliver the same batches."""
        return self.epoch, self.schedule.origin, self.schedule.batching, self.rank, self.plan.digest

    @property
    def steps(self) -> int:
        return self.schedule.steps

    @property
    def tail_places(self) -> Array:
        """`place` for each step of the schedule's tail."""
        return self.place(self.schedule.even_steps) + self._tail_places[:-1]

    def of_rank(self, rank: int) -> "RankPlan":
        return self if rank == self.rank else replace(self, rank=rank)

    def stretch(self, first_step: int, positions: int) -> "RankPlan":
        """From an even step on, about that many positions; or the rest, if the plan has no stretches or little more."""
        if not self.plan.has_stretches:
            return self
        schedule, (batch_size, world_size, _) = self.schedule, self.schedule.batching
        steps = max(1, positions // (batch_size * world_size))
        left, tail = schedule.even_steps - first_step, schedule.tail
        if left > steps + steps // 2:
            left, tail = steps, np.array([schedule.position(first_step + steps)])
        origin = schedule.position(first_step)
        plan = self.plan.within(origin, int(tail[-1]))
        return replace(self, plan=plan, schedule=Schedule(schedule.batching, origin, left, tail))

    def place(self, step: int) -> int:
        """The rows that this rank receives before `step`."""
        even = min(step, self.schedule.even_steps)
        return even * self.schedule.batching.batch_size + int(self._tail_places[step - even])

    def sizes(self, steps: range) -> list[int]:
        if steps.stop <= self.schedule.even_steps:
            return [self.schedule.batching.batch_size] * len(steps)
        even = len(range(steps.start, min(steps.stop, self.schedule.even_steps)))
        tail: list[int] = self._tail_sizes[self._in_tail(steps)].tolist()
        return [self.schedule.batching.batch_size] * even + tail

    def cut(self, steps: range, max_rows: int, max_steps: int | None = None) -> Iterator[range]:
        """`steps` in runs of at least one step and at most `max_rows`, none across the tail's start."""
        first, even_steps = steps.start, self.schedule.even_steps
        while first < steps.stop:
            if first < even_steps:
                stop = min(even_steps, first + max_rows // self.schedule.batching.batch_size)
            else:
                limit = self._tail_places[first - even_steps] + max_rows
                stop = even_steps + int(np.searchsorted(self._tail_places, limit, side="right")) - 1
            stop = max(first + 1, min(stop, steps.stop, first + (max_steps or steps.stop)))
            yield range(first, stop)
            first = stop

    def rows(self, backend: Backend, steps: range) -> Array:
        """The source rows of a run of steps that `cut` gave."""
        return as_array(backend, self.row_numbers(backend, steps))

    def row_numbers(self, backend: Backend, steps: range) -> RowNumbers:
        """`rows`, with no array if none is needed."""
        return self.plan.rows_of(backend, self._positions(backend, steps))

    def _positions(self, backend: Backend, steps: range) -> RowNumbers:
        batch_size, world_size, _ = self.schedule.batching
        if steps.stop <= self.schedule.even_steps:
            first = self.schedule.position(steps.start) + self.rank * batch_size
            return Runs(first, batch_size, world_size * batch_size, len(steps))
        starts, sizes = self._tail_starts[self._in_tail(steps)], self._tail_sizes[self._in_tail(steps)]
        if world_size == 1 or len(steps) == 1:
            return Runs(int(starts[0]), int(sizes.sum()))
        offsets = offsets_of(sizes)
        total, (shifts, bounds) = int(offsets[-1]), backend.upload_all([starts - offsets[:-1], offsets])
        return backend.repeat(shifts, bounds, total) + backend.runs(0, total, 0, 1)

    def _in_tail(self, steps: range) -> slice:
        even_steps = self.schedule.even_steps
        return slice(max(0, steps.start - even_steps), max(0, steps.stop - even_steps))

    @cached_property
    def _tail_starts(self) -> NDArray[np.int64]:
        return self.schedule.tail[self.rank : -1 : self.schedule.batching.world_size]

    @cached_property
    def _tail_sizes(self) -> NDArray[np.int64]:
        return np.diff(self.schedule.tail)[self.rank :: self.schedule.batching.world_size]

    @cached_property
    def _tail_places(self) -> Array:
        return offsets_of(self._tail_sizes)
