"""Sorting and cutting runs of an index. Run i is `index[bounds[i] : bounds[i + 1]]`."""

import numpy as np
from numba import int64
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.jit import address, i64, kernel, prefetch, u32

_AHEAD = 32
_MAX_DIGIT_BITS = 11
_ROW_BITS = 31  # A row's key is kept above its number.
_ROW_MASK = (1 << _ROW_BITS) - 1


def sort_runs(index: NDArray[np.int64], bounds: NDArray[np.int64], keys: NDArray[np.uint32]) -> None:
    longest = int(np.diff(bounds).max())
    digit_bits = min(_MAX_DIGIT_BITS, longest.bit_length())  # No more counters than a run is worth.
    spare, counts = np.empty(longest, np.int64), np.empty(1 << digit_bits, np.int64)
    _sort_runs(
        *map(address, (index, bounds)), address(keys), *map(address, (spare, counts)), len(bounds) - 1, digit_bits
    )


def cut_runs(
    index: NDArray[np.int64], bounds: NDArray[np.int64], widths: NDArray[np.uint32], max_rows: int, max_cells: int
) -> NDArray[np.int64]:
    cuts = np.empty(len(index) + 1, np.int64)  # Only the pages that are written take memory.
    count = _cut(address(index), address(bounds), address(widths), address(cuts), len(bounds) - 1, max_rows, max_cells)
    return cuts[:count].copy()


@kernel
def _sort_runs(at: int, bounds_at: int, keys_at: int, spare_at: int, counts_at: int, runs: int, bits: int) -> None:
    index, bounds, keys, counts = i64(at), i64(bounds_at), u32(keys_at), i64(counts_at)
    last, mask = bounds[runs] - 1, (1 << bits) - 1
    for run in range(runs):
        first, size = bounds[run], bounds[run + 1] - bounds[run]
        lowest, highest = 1 << 32, 0
        for i in range(first, first + size):
            prefetch(keys_at + 4 * index[min(i + _AHEAD, last)])
            key = int64(keys[index[i]])
            index[i] |= key << _ROW_BITS
            lowest, highest = min(lowest, key), max(highest, key)
        # A radix sort, least significant digit first, over only the digits that differ in this run.
        source, target, shift = i64(at + 8 * first), i64(spare_at), 0
        while (highest - lowest) >> shift:
            digits = min(mask, (highest - lowest) >> shift) + 1
            for digit in range(digits):
                counts[digit] = 0
            for i in range(size):
                counts[((source[i] >> _ROW_BITS) - lowest) >> shift & mask] += 1
            start = 0
            for digit in range(digits):
                counts[digit], start = start, start + counts[digit]
            for i in range(size):
                digit = ((source[i] >> _ROW_BITS) - lowest) >> shift & mask
                target[counts[digit]] = source[i]
                counts[digit] += 1
            source, target, shift = target, source, shift + bits
        for i in range(size):
            index[first + i] = source[i] & _ROW_MASK


@kernel
def _cut(at: int, bounds_at: int, widths_at: int, to: int, runs: int, max_rows: int, max_cells: int) -> int:
    index, bounds, widths, cuts = i64(at), i64(bounds_at), u32(widths_at), i64(to)
    last, count = bounds[runs] - 1, 0
    for run in range(runs):
        rows, widest = max_rows, 0
        for i in range(bounds[run], bounds[run + 1]):
            prefetch(widths_at + 4 * index[min(i + _AHEAD, last)])
            width = int64(widths[index[i]])
            rows, widest = rows + 1, max(widest, width)
            if rows > max_rows or rows * widest > max_cells:
                cuts[count] = i
                count, rows, widest = count + 1, 1, width
    cuts[count] = last + 1
    return count + 1
