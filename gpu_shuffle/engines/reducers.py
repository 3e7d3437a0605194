"""Mappers and reducers. A bucket is one rank's rows for a range of steps, so its size is known exactly."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import Block
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.backends.vectors import Array
from gpu_shuffle.engines.base import Round
from gpu_shuffle.orders.route import Route


class Mapped(NamedTuple):
    """Where some source rows go, grouped by bucket."""

    rows: Array
    places: Array
    counts: NDArray[np.int64]


def bucket_steps(route: Route, max_rows: int, at_least: int | None = None) -> list[range]:
    """The route's steps in about equal buckets of at most `max_rows`, or of one step if that is more."""
    largest_batch = max(route.sizes(range(max(0, route.schedule.even_steps - 1), route.steps)))
    count = -(-route.steps // max(1, max_rows // largest_batch))
    count = min(route.steps, max(count, at_least or 1))
    return [range(*ends) for ends in pairwise(route.steps * i // count for i in range(count + 1))]


def bucket_bounds(route: Route, buckets: Sequence[range]) -> NDArray[np.int64]:
    """The first place of each of consecutive buckets, and the end of the last."""
    return np.array([*(route.place(steps.start) for steps in buckets), route.place(buckets[-1].stop)], np.int64)


def map_rows(backend: Backend, rows: Array, places: Array, bounds: NDArray[np.int64]) -> Mapped:
    """Group the pairs that `Route.places_of` gave. Every place must lie within `bounds`."""
    order, counts = backend.group(places, bounds)
    return Mapped(rows[order], places[order], counts)


def reduce_bucket(backend: Backend, route: Route, steps: range, block: Block, places: Array) -> Round:
    """A round from a bucket's rows in any order; `places` has each one's place, less the bucket's first.

    Only an index is put in order. The gather that unpacks the rows moves them anyway.
    """
    first, stop = route.place(steps.start), route.place(steps.stop)
    index = backend.slab(8 * (stop - first)).view(np.int64)
    index.fill(-1)
    index[places] = backend.runs(0, len(places), 0, 1)
    if not len(block) == len(places) == len(index) or int(index.min()) < 0:
        raise RuntimeError(f"A bucket of {len(index):,} rows received {len(block):,}, or one of them twice.")
    return Round(steps, block, lambda some: index[route.place(some.start) - first : route.place(some.stop) - first])
