"""How an epoch's positions are cut into steps and dealt to ranks."""

import heapq
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Batching(NamedTuple):
    batch_size: int
    world_size: int
    drop_last: bool


class NoScheduleError(ValueError):
    """The positions cannot be dealt so that every rank takes the same steps with no empty batch."""


@dataclass(frozen=True, eq=False)
class Schedule:
    """From `origin`, `even_steps` steps of full batches, then steps whose batches `tail` bounds.

    Batches are contiguous and go to the ranks in order, so rank r's batch in the tail's step s is
    `tail[s * world_size + r]` up to the next bound.
    """

    batching: Batching
    origin: int
    even_steps: int
    tail: NDArray[np.int64]

    @property
    def steps(self) -> int:
        return self.even_steps + (len(self.tail) - 1) // self.batching.world_size

    def position(self, step: int) -> int:
        """The first position of `step`; for `steps`, the end of the last one."""
        batch_size, world_size, _ = self.batching
        if step <= self.even_steps:
            return self.origin + step * world_size * batch_size
        return int(self.tail[(step - self.even_steps) * world_size])


def even_schedule(size: int, batching: Batching, origin: int = 0) -> Schedule:
    """Full batches, with what is left shared out over the last step or, if that is too little, two."""
    batch_size, world_size, drop_last = batching
    even_steps, left = divmod(size - origin, world_size * batch_size)
    if not even_steps and 0 < left < world_size:
        raise _too_few(left, batching, has_whole_step=False)
    if drop_last and not even_steps:
        raise NoScheduleError(
            f"drop_last=True leaves no steps: a step takes {world_size} x {batch_size} rows (ranks x "
            f"batch_size) and there are {left}. Use a smaller batch_size, or drop_last=False."
        )
    batches = 0 if drop_last or not left else world_size
    if left < batches:
        if batch_size == 1:
            raise _too_few(size - origin, batching, has_whole_step=True)
        even_steps, left, batches = even_steps - 1, left + world_size * batch_size, 2 * world_size
    share, larger = divmod(left, batches or 1)
    cuts = np.arange(batches + 1)
    tail = origin + even_steps * world_size * batch_size + cuts * share + np.minimum(cuts, larger)
    return Schedule(batching, origin, even_steps, tail)


def batch_schedule(bounds: NDArray[np.int64], batching: Batching, origin: int = 0) -> Schedule:
    """Ready-cut batches dealt whole, a few of them halved so that the ranks' steps are equal.

    From the start of any of its own steps, it gives the rest of itself.
    """
    world_size = batching.world_size
    later = bounds[bounds > origin]
    if 0 < (rows := int(bounds[-1]) - origin) < world_size:
        raise _too_few(rows, batching, has_whole_step=False)
    if batching.drop_last:
        if len(later) < world_size:
            raise NoScheduleError(
                f"drop_last=True leaves no steps: there are {len(later)} whole batches for {world_size} "
                "ranks. Use smaller batches, or drop_last=False."
            )
        later = later[: len(later) - len(later) % world_size]
    elif missing := -len(later) % world_size:
        if rows < len(later) + missing:
            raise _too_few(rows, batching, has_whole_step=True)
        cuts = _halvings(bounds[-len(later) - 1 :], origin, missing)
        later = np.insert(later, np.searchsorted(later, cuts), cuts)
    return Schedule(batching, origin, 0, np.concatenate([[origin], later]))


def _halvings(bounds: NDArray[np.int64], origin: int, count: int) -> list[int]:
    """The first `count` cuts past `origin` that come of halving the latest largest batch again and again.

    The first batch is halved as a whole, even if `origin` lies inside it. So how cuts rank does not
    depend on the origin, and a resumed epoch makes those that the unbroken one had left.
    """
    sizes, cuts = np.diff(bounds), list[int]()
    candidates = {0, *(1 + np.argsort(sizes[1:], kind="stable")[-count:]).tolist()}
    heap = [(-int(sizes[i]), -int(bounds[i])) for i in candidates]
    heapq.heapify(heap)
    while len(cuts) < count:
        size, start = (-value for value in heapq.heappop(heap))
        middle = start + (size + 1) // 2
        heapq.heappush(heap, (-(size // 2), -middle))
        if middle > origin:
            cuts.append(middle)
            heapq.heappush(heap, (start - middle, -start))
    return sorted(cuts)


def _too_few(rows: int, batching: Batching, *, has_whole_step: bool) -> NoScheduleError:
    remedy = "Use fewer ranks, since drop_last=True leaves no steps"
    if has_whole_step:
        remedy = "Pass drop_last=True to leave out the incomplete step, or use fewer ranks"
    return NoScheduleError(
        f"{rows} rows cannot be dealt to {batching.world_size} ranks in equal steps with no empty batch "
        f"(batch_size={batching.batch_size}). {remedy}."
    )
