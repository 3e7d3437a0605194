"""The two steps of `Stratified` in which each turn depends on those before it, so that they run on the host.

They need only the classes' sizes. Changing what one computes changes an order.
"""

import numpy as np
from numba import int64, uint64
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.draws import split_mix
from gpu_shuffle.backends.cpu.jit import address, helper, i64, kernel, prefetch, u32

_TILE = 256
_NONE = -1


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


def draw_members(
    classes: NDArray[np.uint32], members: NDArray[np.uint32], bounds: NDArray[np.int64], key: int
) -> NDArray[np.int64]:
    """A row for each of `classes`, drawn from that class's `members`, which are reshuffled when used up.

    It overwrites `members`.
    """
    rows, drawn = np.empty(len(classes), np.int64), bounds[:-1].copy()
    picks = np.empty(2 * _TILE, np.int64)
    _draw_members(address(classes), address(members), *map(address, (bounds, drawn, rows, picks)), len(classes), key)
    return rows


@helper
def _below(bound: int, key: int, counter: int) -> int:
    """The top word of the hash times `bound`, which is under 2**32."""
    bits, half = split_mix(key, counter), uint64(32)
    carry = ((bits & uint64(0xFFFFFFFF)) * uint64(bound)) >> half
    return int64(((bits >> half) * uint64(bound) + carry) >> half)  # type: ignore[no-any-return]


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
def _draw_members(
    classes_at: int, order_at: int, bounds_at: int, drawn_at: int, to: int, picks_at: int, count: int, key: int
) -> None:
    classes, order, bounds, drawn, rows = u32(classes_at), u32(order_at), i64(bounds_at), i64(drawn_at), i64(to)
    tops, picks = i64(picks_at), i64(picks_at + 8 * _TILE)
    # Each turn is one step of its class's Fisher-Yates shuffle. A tile's picks come first, to be prefetched.
    for first in range(0, count, _TILE):
        size = min(_TILE, count - first)
        for i in range(size):
            which = int64(classes[first + i])
            top, stop = drawn[which], bounds[which + 1]
            tops[i], picks[i] = top, top + _below(stop - top, key, first + i)
            drawn[which] = top + 1 if top + 1 < stop else bounds[which]
            prefetch(order_at + 4 * picks[i])
        for i in range(size):
            row = order[picks[i]]
            order[picks[i]] = order[tops[i]]
            order[tops[i]] = rows[first + i] = row
