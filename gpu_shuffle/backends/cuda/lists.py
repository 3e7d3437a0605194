"""Kernels that move variable-length rows."""

import math

import numpy as np

from gpu_shuffle.backends.cuda.jit import launch
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.backends.vectors import Array


def list_offsets(offsets: Array, rows: Array) -> tuple[Array, Array]:
    starts = cp.empty(len(rows), np.int64)
    if not len(rows):
        return starts, cp.zeros(1, np.int64)
    lengths = cp.empty(len(rows) + 1, np.int64)
    launch("list_lengths", len(rows), offsets, rows, len(rows), starts, lengths)
    return starts, cp.cumsum(lengths)


def copy_lists(source: Array, starts: Array, offsets: Array, total: int, target: Array, targets: Array) -> None:
    item_units = math.prod(source.shape[1:])
    count = total * item_units
    launch(
        "copy_lists", count, source, starts, offsets, len(starts), target, targets, count, item_units, source.itemsize
    )
