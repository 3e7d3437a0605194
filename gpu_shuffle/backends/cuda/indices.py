"""Kernels that compute row numbers."""

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.cuda.jit import launch
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.backends.permutation import Permutation
from gpu_shuffle.rows import Array


def runs(first: int, length: int, stride: int, count: int) -> Array:
    numbers = cp.empty(length * count, np.int64)
    launch("runs", len(numbers), numbers, len(numbers), first, length, stride)
    return numbers


def permute(permutation: Permutation, indices: Array, *, inverse: bool = False) -> None:
    """An index outside the permutation is left as it is: to raise would be to wait for the device."""
    launch("permute", len(indices), indices, len(indices), inverse, *network(permutation))


def network(permutation: Permutation) -> list[int]:
    """The members of a `Network`."""
    pairs = np.array(permutation.keys, np.uint32).view(np.uint64).tolist()
    return [permutation.size, permutation.bits, permutation.height, *pairs]


def group(keys: Array, bounds: Array) -> tuple[Array, NDArray[np.int64]]:
    if not len(keys):
        return cp.empty(0, np.int64), np.zeros(len(bounds) - 1, np.int64)
    # Numbered from 1, and narrow, since a radix sort takes a pass for each byte.
    groups = cp.searchsorted(bounds, keys, side="right").astype(np.min_scalar_type(len(bounds)))
    order = cp.argsort(groups)
    ends = cp.searchsorted(groups[order], cp.arange(len(bounds), dtype=groups.dtype), side="right")
    return order, np.diff(ends.get())
