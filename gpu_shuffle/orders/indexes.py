"""What the orders that keep an index array have in common."""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from gpu_shuffle.backends.permutation import Permutation
from gpu_shuffle.common import checks

PLACE_BITS = 31
PLACE_MASK = MAX_INDEXED = 2**PLACE_BITS - 1
"""The most rows, and the most positions, so that one of each fits in an int64."""

_STRIDE = 1 << 16


def check_indexable(order: str, num_rows: int) -> None:
    if num_rows > MAX_INDEXED:
        raise ValueError(
            f"{order} keeps an index of up to {MAX_INDEXED:,} rows, got {num_rows:,}. Use Shuffle(), which "
            "needs none, or take a part of the data with filters= or split."
        )


def sample_count(num_samples: object) -> int | None:
    return None if num_samples is None else checks.integer("num_samples", num_samples, 1, MAX_INDEXED)


def sorted_pairs(keys: NDArray[np.integer[Any]]) -> NDArray[np.int64]:
    """`key << PLACE_BITS | place` for each of `keys`, sorted: a stable argsort, several times as fast."""
    pairs: NDArray[np.int64] = np.left_shift(keys, PLACE_BITS, dtype=np.int64)
    for first in range(0, len(pairs), _STRIDE):  # In strides, to need no second array.
        pairs[first : first + _STRIDE] |= np.arange(first, min(first + _STRIDE, len(pairs)))
    pairs.sort()
    return pairs


def stream_key(seed: int, epoch: int, purpose: str) -> int:
    """63 bits that start a stream of the kernels' counter-based hash."""
    low, high, *_ = Permutation.keyed(1, seed, epoch, purpose).keys
    return (high << 32 | low) >> 1


def digest_arrays(*arrays: NDArray[Any]) -> str:
    """For `Plan.digest`. Arrays with an entry for each row need a hash that runs at memory speed."""
    state = xxhash.xxh3_64()
    for array in arrays:
        state.update(len(array).to_bytes(8, "little"))
        state.update(np.ascontiguousarray(array).data)
    return state.hexdigest()
