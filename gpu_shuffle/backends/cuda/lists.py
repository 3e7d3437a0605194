"""Kernels that move variable-length rows."""

import math

import numpy as np

from gpu_shuffle.backends.cuda.jit import launch
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.rows import Array

_WARP, _TILE = 32, 512  # As in lists.cu.


def list_offsets(offsets: Array, rows: Array) -> tuple[Array, Array]:
    starts = cp.empty(len(rows), np.int64)
    if not len(rows):
        return starts, cp.zeros(1, np.int64)
    lengths = cp.empty(len(rows) + 1, np.int64)
    launch("list_lengths", len(rows), offsets, rows, len(rows), starts, lengths)
    return starts, cp.cumsum(lengths)


def copy_lists(source: Array, starts: Array, offsets: Array, total: int, target: Array, targets: Array) -> None:
    item_units = math.prod(source.shape[1:])
    arrays = source, starts, offsets, len(starts), target, targets
    launch("copy_lists", tile_threads(total * item_units), *arrays, item_units, source.itemsize)


def batch_offsets(offsets: Array, bounds: Array) -> Array:
    rebased = cp.empty(len(offsets) + len(bounds) - 2, np.int64)
    launch("batch_offsets", tile_threads(len(offsets)), offsets, bounds, len(bounds) - 1, rebased)
    return rebased


def longest(offsets: Array, bounds: Array) -> Array:
    lengths = cp.zeros(len(bounds) - 1, np.int64)
    launch("longest", tile_threads(len(offsets)), offsets, bounds, len(lengths), lengths)
    return lengths


def repeat(values: Array, bounds: Array, total: int) -> Array:
    repeated = cp.empty(total, np.int64)
    launch("repeat", tile_threads(total), values, bounds, len(values), repeated)
    return repeated


def tile_threads(elements: int) -> int:
    return -(-elements // _TILE) * _WARP
