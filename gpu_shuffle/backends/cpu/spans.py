"""Kernels that read many spans of a file. Python would take longer over each than the system, and wait for the GIL."""

import os
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.jit import address, i64, kernel, posix_fadvise, pread, preadv

Indices = NDArray[np.int64]

_WILL_NEED = getattr(os, "POSIX_FADV_WILLNEED", None)
_MAX_VECTORS = 1024  # IOV_MAX.
_ADVISED_BYTES = 128 << 10  # Linux reads no more for one call than the disk's read-ahead, which may be this little.


def read_spans(descriptor: int, starts: Indices, sizes: Indices, target: NDArray[np.uint8], places: Indices) -> int:
    """Read each span to its place in `target`. Gives how many were read before one failed or fell short."""
    if len(sizes) and not (min(places.min(), sizes.min()) >= 0 and (places + sizes).max() <= len(target)):
        raise IndexError("A span does not fit where it is read to.")
    return int(_read_spans(descriptor, address(starts), address(sizes), address(target), address(places), len(sizes)))


def read_columns(descriptor: int, bounds: Indices, targets: Sequence[NDArray[np.uint8]], places: Indices) -> int:
    """`read_spans` for spans that are cut into a part for each target.

    Each row of `bounds` has a span's cuts, with its two ends, and that of `places` where its parts go.
    """
    sizes = np.diff(bounds)
    if (places + sizes > [len(target) for target in targets]).any():
        raise IndexError("A span does not fit where it is read to.")
    vectors = np.stack([places + list(map(address, targets)), sizes], axis=2)
    return int(_read_columns(descriptor, address(bounds), address(vectors), *sizes.shape))


def read_ahead(descriptor: int, starts: Indices, sizes: Indices) -> None:
    """Have the disk start on all the spans, and wait for none."""
    if _WILL_NEED is not None:
        _read_ahead(descriptor, address(starts), address(sizes), len(sizes), _WILL_NEED)


@kernel
def _read_spans(descriptor: int, starts_at: int, sizes_at: int, target: int, places_at: int, count: int) -> int:
    starts, sizes, places = i64(starts_at), i64(sizes_at), i64(places_at)
    first = 0
    while first < count:
        size, stop = sizes[first], first + 1
        while stop < count and starts[stop] - starts[first] == size and places[stop] - places[first] == size:
            size, stop = size + sizes[stop], stop + 1
        done = 0
        while done < size:
            more = pread(descriptor, target + places[first] + done, size - done, starts[first] + done)
            if more <= 0:
                return first
            done += more
        first = stop
    return count


@kernel
def _read_columns(descriptor: int, bounds_at: int, vectors: int, count: int, columns: int) -> int:
    for span in range(count):
        bounds = i64(bounds_at + 8 * (columns + 1) * span)
        for first in range(0, columns, _MAX_VECTORS):
            parts, own = min(_MAX_VECTORS, columns - first), vectors + 16 * (columns * span + first)
            if preadv(descriptor, own, parts, bounds[first]) != bounds[first + parts] - bounds[first]:
                return span
    return count


@kernel
def _read_ahead(descriptor: int, starts_at: int, sizes_at: int, count: int, advice: int) -> None:
    starts, sizes = i64(starts_at), i64(sizes_at)
    first = 0
    while first < count:
        end, stop = starts[first] + sizes[first], first + 1
        while stop < count and starts[stop] == end:
            end, stop = end + sizes[stop], stop + 1
        for start in range(starts[first], end, _ADVISED_BYTES):
            posix_fadvise(descriptor, start, min(_ADVISED_BYTES, end - start), advice)
        first = stop
