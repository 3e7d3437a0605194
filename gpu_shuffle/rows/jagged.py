"""Several keys' lists: row by row as a block has them, and key by key as TorchRec wants them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.rows.vectors import Array


class KeyedRows(NamedTuple):
    """Gathered rows of some of the keys: first those that have lists, then those that have one item at most."""

    keys: NDArray[np.int64]
    """Each one's place among all the keys, on the host."""
    num_lists: int
    counts: Array
    """uint32, of shape (rows, keys)."""
    items: Array
    starts: Array
    """Where in `items` each row's lists lie, one after another."""
    scalars: Array
    """Of shape (rows, keys - num_lists), and of the type of `items`."""


class KeyMajor(NamedTuple):
    """Each array has one batch after another, in each batch one key after another, and in each key its rows."""

    values: Array
    lengths: Array
    offsets: Array
    """Each batch's start at 0, and are one more than its lengths."""
    edges: NDArray[np.int64]
    """On the host: where each key of each batch starts in `values`, and the last one ends."""
