"""The kernel that packs fixed-width rows.

Bit fields pass through a tile in which each word of the row is a contiguous array, so that shifts vectorise.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import int64, uint8, uint16, uint32, uint64
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu import jit
from gpu_shuffle.backends.cpu.jit import address, i64, kernel, u8, u16, u32, u64
from gpu_shuffle.rows import Layout
from gpu_shuffle.rows.layout import BASE, INPUT_ENTRY_BYTES, ITEMSIZE, SHIFT, START, STRAIGHT, WIDTH, WORD


def pack(layout: Layout, inputs: Sequence[NDArray[Any]], words: NDArray[np.uint64]) -> None:
    if not try_pack(layout, inputs, words):
        raise OverflowError("A value lies outside the range that it is packed to.")


def try_pack(layout: Layout, inputs: Sequence[NDArray[Any]], words: NDArray[np.uint64]) -> bool:
    sources = np.array([address(input) for input in inputs], np.int64)
    tables = address(sources), address(layout.input_table), address(layout.spans), len(inputs), address(layout.fields)
    if layout.field_words:
        tile = np.empty((layout.field_words, 2 * rows_in_tile(layout.field_words)), np.uint64)
        if not _pack_fields(address(words), len(words), layout.words, *tables, address(tile), *tile.shape):
            return False
    for input, (slot, _), span in zip(inputs, layout.inputs, layout.ranges, strict=True):
        if slot.straight and slot.ranged and span and input.size:
            values = input.view(slot.dtype)
            if not span[0] <= int(values.min()) <= int(values.max()) <= span[1]:
                return False
    layout.pack_straight(inputs, words)
    return True


def rows_in_tile(words: int) -> int:
    """As many as stay in the first-level cache, but enough to pay for visiting each slot."""
    return min(256, max(64, 2048 // max(1, words) // 8 * 8))


@kernel
def _pack_fields(
    to: int,
    count: int,
    words: int,
    sources_at: int,
    inputs_at: int,
    spans_at: int,
    inputs: int,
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
        for index in range(inputs):
            input = i64(inputs_at + INPUT_ENTRY_BYTES * index)
            width, itemsize = input[WIDTH], input[ITEMSIZE]
            for element in range(0 if input[STRAIGHT] else width):
                field = u64(fields_at + 32 * (input[START] + element))
                shift, base, largest = field[SHIFT], field[BASE], uint64(0)
                word = u64(tile_at + 8 * tile_rows * int64(field[WORD]))
                source = i64(sources_at)[index] + itemsize * (first * width + element)
                if width == 1:  # A table has more columns than the hardware's prefetcher follows.
                    jit.prefetch_span(source + itemsize * tile_rows, itemsize * tile_rows)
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
