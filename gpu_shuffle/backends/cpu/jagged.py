"""Kernels that lay several keys' lists out key by key, within each batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.jit import address, copy_bytes, helper, i64, kernel, prefetch_span, u32
from gpu_shuffle.rows import offsets_of
from gpu_shuffle.rows.jagged import KeyedRows, KeyMajor

_TILE = 128  # Rows that stay in the cache while each key takes its turn.
_PREFETCHED_BYTES = 512


def key_major(
    allocate: Callable[[tuple[int], Any], NDArray[Any]], tables: Sequence[KeyedRows], bounds: NDArray[np.int64]
) -> KeyMajor:
    keys, batches, rows = sum(len(table.keys) for table in tables), len(bounds) - 1, int(bounds[-1])
    totals, shape = np.zeros(batches * keys, np.int64), (keys, address(bounds), batches)
    own = [(address(table.counts), address(table.keys), len(table.keys)) for table in tables]
    for counts in own:
        _add_up(*counts, *shape, address(totals))
    edges = offsets_of(totals)
    values = allocate((int(edges[-1]),), tables[0].scalars.dtype)
    lengths, offsets = allocate((rows * keys,), np.int64), allocate((rows * keys + batches,), np.int64)
    scratch = np.empty(1 + _TILE + keys, np.int64)
    for table, counts in zip(tables, own, strict=True):
        sources = table.num_lists, *map(address, (table.items, table.starts, table.scalars)), values.itemsize
        _copy(*counts, *shape, *sources, *map(address, (edges, values, lengths, offsets, scratch)))
    return KeyMajor(values, lengths, offsets, edges)


@kernel
def _add_up(counts_at: int, places_at: int, width: int, keys: int, bounds_at: int, batches: int, to: int) -> None:
    counts, places, bounds, totals = u32(counts_at), i64(places_at), i64(bounds_at), i64(to)
    for batch in range(batches):
        for tile in range(bounds[batch], bounds[batch + 1], _TILE):
            for key in range(width):
                total = 0
                for row in range(tile, min(tile + _TILE, bounds[batch + 1])):
                    total += counts[row * width + key]
                totals[batch * keys + places[key]] += total


@helper
def _copy_items(to: int, source: int, count: int, size: int, spare: int) -> None:
    """Whether a list is empty cannot be predicted, so an empty one copies a spare item in place of a branch."""
    if size == 8 and count <= 1:
        copy_bytes(to if count else spare, source if count else spare + 8, 8)
    else:
        copy_bytes(to, source, count * size)


@kernel
def _copy(
    counts_at: int,
    places_at: int,
    width: int,
    keys: int,
    bounds_at: int,
    batches: int,
    num_lists: int,
    items: int,
    starts_at: int,
    scalars: int,
    size: int,
    edges_at: int,
    values: int,
    lengths_at: int,
    offsets_at: int,
    scratch: int,
) -> None:
    places, bounds, starts, edges = i64(places_at), i64(bounds_at), i64(starts_at), i64(edges_at)
    unread, written = i64(scratch + 8), i64(scratch + 8 + 8 * _TILE)
    scalar_row = (width - num_lists) * size
    for batch in range(batches):
        first, stop, base = bounds[batch], bounds[batch + 1], edges[batch * keys]
        i64(offsets_at)[keys * first + batch] = 0
        for key in range(width):
            written[key] = edges[batch * keys + places[key]] - base
        for tile in range(first, stop, _TILE):
            rows = min(_TILE, stop - tile)
            for row in range(rows if num_lists else 0):
                unread[row] = items + starts[tile + row] * size
                prefetch_span(unread[row], min(_PREFETCHED_BYTES, num_lists * size))
            for key in range(width):
                at = keys * first + places[key] * (stop - first) + tile - first
                lengths, ends = i64(lengths_at + 8 * at), i64(offsets_at + 8 * (at + batch + 1))
                counts, end = u32(counts_at + 4 * (tile * width + key)), written[key]
                column = scalars + tile * scalar_row + (key - num_lists) * size
                for row in range(rows):
                    count, source = np.int64(counts[row * width]), column + row * scalar_row
                    if key < num_lists:
                        source = unread[row]
                        unread[row] = source + count * size
                    _copy_items(values + (base + end) * size, source, count, size, scratch)
                    end += count
                    lengths[row], ends[row] = count, end
                written[key] = end
