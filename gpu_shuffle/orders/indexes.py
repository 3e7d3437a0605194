"""What the orders that keep an index array have in common."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpu_shuffle.backends.permutation import Permutation
from gpu_shuffle.common import checks
from gpu_shuffle.rows import Array

PLACE_BITS = 31
PLACE_MASK = MAX_INDEXED = 2**PLACE_BITS - 1
"""The most rows, and the most positions, so that one of each fits in an int64."""

_HOST_SLICE = 1 << 15  # Stays in the cache.
_DEVICE_SLICE = 1 << 24  # Is worth a launch.


def check_indexable(order: str, num_rows: int) -> None:
    if num_rows > MAX_INDEXED:
        raise ValueError(
            f"{order} keeps an index of up to {MAX_INDEXED:,} rows, got {num_rows:,}. Use Shuffle(), which "
            "needs none, or take a part of the data with filters= or split."
        )


def sample_count(num_samples: object) -> int | None:
    return None if num_samples is None else checks.integer("num_samples", num_samples, 1, MAX_INDEXED)


def slices(size: int, xp: Any) -> Iterator[slice]:
    """For element-wise work whose intermediate results should take little memory."""
    step = _HOST_SLICE if xp is np else _DEVICE_SLICE
    return (slice(first, min(first + step, size)) for first in range(0, size, step))


def sorted_pairs(keys: Array, xp: Any = np) -> Array:
    """`key << PLACE_BITS | place` for each of `keys`, sorted: a stable argsort, several times as fast."""
    pairs = xp.empty(len(keys), np.int64)
    for part in slices(len(keys), xp):
        some = pairs[part]
        some[...] = keys[part]
        some <<= PLACE_BITS
        some |= xp.arange(part.start, part.stop)
    pairs.sort()
    return pairs


def stream_key(seed: int, epoch: int, purpose: str) -> int:
    """63 bits that start a stream of the kernels' counter-based hash."""
    low, high, *_ = Permutation.keyed(1, seed, epoch, purpose).keys
    return (high << 32 | low) >> 1
