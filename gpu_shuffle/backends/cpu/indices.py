"""Kernels that compute row numbers."""

from typing import Any

import numpy as np
from numba import int64, uint32, uint64
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.jit import address, helper, i64, kernel, u32
from gpu_shuffle.backends.permutation import Permutation

TILE = 512


def runs(first: int, length: int, stride: int, count: int) -> NDArray[np.int64]:
    if count == 1 or stride == length:
        return np.arange(first, first + length * count)
    return np.add.outer(first + stride * np.arange(count), np.arange(length)).reshape(-1)


def fill_runs(numbers: NDArray[np.int64], first: int, length: int, stride: int) -> NDArray[np.int64]:
    _fill_runs(address(numbers), len(numbers) // max(1, length), first, length, stride)
    return numbers


def invert(places: NDArray[Any], index: NDArray[np.int64]) -> bool:
    if places.dtype not in (np.uint32, np.int64):
        raise TypeError(f"Places are uint32 or int64, not {places.dtype}.")
    return len(places) == len(index) and bool(_invert(address(places), places.itemsize, len(index), address(index)))


def permute(permutation: Permutation, indices: NDArray[np.int64], *, inverse: bool = False) -> None:
    keys, halves = np.array(permutation.keys, np.uint32), np.empty(2 * TILE, np.uint32)
    shape = permutation.size, permutation.bits, permutation.height
    if not permute_at(address(indices), len(indices), *shape, address(keys), len(keys), inverse, address(halves)):
        raise IndexError(f"An index lies outside a permutation of {permutation.size} items.")


@kernel
def _fill_runs(at: int, count: int, first: int, length: int, stride: int) -> None:
    for run in range(count):
        numbers, start = i64(at + 8 * run * length), first + run * stride
        for i in range(length):
            numbers[i] = start + i


@kernel
def _invert(places_at: int, itemsize: int, count: int, index_at: int) -> bool:
    narrow, wide, index = u32(places_at), i64(places_at), i64(index_at)
    for i in range(count):
        index[i] = -1
    for i in range(count):
        place = int64(narrow[i]) if itemsize == 4 else wide[i]
        if not 0 <= place < count:
            return False
        index[place] = i
    least = 0
    for i in range(count):
        least = min(least, index[i])
    return least == 0


@helper
def _mix(value: int, key: int) -> Any:
    # Numba widens every result to 64 bits; without these casts half of each vector register is lost.
    mixed = uint32(uint32(value ^ key) * uint32(0x9E3779B1))
    return uint32(uint32(mixed ^ uint32(mixed >> uint32(15))) * uint32(0x85EBCA77))


@kernel
def permute_at(
    at: int, count: int, size: int, bits: int, height: int, keys_at: int, rounds: int, inverse: bool, tile: int
) -> bool:
    keys, low, high = u32(keys_at), u32(tile), u32(tile + 4 * TILE)
    drop, rows = uint32(32 - (bits & 31)) & uint32(31), uint32(height)
    done = 0
    while done < count:
        indices, filled = i64(at + 8 * done), min(TILE, count - done)
        largest = uint64(0)
        for i in range(filled):
            largest = max(largest, uint64(indices[i]))
            low[i], high[i] = indices[i] & ((1 << bits) - 1), indices[i] >> bits
        if largest >= uint64(size):
            return False  # Such an index could walk for ever.
        # The whole tile goes through once. The few that land outside then go again, one at a time.
        first, stop = 0, filled
        while first < filled:
            x, y = u32(tile + 4 * first), u32(tile + 4 * (TILE + first))
            for pair in range(0, rounds, 2):
                if inverse:
                    key0, key1 = keys[rounds - 2 - pair], keys[rounds - 1 - pair]
                    for i in range(stop - first):
                        back = uint32(y[i] - uint32((uint64(_mix(x[i], key1)) * uint64(rows)) >> uint64(32)))
                        row = min(back, uint32(back + rows))
                        x[i], y[i] = x[i] ^ uint32(_mix(row, key0) >> drop), row
                else:
                    key0, key1 = keys[pair], keys[pair + 1]
                    for i in range(stop - first):
                        column = uint32(x[i] ^ uint32(_mix(y[i], key0) >> drop))
                        on = uint32(y[i] + uint32((uint64(_mix(column, key1)) * uint64(rows)) >> uint64(32)))
                        x[i], y[i] = column, min(on, uint32(on - rows))
            results, highest = i64(at + 8 * (done + first)), 0
            for i in range(stop - first):
                results[i] = (int64(y[i]) << bits) | int64(x[i])
                highest = max(highest, results[i])
            if highest < size and stop - first > 1:
                break
            while first < filled and indices[first] < size:
                first += 1
            stop = first + 1
        done += filled
    return True
