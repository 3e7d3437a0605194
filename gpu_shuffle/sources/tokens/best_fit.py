"""Best-fit decreasing (Johnson, 1973), in linear time. Changing what it computes changes the packs."""

import numpy as np
from numba import int64
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.jit import address, i64, kernel, u32
from gpu_shuffle.backends.cpu.spans import Indices

_NONE = 2**32 - 1
MAX_ITEMS = _NONE - 1


def best_fit(sizes: NDArray[np.uint32], capacity: int) -> tuple[NDArray[np.uint32], Indices]:
    """The items of each bin in turn, and where each bin's start. Sizes are up to `capacity`; those of 0 get no bin.

    Items are taken largest first, ties as given. Each goes to the bin with the least room that holds it, and among
    those to the one that was added to last. Bins are numbered as they are opened.
    """
    by_size, size_bounds = _grouped(np.uint32(capacity) - sizes, capacity + 1)
    count = int(size_bounds[capacity])
    bins, rooms, links = np.empty((3, count), np.uint32)
    waiting = np.full(capacity + 1, _NONE, np.uint32)
    opened = _fit(address(size_bounds), *map(address, (bins, rooms, links, waiting)), capacity)
    by_bin, bounds = _grouped(bins, opened)
    return by_size[by_bin], bounds


def _grouped(keys: NDArray[np.uint32], count: int) -> tuple[NDArray[np.uint32], Indices]:
    """A stable argsort of keys below `count`, and where each key starts in it."""
    order, bounds = np.empty(len(keys), np.uint32), np.zeros(count + 1, np.int64)
    _counting_sort(address(keys), len(keys), address(bounds), count, address(order))
    return order, bounds


@kernel
def _counting_sort(keys_at: int, size: int, bounds_at: int, count: int, order_at: int) -> None:
    keys, bounds, order = u32(keys_at), i64(bounds_at), u32(order_at)
    for i in range(size):
        bounds[keys[i]] += 1
    for key in range(count):
        bounds[key + 1] += bounds[key]
    for i in range(size - 1, -1, -1):
        bounds[keys[i]] -= 1
        order[bounds[keys[i]]] = i


@kernel
def _fit(bounds_at: int, bins_at: int, rooms_at: int, links_at: int, waiting_at: int, capacity: int) -> int:
    # The bins that hold the present size are a linked stack, with the tightest on top. The others wait, in a stack for
    # each room, until sizes fall to it; they are then tighter than all that are there.
    bounds, bins, rooms, links, waiting = i64(bounds_at), u32(bins_at), u32(rooms_at), u32(links_at), u32(waiting_at)
    top, opened = _NONE, 0
    for size in range(capacity, 0, -1):
        last = int64(waiting[size])
        if last != _NONE:
            while links[last] != _NONE:
                last = int64(links[last])
            links[last], top = top, int64(waiting[size])
        for item in range(bounds[capacity - size], bounds[capacity - size + 1]):
            if top == _NONE:
                top, rooms[opened], links[opened] = opened, capacity, _NONE
                opened += 1
            bins[item] = chosen = top
            rooms[chosen] -= size
            if rooms[chosen] < size:
                top, links[chosen] = int64(links[chosen]), waiting[rooms[chosen]]
                waiting[rooms[chosen]] = chosen
    return opened
