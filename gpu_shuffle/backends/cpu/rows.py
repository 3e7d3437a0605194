"""Kernels that pack and gather fixed-width rows.

Scalar columns pass through a tile in which each word of the row is a contiguous array, so that the
shifts and masks vectorise. Matrices are handled a row at a time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import int64
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.jit import address, copy_bytes, helper, i64, kernel, prefetch, u8, u16, u32, u64
from gpu_shuffle.backends.layout import (
    BASE,
    BEFORE_GROUP,
    BEFORE_SLOT,
    ITEMSIZE,
    MASK,
    SHIFT,
    START,
    STRAIGHT,
    WIDTH,
    WORD,
    Layout,
    padded,
)

_AHEAD = 32  # Rows between a prefetch and its use.
_LINE = 64
_PREFETCHED_BYTES = 512  # Of one row; the hardware's own prefetcher takes over from there.


def pack(layout: Layout, lanes: Sequence[NDArray[Any]], words: NDArray[np.uint64]) -> None:
    sources = np.array([address(lane) for lane in lanes], np.int64)
    tables = address(sources), address(layout.lane_table), len(lanes), address(layout.fields)
    if layout.words > layout.field_words:
        words[:, layout.field_words :] = 0  # Padding must not carry stray memory into a cache file.
    if layout.field_words:
        tile = _tile(layout.field_words)
        _pack_fields(address(words), len(words), layout.words, *tables, address(tile), *tile.shape)
    row_bytes = words.view(np.uint8)
    for lane, (straight, width, itemsize, start) in zip(lanes, layout.lane_table.tolist(), strict=True):
        if straight and width:
            unit = f"u{itemsize}"
            row_bytes[:, start : start + width * itemsize].view(unit)[...] = lane.view(unit).reshape(-1, width)


def gather(layout: Layout, words: NDArray[np.uint64], rows: NDArray[np.int64], slab: NDArray[np.uint8]) -> None:
    source = address(words), layout.row_bytes, address(rows), len(rows)
    target = address(slab), padded(len(rows))
    slots, fields = address(layout.slot_table), address(layout.fields)
    if layout.scalar_words:
        tile = _tile(layout.scalar_words)
        _gather_scalars(*source, *target, slots, len(layout.slots), fields, address(tile), *tile.shape)
    for index in layout.matrix_slots:
        straight, width, itemsize, start, before_group, before_slot = layout.slot_table[index].tolist()
        to = target[0] + target[1] * before_group + len(rows) * before_slot
        if straight:
            _copy_rows(source[0] + start, *source[1:], to, width * itemsize)
        else:
            by_column = np.ascontiguousarray(layout.fields[start : start + width].T)
            _gather_matrix(*source, to, width, itemsize, address(by_column), 8 * layout.field_words)


def take_rows(words: NDArray[np.uint64], rows: NDArray[np.int64], taken: NDArray[np.uint64]) -> None:
    row_bytes = 8 * words.shape[1]
    _copy_rows(address(words), row_bytes, address(rows), len(rows), address(taken), row_bytes)


def _tile(words: int) -> NDArray[np.uint64]:
    """Room for as many rows as stay in the first-level cache."""
    return np.empty((words, min(256, max(32, 2048 // words // 8 * 8))), np.uint64)


@helper
def _prefetch_span(start: int, size: int) -> None:
    prefetch(start + size - 1)
    offset = 0
    while offset < size:
        prefetch(start + offset)
        offset += _LINE


@kernel
def _pack_fields(
    to: int,
    count: int,
    words: int,
    sources_at: int,
    lanes_at: int,
    lanes: int,
    fields_at: int,
    tile_at: int,
    tile_words: int,
    tile_rows: int,
) -> None:
    tile = u64(tile_at)
    for first in range(0, count, tile_rows):
        filled = min(tile_rows, count - first)
        for i in range(tile_words * tile_rows):
            tile[i] = 0
        for index in range(lanes):
            lane = i64(lanes_at + 32 * index)
            width, itemsize = lane[WIDTH], lane[ITEMSIZE]
            for element in range(0 if lane[STRAIGHT] else width):
                field = u64(fields_at + 32 * (lane[START] + element))
                shift, mask, base = field[SHIFT], field[MASK], field[BASE]
                word = u64(tile_at + 8 * tile_rows * int64(field[WORD]))
                source = i64(sources_at)[index] + itemsize * (first * width + element)
                # The mask is never wider than the type, so signed values need no extending.
                if itemsize == 8:
                    for i in range(filled):
                        word[i] |= ((u64(source)[i * width] - base) & mask) << shift
                elif itemsize == 4:
                    for i in range(filled):
                        word[i] |= ((u32(source)[i * width] - base) & mask) << shift
                elif itemsize == 2:
                    for i in range(filled):
                        word[i] |= ((u16(source)[i * width] - base) & mask) << shift
                else:
                    for i in range(filled):
                        word[i] |= ((u8(source)[i * width] - base) & mask) << shift
        for w in range(tile_words):
            target = u64(to + 8 * (first * words + w))
            for i in range(filled):
                target[i * words] = tile[w * tile_rows + i]


@kernel
def _gather_scalars(
    table: int,
    row_bytes: int,
    rows_at: int,
    count: int,
    slab: int,
    padded_count: int,
    slots_at: int,
    slots: int,
    fields_at: int,
    tile_at: int,
    tile_words: int,
    tile_rows: int,
) -> None:
    rows, tile, span = i64(rows_at), u64(tile_at), min(8 * tile_words, _PREFETCHED_BYTES)
    for first in range(0, count, tile_rows):
        filled = min(tile_rows, count - first)
        for i in range(filled):
            _prefetch_span(table + row_bytes * rows[min(first + i + _AHEAD, count - 1)], span)
            row = u64(table + row_bytes * rows[first + i])
            for w in range(tile_words):
                tile[w * tile_rows + i] = row[w]
        for index in range(slots):
            slot = i64(slots_at + 48 * index)
            if slot[WIDTH] != 1:
                continue
            field, itemsize = u64(fields_at + 32 * slot[START]), slot[ITEMSIZE]
            shift, mask, base = field[SHIFT], field[MASK], field[BASE]
            word = u64(tile_at + 8 * tile_rows * int64(field[WORD]))
            to = slab + padded_count * slot[BEFORE_GROUP] + count * slot[BEFORE_SLOT] + first * itemsize
            if itemsize == 8:
                for i in range(filled):
                    u64(to)[i] = ((word[i] >> shift) & mask) + base
            elif itemsize == 4:
                for i in range(filled):
                    u32(to)[i] = ((word[i] >> shift) & mask) + base
            elif itemsize == 2:
                for i in range(filled):
                    u16(to)[i] = ((word[i] >> shift) & mask) + base
            else:
                for i in range(filled):
                    u8(to)[i] = ((word[i] >> shift) & mask) + base


@kernel
def _gather_matrix(
    table: int, row_bytes: int, rows_at: int, count: int, to: int, width: int, itemsize: int, at: int, span: int
) -> None:
    rows, word, shift = i64(rows_at), i64(at + 8 * width * WORD), u64(at + 8 * width * SHIFT)
    mask, base = u64(at + 8 * width * MASK), u64(at + 8 * width * BASE)
    for i in range(count):
        _prefetch_span(table + row_bytes * rows[min(i + _AHEAD, count - 1)], min(span, _PREFETCHED_BYTES))
        row, target = u64(table + row_bytes * rows[i]), to + i * width * itemsize
        if itemsize == 8:
            for j in range(width):
                u64(target)[j] = ((row[word[j]] >> shift[j]) & mask[j]) + base[j]
        elif itemsize == 4:
            for j in range(width):
                u32(target)[j] = ((row[word[j]] >> shift[j]) & mask[j]) + base[j]
        else:
            for j in range(width):
                u16(target)[j] = ((row[word[j]] >> shift[j]) & mask[j]) + base[j]


@kernel
def _copy_rows(table: int, row_bytes: int, rows_at: int, count: int, to: int, size: int) -> None:
    rows, span = i64(rows_at), min(size, _PREFETCHED_BYTES)
    ahead = _AHEAD if size <= 2 * _LINE else 8
    if size == 8:
        for i in range(count):
            prefetch(table + row_bytes * rows[min(i + 2 * _AHEAD, count - 1)])
            u64(to)[i] = u64(table + row_bytes * rows[i])[0]
    elif size:
        for i in range(count):
            _prefetch_span(table + row_bytes * rows[min(i + ahead, count - 1)], span)
            copy_bytes(to + i * size, table + row_bytes * rows[i], size)
