"""Reducers. A bucket is one rank's rows for a range of steps, so its size is known exactly."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.engines.base import Bucket
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.rows import Array, Block


def bucket_steps(rank_plan: RankPlan, max_rows: int, at_least: int | None = None) -> list[range]:
    """The rank plan's steps in about equal buckets of at most `max_rows`, or of one step if that is more."""
    return even_cuts(rank_plan.steps, bucket_count(rank_plan, max_rows, at_least))


def bucket_count(rank_plan: RankPlan, max_rows: int, at_least: int | None = None) -> int:
    largest_batch = max(rank_plan.sizes(range(max(0, rank_plan.schedule.even_steps - 1), rank_plan.steps)))
    count = -(-rank_plan.steps // max(1, max_rows // largest_batch))
    return min(rank_plan.steps, max(count, at_least or 1))


def even_cuts(size: int, count: int) -> list[range]:
    return [range(*ends) for ends in pairwise(size * i // count for i in range(count + 1))]


def rows_of(backend: Backend, rank_plan: RankPlan, steps: range) -> Array:
    """The source rows of a bucket, in order."""
    runs = [rank_plan.rows(backend, run) for run in rank_plan.cut(steps, rank_plan.plan.size)]
    return runs[0] if len(runs) == 1 else backend.xp.concatenate(runs)


def bucket_bounds(rank_plan: RankPlan, buckets: Sequence[range]) -> NDArray[np.int64]:
    """The first place of each of consecutive buckets, and the end of the last."""
    return np.array([*(rank_plan.place(steps.start) for steps in buckets), rank_plan.place(buckets[-1].stop)], np.int64)


def reduce_bucket(backend: Backend, rank_plan: RankPlan, steps: range, block: Block, places: Array) -> Bucket:
    """From a bucket's rows in any order; `places` has each one's place, less the bucket's first.

    Only an index is put in order. The gather that unpacks the rows moves them anyway.
    """
    first, stop = rank_plan.place(steps.start), rank_plan.place(steps.stop)
    index = backend.slab(8 * (stop - first)).view(np.int64)
    if len(block) != len(index) or not backend.invert(places, index):
        raise RuntimeError(f"A bucket of {len(index):,} rows received {len(block):,}, or one of them twice.")
    return Bucket(
        steps, block, lambda some: index[rank_plan.place(some.start) - first : rank_plan.place(some.stop) - first]
    )
