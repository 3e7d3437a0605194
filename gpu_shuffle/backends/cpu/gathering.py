"""The kernels that gather fixed-width rows: bit fields through a tile, and straight slots a row at a time."""

from typing import Any

import numpy as np
from numba import int64
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu import jit
from gpu_shuffle.backends.cpu.jit import LINE, address, helper, i64, kernel, prefetch, u8, u16, u32, u64
from gpu_shuffle.backends.cpu.packing import rows_in_tile
from gpu_shuffle.rows import Layout
from gpu_shuffle.rows.layout import (
    BASE,
    BEFORE_GROUP,
    BEFORE_SLOT,
    ITEMSIZE,
    LEAST,
    MASK,
    MAX_FIELDS_IN_SLOT,
    SHIFT,
    SLOT_ENTRY_BYTES,
    START,
    STRAIGHT,
    WIDTH,
    WORD,
    padded,
)

_AHEAD_BYTES = 6144  # Between a prefetch and its use.
_STAGED_BYTES = 1024  # The widest straight slot that passes through the tile.


def gather(layout: Layout, words: NDArray[np.uint64], rows: NDArray[np.int64], slab: NDArray[np.uint8]) -> None:
    tile_rows = rows_in_tile(layout.words)
    staged_bytes = max(_STAGED_BYTES, 8 * min(len(layout.fields), MAX_FIELDS_IN_SLOT))
    scratch = np.empty(LINE + tile_rows * (8 * layout.field_words + staged_bytes), np.uint8)
    source = address(words), layout.row_bytes, address(rows), len(rows)
    tables = address(layout.slot_table), len(layout.slots), address(layout.fields)
    tile = address(scratch) + -address(scratch) % LINE, layout.field_words, tile_rows
    if layout.unpacked_row_bytes:
        _gather(*source, address(slab), padded(len(rows)), *tables, *tile)


def take_rows(words: NDArray[np.uint64], rows: NDArray[np.int64], taken: NDArray[np.uint64]) -> None:
    _take_rows(address(words), words.shape[1], address(rows), len(rows), address(taken))


@helper
def _rows_ahead(size: int) -> int:
    return 1 + _AHEAD_BYTES // (size + LINE)


@kernel
def _gather(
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
    staged, field_slots = tile_at + 8 * tile_rows * tile_words, 0
    for index in range(slots):
        field_slots += i64(slots_at + SLOT_ENTRY_BYTES * index)[STRAIGHT] == 0
    share = -(-tile_rows // max(1, field_slots))
    for first in range(0, count, tile_rows):
        rows, left = i64(rows_at + 8 * first), count - first
        fetched = filled = min(tile_rows, left)
        for w in range(tile_words):
            word = u64(tile_at + 8 * tile_rows * w)
            for i in range(filled):
                word[i] = u64(table + row_bytes * rows[i])[w]
        for index in range(slots):
            slot = i64(slots_at + SLOT_ENTRY_BYTES * index)
            width, itemsize = slot[WIDTH], slot[ITEMSIZE]
            to = slab + padded_count * slot[BEFORE_GROUP] + count * slot[BEFORE_SLOT] + first * width * itemsize
            if slot[STRAIGHT] == itemsize:
                _copy_straight(to, table + slot[START], row_bytes, rows, filled, left, width * itemsize, staged)
                continue
            if slot[STRAIGHT]:
                for i in range(filled):
                    _widen(to + i * width * itemsize, table + slot[START] + row_bytes * rows[i], slot)
                continue
            # The next tile's words are asked for between slots, so that memory works while this tile is unpacked.
            for _ in range(min(share, left - fetched, 2 * tile_rows - fetched)):
                jit.prefetch_span(table + row_bytes * rows[fetched], 8 * tile_words)
                fetched += 1
            for element in range(width):
                field = u64(fields_at + 32 * (slot[START] + element))
                word = u64(tile_at + 8 * tile_rows * int64(field[WORD]))
                _unpack(staged + element * itemsize, itemsize, width, word, filled, field)
            jit.stream_bytes(to, staged, filled * width * itemsize, staged)
    jit.finish_streaming()


@helper
def _copy_straight(
    to: int, table: int, row_bytes: int, rows: Any, count: int, known: int, size: int, staged: int
) -> None:
    """`rows` has `known` entries, of which `count` are copied."""
    ahead = _rows_ahead(size)
    direct = size >= _STAGED_BYTES or size % LINE == 0 == to % LINE  # Else many lines would be written in parts.
    for i in range(count):
        row, later = table + row_bytes * rows[i], table + row_bytes * rows[min(i + ahead, known - 1)]
        if direct:
            jit.stream_bytes(to + i * size, row, size, later)
            prefetch(later + size - 1)
        else:
            jit.prefetch_span(later, size)
            jit.copy_row(staged + i * size, row, size)
    if not direct:
        jit.stream_bytes(to, staged, count * size, staged)


@helper
def _widen(to: int, source: int, slot: Any) -> None:
    if slot[STRAIGHT] == 1:
        _add_least(to, u8(source), slot[WIDTH], slot[ITEMSIZE], slot[LEAST])
    elif slot[STRAIGHT] == 2:
        _add_least(to, u16(source), slot[WIDTH], slot[ITEMSIZE], slot[LEAST])
    else:
        _add_least(to, u32(source), slot[WIDTH], slot[ITEMSIZE], slot[LEAST])


@helper
def _add_least(to: int, source: Any, count: int, itemsize: int, least: int) -> None:
    if itemsize == 8:
        for i in range(count):
            u64(to)[i] = int64(source[i]) + least
    elif itemsize == 4:
        for i in range(count):
            u32(to)[i] = int64(source[i]) + least
    else:
        for i in range(count):
            u16(to)[i] = int64(source[i]) + least


@helper
def _unpack(to: int, itemsize: int, stride: int, word: Any, count: int, field: Any) -> None:
    shift, mask, base = field[SHIFT], field[MASK], field[BASE]
    if itemsize == 8:
        for i in range(count):
            u64(to)[i * stride] = ((word[i] >> shift) & mask) + base
    elif itemsize == 4:
        for i in range(count):
            u32(to)[i * stride] = ((word[i] >> shift) & mask) + base
    elif itemsize == 2:
        for i in range(count):
            u16(to)[i * stride] = ((word[i] >> shift) & mask) + base
    else:
        for i in range(count):
            u8(to)[i * stride] = ((word[i] >> shift) & mask) + base


@kernel
def _take_rows(table: int, words: int, rows_at: int, count: int, to: int) -> None:
    rows, size = i64(rows_at), 8 * words
    ahead = _rows_ahead(size)
    for i in range(count if size else 0):
        coming = table + size * rows[min(i + ahead, count - 1)]
        if size <= LINE:
            prefetch(coming)
            prefetch(coming + size - 1)
        else:
            jit.prefetch_span(coming, min(size, _STAGED_BYTES))
        jit.copy_row(to + i * size, table + size * rows[i], size)
