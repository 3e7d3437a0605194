"""Kernels that pack and gather fixed-width rows.

Bit fields pass through a tile in which each word of the row is a contiguous array, so that the shifts
and masks vectorise. Straight slots are copied a row at a time.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import int64, uint8, uint16, uint32, uint64
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.jit import (
    LINE,
    address,
    copy_bytes,
    finish_streaming,
    helper,
    i64,
    kernel,
    prefetch,
    stream_line,
    u8,
    u16,
    u32,
    u64,
)
from gpu_shuffle.backends.layout import (
    BASE,
    BEFORE_GROUP,
    BEFORE_SLOT,
    ITEMSIZE,
    MASK,
    MAX_FIELDS_IN_SLOT,
    SHIFT,
    START,
    STRAIGHT,
    WIDTH,
    WORD,
    Layout,
    padded,
)

_AHEAD_BYTES = 6144  # Between a prefetch and its use.
_STAGED_BYTES = 1024  # The widest straight slot that passes through the tile.


def pack(layout: Layout, lanes: Sequence[NDArray[Any]], words: NDArray[np.uint64]) -> None:
    if not try_pack(layout, lanes, words):
        raise OverflowError("A value lies outside the range that it is packed to.")


def try_pack(layout: Layout, lanes: Sequence[NDArray[Any]], words: NDArray[np.uint64]) -> bool:
    sources = np.array([address(lane) for lane in lanes], np.int64)
    tables = address(sources), address(layout.lane_table), address(layout.spans), len(lanes), address(layout.fields)
    if layout.words > layout.field_words:
        words[:, layout.field_words :] = 0  # Padding must not carry stray memory into a cache file.
    if layout.field_words:
        tile = np.empty((layout.field_words, 2 * _tile_rows(layout.field_words)), np.uint64)
        if not _pack_fields(address(words), len(words), layout.words, *tables, address(tile), *tile.shape):
            return False
    row_bytes = words.view(np.uint8)
    for lane, (straight, width, itemsize, start) in zip(lanes, layout.lane_table.tolist(), strict=True):
        if straight and width:
            unit = f"u{itemsize}"
            row_bytes[:, start : start + width * itemsize].view(unit)[...] = lane.view(unit).reshape(-1, width)
    return True


def gather(layout: Layout, words: NDArray[np.uint64], rows: NDArray[np.int64], slab: NDArray[np.uint8]) -> None:
    tile_rows = _tile_rows(layout.words)
    staged_bytes = max(_STAGED_BYTES, 8 * min(len(layout.fields), MAX_FIELDS_IN_SLOT))
    scratch = np.empty(LINE + tile_rows * (8 * layout.field_words + staged_bytes), np.uint8)
    source = address(words), layout.row_bytes, address(rows), len(rows)
    tables = address(layout.slot_table), len(layout.slots), address(layout.fields)
    tile = address(scratch) + -address(scratch) % LINE, layout.field_words, tile_rows
    if layout.unpacked_row_bytes:
        _gather(*source, address(slab), padded(len(rows)), *tables, *tile)


def take_rows(words: NDArray[np.uint64], rows: NDArray[np.int64], taken: NDArray[np.uint64]) -> None:
    _take_rows(address(words), words.shape[1], address(rows), len(rows), address(taken))


def _tile_rows(words: int) -> int:
    """As many as stay in the first-level cache, but enough to pay for visiting each slot."""
    return min(256, max(64, 2048 // max(1, words) // 8 * 8))


@helper
def _rows_ahead(size: int) -> int:
    return 1 + _AHEAD_BYTES // (size + LINE)


@helper
def _prefetch_span(start: int, size: int) -> None:
    prefetch(start + size - 1)
    offset = 0
    while offset < size:
        prefetch(start + offset)
        offset += LINE


@helper
def _copy_row(to: int, source: int, size: int) -> None:
    """Two moves of a fixed size, which may overlap, cost less than a call to `memcpy`."""
    if 8 <= size <= 16:
        copy_bytes(to, source, 8)
        copy_bytes(to + size - 8, source + size - 8, 8)
    elif 16 < size <= 32:
        copy_bytes(to, source, 16)
        copy_bytes(to + size - 16, source + size - 16, 16)
    elif 32 < size <= 64:
        copy_bytes(to, source, 32)
        copy_bytes(to + size - 32, source + size - 32, 32)
    else:
        copy_bytes(to, source, size)


@helper
def _stream(to: int, source: int, size: int, next_source: int) -> None:
    """Copy past the caches. An ordinary write first reads each line, which takes as long as the gather's reads."""
    done = min(size, -to % LINE)
    if done:
        copy_bytes(to, source, done)
    while done + LINE <= size:
        prefetch(next_source + done)
        stream_line(to + done, source + done)
        done += LINE
    if done < size:
        copy_bytes(to + done, source + done, size - done)


