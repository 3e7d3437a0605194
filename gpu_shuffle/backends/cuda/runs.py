"""Sorting and cutting runs of an index. Run i is `index[bounds[i] : bounds[i + 1]]`."""

import numpy as np

from gpu_shuffle.backends.cuda.jit import launch
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.backends.cuda.lists import repeat
from gpu_shuffle.rows import Array, offsets_of


def sort_runs(index: Array, bounds: Array, keys: Array) -> None:
    """One stable sort of the whole, by run and then by key."""
    both = repeat(cp.arange(len(bounds) - 1) << 32, bounds, len(index))
    both |= keys[index]
    order = cp.argsort(both)
    del both
    index[...] = index[order]


def cut_runs(index: Array, bounds: Array, widths: Array, max_rows: int, max_cells: int) -> Array:
    is_bound = cp.ones(len(index) + 1, np.bool_)
    launch("cut_runs", len(bounds) - 1, widths[index], bounds, len(bounds) - 1, max_rows, max_cells, is_bound)
    sizes = cp.diff(cp.flatnonzero(is_bound))
    # A batch's size takes a byte or two, where its bound would take eight.
    return offsets_of(sizes.astype(np.min_scalar_type(int(sizes.max()))).get())
