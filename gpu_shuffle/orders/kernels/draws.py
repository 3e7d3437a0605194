"""Weighted and stratified draws, from a counter-based hash."""

import functools

import numpy as np
from numba import int64, uint64
from numba.cpython.unsafe.numbers import leading_zeros
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.jit import address, helper, i64, kernel, prefetch, u32

_AHEAD = 32
_TILE = 256
_FRACTION_BITS = 48  # Of a fixed-point logarithm.
_TABLE_BITS = 12
_EXPONENTIAL_OCTAVES = 54  # A fixed-point exponential variate lies from 1 to 2**54.
_NONE = -1


def guide_to(totals: NDArray[np.int64]) -> NDArray[np.uint32]:
    """For each of a power of two of equal intervals, the first row whose running total passes its start."""
    cells = 1 << (len(totals) - 1).bit_length()
    guide = np.empty(cells, np.uint32)
    _guide(address(totals), len(totals), address(guide), _cell_bits(totals, guide))
    return guide


def with_replacement(totals: NDArray[np.int64], guide: NDArray[np.uint32], count: int, key: int) -> NDArray[np.int64]:
    """Independent rows, each as likely as its step in the running `totals` is large."""
    rows, tile, total = np.empty(count, np.int64), np.empty(_TILE, np.int64), int(totals[-1])
    bits = total.bit_length(), _cell_bits(totals, guide)
    _draw(address(totals), address(guide), address(rows), address(tile), count, total, *bits, key)
    return rows


def without_replacement(weights: NDArray[np.float64], octaves: range, count: int, key: int) -> NDArray[np.int64]:
    """Rows drawn one after another, each by its weight among those left. Zero weights are left out.

    That is the order of exponential variates divided by the weights (Efraimidis and Spirakis, 2006),
    here compared as fixed-point logarithms. `octaves` holds the `frexp` exponents of all weights.
    """
    row_bits = (len(weights) - 1).bit_length()
    span = (len(octaves) + 1 + _EXPONENTIAL_OCTAVES) << _FRACTION_BITS
    pairs, drop = np.empty(len(weights), np.int64), max(0, span.bit_length() + row_bits - 63)
    filled = _race(*map(address, (weights, _log_table(), pairs)), len(weights), octaves.stop, drop, row_bits, key)
    pairs = pairs[:filled]
    if count < filled:
        pairs.partition(count)
        pairs = pairs[:count].copy()
    pairs.sort()
    pairs &= (1 << row_bits) - 1
    return pairs


def earliest_deadline(parts: NDArray[np.int64], count: int, horizon: int, key: int) -> NDArray[np.uint32]:
    """`count` classes, such that in every prefix each is less than 1 from its share of `parts`.

    A class's next turn may come once it is behind, and must come before it is a whole row behind. Turns are
    taken by deadline, ties at random, and each gets the first free slot that it may have: proportionate-fair
    scheduling (Baruah et al., 1996) on one processor. Deadlines past `horizon` count as equal.
    """
    whole, ring = int(parts.sum()), 1 << (4 * len(parts)).bit_length()
    state = np.zeros((len(parts), _FIELDS), np.int64)
    state[:, _PART], (state[:, _STEP], state[:, _STEP_REST]) = parts, np.divmod(whole, np.maximum(parts, 1))
    classes, free = np.empty(count, np.uint32), np.arange(count + 1, dtype=np.uint32)
    calendar, due = np.full(ring, _NONE), np.empty(len(parts), np.int64)
    _earliest_deadline(*map(address, (state, calendar, due, free, classes)), len(parts), ring, count, horizon, key)
    return classes


def deal_members(
    classes: NDArray[np.uint32], members: NDArray[np.uint32], bounds: NDArray[np.int64], key: int
) -> NDArray[np.int64]:
    """A row for each of `classes`, dealt from that class's `members`, which are reshuffled when used up."""
    rows, decks, dealt = np.empty(len(classes), np.int64), members.copy(), bounds[:-1].copy()
    picks = np.empty(2 * _TILE, np.int64)
    _deal(address(classes), address(decks), *map(address, (bounds, dealt, rows, picks)), len(classes), key)
    return rows


def _cell_bits(totals: NDArray[np.int64], guide: NDArray[np.uint32]) -> int:
    return int(totals[-1]).bit_length() - (len(guide) - 1).bit_length()


@functools.cache
def _log_table() -> NDArray[np.int64]:
    """log2 at even steps from 1 to 2, a bit at a time by squaring, since libm differs between machines."""
    steps, precision = 1 << _TABLE_BITS, 96
    values = np.arange(steps, 2 * steps).astype(object) << (precision - _TABLE_BITS)
    logs = np.zeros(steps, object)
    for _ in range(_FRACTION_BITS):
        values = values * values >> precision
        bit = values >> (precision + 1)
        values, logs = values >> bit, 2 * logs + bit
    return np.append(logs, 1 << _FRACTION_BITS).astype(np.int64)


