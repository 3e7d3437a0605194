"""Weighted draws from a counter-based hash."""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpu_shuffle.backends.cuda.jit import launch
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.rows import Array

_MAX_POINTS = 1 << 24  # At a time.
_SPARE_POINTS = 64


def sampler(totals: Array) -> Callable[[int, int], Array]:
    return partial(_sample, totals, int(totals[-1]))


def race(weights: Array, logs: Array, top: int, drop: int, row_bits: int, key: int) -> Array:
    pairs = cp.empty(len(weights), np.int64)
    launch("race", len(pairs), weights.view(np.int64), len(pairs), logs, top, drop, row_bits, key, pairs)
    return pairs


def smallest(values: Array, count: int) -> Array:
    values.sort()
    return values[:count].copy() if count < len(values) else values


def _sample(totals: Array, total: int, count: int, key: int) -> Array:
    """Points are drawn below a power of two, and those below `total`, at least half of them, are kept in order."""
    rows, filled, counter = cp.empty(count, np.int64), 0, 0
    while filled < count:
        points = cp.empty(min(2 * (count - filled) + _SPARE_POINTS, _MAX_POINTS), np.int64)
        launch("random_bits", len(points), key, counter, total.bit_length(), len(points), points)
        kept = points[points < total][: count - filled]
        rows[filled : filled + len(kept)] = cp.searchsorted(totals, kept, side="right")
        filled, counter = filled + len(kept), counter + len(points)
    return rows