@kernel
def _pack_fields(
    to: int,
    count: int,
    words: int,
    sources_at: int,
    lanes_at: int,
    spans_at: int,
    lanes: int,
    fields_at: int,
    tile_at: int,
    tile_words: int,
    tile_rows: int,
) -> bool:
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
                shift, base, largest = field[SHIFT], field[BASE], uint64(0)
                word = u64(tile_at + 8 * tile_rows * int64(field[WORD]))
                source = i64(sources_at)[index] + itemsize * (first * width + element)
                if width == 1:  # A table has more columns than the hardware's prefetcher follows.
                    _prefetch_span(source + itemsize * tile_rows, itemsize * tile_rows)
                # Subtracting in the type's own width makes a value below the base a large one.
                if itemsize == 8:
                    for i in range(filled):
                        value = uint64(u64(source)[i * width] - base)
                        word[i], largest = word[i] | value << shift, max(largest, value)
                elif itemsize == 4:
                    for i in range(filled):
                        value = uint64(uint32(u32(source)[i * width] - base))
                        word[i], largest = word[i] | value << shift, max(largest, value)
                elif itemsize == 2:
                    for i in range(filled):
                        value = uint64(uint16(u16(source)[i * width] - base))
                        word[i], largest = word[i] | value << shift, max(largest, value)
                else:
                    for i in range(filled):
                        value = uint64(uint8(u8(source)[i * width] - base))
                        word[i], largest = word[i] | value << shift, max(largest, value)
                if largest > u64(spans_at)[index]:
                    return False
        for w in range(tile_words):
            target = u64(to + 8 * (first * words + w))
            for i in range(filled):
                target[i * words] = tile[w * tile_rows + i]
    return True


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
        field_slots += 1 - i64(slots_at + 48 * index)[STRAIGHT]
    share = -(-tile_rows // max(1, field_slots))
    for first in range(0, count, tile_rows):
        rows, left = i64(rows_at + 8 * first), count - first
        fetched = filled = min(tile_rows, left)
        for w in range(tile_words):
            word = u64(tile_at + 8 * tile_rows * w)
            for i in range(filled):
                word[i] = u64(table + row_bytes * rows[i])[w]
        for index in range(slots):
            slot = i64(slots_at + 48 * index)
            width, itemsize = slot[WIDTH], slot[ITEMSIZE]
            to = slab + padded_count * slot[BEFORE_GROUP] + count * slot[BEFORE_SLOT] + first * width * itemsize
            if slot[STRAIGHT]:
                _copy_straight(to, table + slot[START], row_bytes, rows, filled, left, width * itemsize, staged)
                continue
            # The next tile's words are asked for between slots, so that memory works while this tile is unpacked.
            for _ in range(min(share, left - fetched, 2 * tile_rows - fetched)):
                _prefetch_span(table + row_bytes * rows[fetched], 8 * tile_words)
                fetched += 1
            for element in range(width):
                field = u64(fields_at + 32 * (slot[START] + element))
                word = u64(tile_at + 8 * tile_rows * int64(field[WORD]))
                _unpack(staged + element * itemsize, itemsize, width, word, filled, field)
            _stream(to, staged, filled * width * itemsize, staged)
    finish_streaming()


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
            _stream(to + i * size, row, size, later)
            prefetch(later + size - 1)
        else:
            _prefetch_span(later, size)
            _copy_row(staged + i * size, row, size)
    if not direct:
        _stream(to, staged, count * size, staged)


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
        _prefetch_span(table + size * rows[min(i + ahead, count - 1)], min(size, _STAGED_BYTES))
        _copy_row(to + i * size, table + size * rows[i], size)
