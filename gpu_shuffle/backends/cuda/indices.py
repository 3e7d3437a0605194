"""Kernels that compute row numbers."""

import numpy as np

from gpu_shuffle.backends.cuda.jit import launch
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.backends.permutation import Permutation
from gpu_shuffle.rows import Array


def runs(first: int, length: int, stride: int, count: int) -> Array:
    numbers = cp.empty(length * count, np.int64)
    launch("runs", len(numbers), numbers, len(numbers), first, length, stride)
    return numbers


def invert(places: Array, index: Array) -> bool:
    index.fill(-1)
    index[places] = runs(0, len(places), 0, 1)
    return len(places) == len(index) and int(index.min()) >= 0


def permute(permutation: Permutation, indices: Array, *, inverse: bool = False) -> None:
    """An index outside the permutation is left as it is: to raise would be to wait for the device."""
    launch("permute", len(indices), indices, len(indices), inverse, *network(permutation))


def mix(mixture: Array, positions: Array) -> None:
    launch("mix_rows", len(positions), positions, len(positions), mixture)


def network(permutation: Permutation) -> list[int]:
    """The members of a `Network`."""
    pairs = np.array(permutation.keys, np.uint32).view(np.uint64).tolist()
    return [permutation.size, permutation.bits, permutation.height, *pairs]
