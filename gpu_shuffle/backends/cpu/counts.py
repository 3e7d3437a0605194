"""Counting values, in a hash table that lasts from piece to piece."""

import threading
from typing import Any

import numpy as np
from numba import int64, uint64
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu import memory
from gpu_shuffle.backends.cpu.jit import address, copy_bytes, helper, i64, kernel, prefetch, u8, u64
from gpu_shuffle.backends.cpu.values import addresses_of, hash_items
from gpu_shuffle.backends.lookups import as_keys
from gpu_shuffle.backends.protocol import Counts
from gpu_shuffle.rows import Vector

_FIRST_CAPACITY = 1 << 10
_COUNT, _END = range(2)


class HashCounter:
    """Distinct values are numbered from 1 as they first come, and their bytes lie end to end.

    The table has a hash and a number in each entry, is probed linearly, and is never more than half full.
    """

    def __init__(self) -> None:
        self._size: NDArray[Any] = np.zeros(1, np.int64)
        self._table: NDArray[Any] = np.zeros((2 * _FIRST_CAPACITY, 2), np.int64)
        self._values: NDArray[Any] = np.zeros((_FIRST_CAPACITY + 1, 2), np.int64)
        """For each number, its count and where its bytes end."""
        self._bytes: NDArray[Any] = np.empty(8 * _FIRST_CAPACITY, np.uint8)
        self._dtype: np.dtype[Any] | None = None
        self._lock = threading.Lock()

    def add(self, items: Vector) -> None:
        self._dtype = None if items.values is None else items.values.dtype
        keys, done = as_keys(items), 0
        hashes = hash_items(keys)
        with self._lock:
            while True:
                held = *map(address, (self._size, self._table, self._values, self._bytes)), len(self._table)
                done = _count(*held, len(self._bytes), *addresses_of(keys), address(hashes), done, items.size)
                if done == items.size:
                    return
                self._grow()

    def total(self) -> Counts:
        size = int(self._size[0])
        counts, offsets = self._values[1 : size + 1, _COUNT].copy(), self._values[: size + 1, _END].copy()
        data = self._bytes[: offsets[-1]]
        if self._dtype is not None:
            return Counts(Vector(size, values=data.view(np.int64).astype(self._dtype)), counts)
        return Counts(Vector(size, offsets=offsets, children=(Vector(len(data), values=data),)), counts)

    def _grow(self) -> None:
        if 2 * self._size[0] < len(self._table):
            self._bytes = _doubled(self._bytes)
            return
        table = _doubled(self._table, keep=False)
        _move(address(self._table), len(self._table), address(table))
        self._table, self._values = table, _doubled(self._values)


def _doubled(array: NDArray[Any], *, keep: bool = True) -> NDArray[Any]:
    larger = memory.allocate(2 * array.nbytes).view(array.dtype).reshape(-1, *array.shape[1:])
    if keep:
        larger[: len(array)] = array
    else:
        larger.fill(0)
    return larger


@helper
def _same_bytes(one: int, other: int, size: int) -> Any:
    differing, at = uint64(0), 0
    while at + 8 <= size:
        differing |= u64(one + at)[0] ^ u64(other + at)[0]
        at += 8
    while at < size:
        differing |= uint64(u8(one)[at] ^ u8(other)[at])
        at += 1
    return differing == 0


@kernel
def _count(
    size_at: int,
    table_at: int,
    values_at: int,
    bytes_at: int,
    entries: int,
    room: int,
    data: int,
    offsets_at: int,
    hashes_at: int,
    first: int,
    stop: int,
) -> int:
    """Gives the first item for which there was no room. XXH64 maps integers one to one, so they are not compared."""
    size, table, values, hashes, mask = i64(size_at), i64(table_at), i64(values_at), i64(hashes_at), entries - 1
    for i in range(first, stop):
        prefetch(table_at + 16 * (hashes[min(i + 24, stop - 1)] & mask))
        prefetch(values_at + 16 * table[2 * (hashes[min(i + 12, stop - 1)] & mask) + 1])
        start, length, entry = data + 8 * i, int64(8), hashes[i] & mask
        if offsets_at:
            start, length = data + i64(offsets_at)[i], i64(offsets_at)[i + 1] - i64(offsets_at)[i]
            prefetch(bytes_at + values[2 * table[2 * (hashes[min(i + 6, stop - 1)] & mask) + 1] + _END] - 1)
        number = table[2 * entry + 1]
        while number:
            if table[2 * entry] == hashes[i]:
                held = values[2 * number - 2 + _END]
                if not offsets_at or (
                    values[2 * number + _END] - held == length and _same_bytes(bytes_at + held, start, length)
                ):
                    break
            entry = (entry + 1) & mask
            number = table[2 * entry + 1]
        if not number:
            end = values[2 * size[0] + _END]
            if 2 * size[0] == entries or end + length > room:
                return i
            size[0] += 1
            number = size[0]
            table[2 * entry], table[2 * entry + 1] = hashes[i], number
            values[2 * number + _COUNT], values[2 * number + _END] = 0, end + length
            copy_bytes(bytes_at + end, start, length)
        values[2 * number + _COUNT] += 1
    return stop


@kernel
def _move(old_at: int, entries: int, new_at: int) -> None:
    """Into an empty table of twice as many entries."""
    old, new, mask = i64(old_at), i64(new_at), 2 * entries - 1
    for i in range(entries):
        if old[2 * i + 1]:
            entry = old[2 * i] & mask
            while new[2 * entry + 1]:
                entry = (entry + 1) & mask
            new[2 * entry], new[2 * entry + 1] = old[2 * i], old[2 * i + 1]
