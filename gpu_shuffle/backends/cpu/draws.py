"""Weighted draws from a counter-based hash, in integers only. Changing what one computes changes an order."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numba import int64, uint64
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.jit import address, helper, i64, kernel, leading_zeros, prefetch, u32

_AHEAD = 32
_TILE = 256
_FRACTION_BITS, _TABLE_BITS = 48, 12  # As in orders/races.py.


def sampler(totals: NDArray[np.int64]) -> Callable[[int, int], NDArray[np.int64]]:
    # For each of a power of two of equal intervals, the first row whose running total passes its start.
    guide = np.empty(1 << (len(totals) - 1).bit_length(), np.uint32)
    _guide(address(totals), len(totals), address(guide), _cell_bits(totals, guide))
    return partial(_sample, totals, guide)


def race(
    weights: NDArray[np.float64], logs: NDArray[np.int64], top: int, drop: int, row_bits: int, key: int
) -> NDArray[np.int64]:
    pairs = np.empty(len(weights), np.int64)
    return pairs[: _race(address(weights), address(logs), address(pairs), len(weights), top, drop, row_bits, key)]


def smallest(values: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    if count < len(values):
        values.partition(count)
        values = values[:count].copy()
    values.sort()
    return values


def _sample(totals: NDArray[np.int64], guide: NDArray[np.uint32], count: int, key: int) -> NDArray[np.int64]:
    rows, tile, total = np.empty(count, np.int64), np.empty(_TILE, np.int64), int(totals[-1])
    bits = total.bit_length(), _cell_bits(totals, guide)
    _draw(address(totals), address(guide), address(rows), address(tile), count, total, *bits, key)
    return rows


def _cell_bits(totals: NDArray[np.int64], guide: NDArray[np.uint32]) -> int:
    return int(totals[-1]).bit_length() - (len(guide) - 1).bit_length()


@helper
def split_mix(key: int, counter: int) -> int:
    """SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = uint64(key) + uint64(counter) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return bits ^ (bits >> uint64(31))  # type: ignore[no-any-return]


@helper
def _log2(value: int, table_at: int) -> int:
    """Of a positive int64, in fixed point."""
    table, zeros = i64(table_at), leading_zeros(value)
    digits = value << (zeros - 1)
    cell = (digits >> (62 - _TABLE_BITS)) - (1 << _TABLE_BITS)
    within = digits >> (62 - _TABLE_BITS - 26) & ((1 << 26) - 1)
    return ((63 - zeros) << _FRACTION_BITS) + table[cell] + ((table[cell + 1] - table[cell]) * within >> 26)  # type: ignore[no-any-return]


@kernel
def _guide(totals_at: int, rows: int, guide_at: int, cell_bits: int) -> None:
    totals, guide, cell = i64(totals_at), u32(guide_at), 0
    for row in range(rows):
        while cell << cell_bits < totals[row]:
            guide[cell] = row
            cell += 1


@kernel
def _draw(
    totals_at: int, guide_at: int, to: int, tile_at: int, count: int, total: int, bits: int, cell_bits: int, key: int
) -> None:
    totals, guide, points, counter = i64(totals_at), u32(guide_at), i64(tile_at), 0
    # A pass for each dependent load, so that a tile's cache misses overlap.
    for first in range(0, count, _TILE):
        rows, size, filled = i64(to + 8 * first), min(_TILE, count - first), 0
        while filled < size:
            points[filled] = int64(split_mix(key, counter) >> uint64(64 - bits))
            filled, counter = filled + (points[filled] < total), counter + 1
        for i in range(size):
            rows[i] = guide[points[i] >> cell_bits]
        for i in range(size):
            prefetch(totals_at + 8 * rows[min(i + _AHEAD, size - 1)])
            row = rows[i]
            row += totals[row] <= points[i]
            while totals[row] <= points[i]:
                row += 1
            rows[i] = row


@kernel
def _race(weights_at: int, table_at: int, to: int, rows: int, top: int, drop: int, row_bits: int, key: int) -> int:
    weights, pairs, filled = i64(weights_at), i64(to), 0
    for row in range(rows):
        if weights[row] > 0:
            exponent, digits = weights[row] >> 52, weights[row] & ((1 << 52) - 1)
            digits |= int64(exponent > 0) << 52
            weight = _log2(digits, table_at) + ((max(exponent, 1) - 1075 - top) << _FRACTION_BITS)
            uniform = int64(split_mix(key, row) >> uint64(1)) | 1
            exponential = (63 << _FRACTION_BITS) - _log2(uniform, table_at)
            pairs[filled] = (_log2(max(exponential, 1), table_at) - weight) >> drop << row_bits | row
            filled += 1
    return filled