@helper
def _hash(key: int, counter: int) -> int:
    """SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = uint64(key) + uint64(counter) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return bits ^ (bits >> uint64(31))  # type: ignore[no-any-return]


@helper
def _below(bound: int, key: int, counter: int) -> int:
    """The top word of the hash times `bound`, which is under 2**32."""
    bits, half = _hash(key, counter), uint64(32)
    carry = ((bits & uint64(0xFFFFFFFF)) * uint64(bound)) >> half
    return int64(((bits >> half) * uint64(bound) + carry) >> half)  # type: ignore[no-any-return]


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
            points[filled] = int64(_hash(key, counter) >> uint64(64 - bits))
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
            uniform = int64(_hash(key, row) >> uint64(1)) | 1
            exponential = (63 << _FRACTION_BITS) - _log2(uniform, table_at)
            pairs[filled] = (_log2(max(exponential, 1), table_at) - weight) >> drop << row_bits | row
            filled += 1
    return filled


# A class's state. Its turn j ends at (j + 1) * whole / part, which is kept as _END + _END_REST / _PART.
_PART, _STEP, _STEP_REST, _END, _END_REST, _RELEASE, _DEADLINE, _LINK = range(_FIELDS := 8)


@helper
def _book_next_turn(state_at: int, which: int, calendar_at: int, ring: int, count: int, horizon: int) -> None:
    own, calendar = i64(state_at + 8 * _FIELDS * which), i64(calendar_at)
    own[_RELEASE] = own[_END]
    if own[_RELEASE] < count:
        rest = own[_END_REST] + own[_STEP_REST]
        carry = int64(rest >= own[_PART])
        own[_END], own[_END_REST] = own[_END] + own[_STEP] + carry, rest - carry * own[_PART]
        own[_DEADLINE] = min(horizon, own[_END] + (own[_END_REST] > 0))
        own[_LINK], calendar[own[_DEADLINE] & (ring - 1)] = calendar[own[_DEADLINE] & (ring - 1)], which


@kernel
def _earliest_deadline(
    state_at: int,
    calendar_at: int,
    due_at: int,
    free_at: int,
    to: int,
    classes: int,
    ring: int,
    count: int,
    horizon: int,
    key: int,
) -> None:
    # The calendar is a ring of linked lists, one for each deadline; `free` is a union-find of the slots.
    state, calendar, due, free, slots = i64(state_at), i64(calendar_at), i64(due_at), u32(free_at), u32(to)
    for which in range(classes):
        if state[_FIELDS * which + _PART]:
            _book_next_turn(state_at, which, calendar_at, ring, count, horizon)
    filled = counter = 0
    for now in range(1, horizon + 1):
        which, waiting, ties = calendar[now & (ring - 1)], _NONE, 0
        while which != _NONE:
            own = i64(state_at + 8 * _FIELDS * which)
            following = own[_LINK]
            if own[_DEADLINE] == now:
                place = _below(ties + 1, key, counter)
                due[ties] = due[place]
                due[place] = which
                ties, counter = ties + 1, counter + 1
            else:
                own[_LINK], waiting = waiting, which
            which = following
        calendar[now & (ring - 1)] = waiting
        for tie in range(ties):
            slot = state[_FIELDS * due[tie] + _RELEASE]
            while free[slot] != slot:
                free[slot] = free[free[slot]]
                slot = int64(free[slot])
            if slot < count:
                slots[slot], free[slot] = due[tie], slot + 1
                filled += 1
            _book_next_turn(state_at, due[tie], calendar_at, ring, count, horizon)
        if filled == count:
            return


@kernel
def _deal(
    classes_at: int, decks_at: int, bounds_at: int, dealt_at: int, to: int, picks_at: int, count: int, key: int
) -> None:
    classes, decks, bounds, dealt, rows = u32(classes_at), u32(decks_at), i64(bounds_at), i64(dealt_at), i64(to)
    tops, picks = i64(picks_at), i64(picks_at + 8 * _TILE)
    # Each turn is one step of its class's Fisher-Yates shuffle. A tile's picks come first, to be prefetched.
    for first in range(0, count, _TILE):
        size = min(_TILE, count - first)
        for i in range(size):
            which = int64(classes[first + i])
            top, stop = dealt[which], bounds[which + 1]
            tops[i], picks[i] = top, top + _below(stop - top, key, first + i)
            dealt[which] = top + 1 if top + 1 < stop else bounds[which]
            prefetch(decks_at + 4 * picks[i])
        for i in range(size):
            row = decks[picks[i]]
            decks[picks[i]] = decks[tops[i]]
            decks[tops[i]] = rows[first + i] = row
