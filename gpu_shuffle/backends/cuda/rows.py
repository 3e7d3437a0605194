"""Kernels that pack and gather fixed-width rows, and the tables that tell them a layout."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.cuda.jit import address, launch
from gpu_shuffle.backends.cuda.memory import Memory
from gpu_shuffle.backends.layout import ITEMSIZE, START, WIDTH, WORD, Layout, padded
from gpu_shuffle.backends.vectors import Array


def pack(memory: Memory, layout: Layout, lanes: Sequence[Array], words: Array) -> None:
    if not words.size:
        return
    if layout.words > layout.field_words:
        words[:, layout.field_words :] = 0  # Padding must not carry stray memory into a cache file.
    if layout.field_words:
        sources = memory.upload(np.array([address(lane) for lane in lanes], np.uint64))
        shape = len(words), layout.words, layout.field_words
        launch("pack", len(words) * layout.field_words, words, *shape, sources, *memory.tables(_inputs, layout))
    for lane, (straight, width, itemsize, start) in zip(lanes, layout.lane_table.tolist(), strict=True):
        if straight and width:
            unit, first = f"u{itemsize}", start // itemsize
            words.view(unit)[:, first : first + width] = lane.view(unit).reshape(-1, width)


def gather(memory: Memory, layout: Layout, words: Array, rows: Array, slab: Array) -> None:
    outputs, fields = memory.tables(_outputs, layout)
    count, matrices = len(rows), len(layout.matrix_slots)
    widest = max((layout.slots[index].width for index in layout.matrix_slots), default=1)
    source, target = (words, layout.words, rows, count), (slab, padded(count))
    tables = outputs, len(outputs) - matrices, matrices, fields
    launch("gather", count * widest, *source, *target, *tables, layers=1 + matrices)


def take_rows(words: Array, rows: Array, taken: Array) -> None:
    launch("take_rows", taken.size, words, words.shape[1], rows, len(rows), taken)


def _inputs(layout: Layout) -> list[NDArray[Any]]:
    """Where each word's inputs start, and the `Input`s of rows.cu, sorted by word."""
    elements = [
        (lane, width, itemsize, element)
        for lane, (straight, width, itemsize, _) in enumerate(layout.lane_table.tolist())
        for element in range(0 if straight else width)
    ]
    inputs = np.hstack([layout.fields.view(np.int64), np.array(elements, np.int64)])
    inputs = inputs[np.argsort(inputs[:, WORD], kind="stable")]
    return [np.searchsorted(inputs[:, WORD], np.arange(layout.field_words + 1)), inputs]


def _outputs(layout: Layout) -> list[NDArray[Any]]:
    """The `Output`s of rows.cu, the scalars first and sorted by word, and the `Field`s."""
    fields = layout.fields.view(np.int64)
    scalars = layout.slot_table[layout.slot_table[:, WIDTH] == 1]
    scalars = scalars[np.argsort(fields[scalars[:, START], WORD], kind="stable")]
    matrices = layout.slot_table[layout.matrix_slots]
    for matrix, index in zip(matrices, layout.matrix_slots, strict=True):
        if layout.slots[index].straight:
            size = matrix[WIDTH] * matrix[ITEMSIZE]
            unit = np.gcd(size, 8)
            matrix[[WIDTH, ITEMSIZE, START]] = size // unit, unit, matrix[START] // unit
    no_fields = np.zeros((len(matrices), fields.shape[1]), np.int64)
    return [np.block([[scalars, fields[scalars[:, START]]], [matrices, no_fields]]), fields]
