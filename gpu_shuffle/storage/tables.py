"""All the packed rows in source order, in buffers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpu_shuffle.backends.blocks import write_words
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.columns.base import ListKind
from gpu_shuffle.common import dtypes
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.rows import Block, DeferredWarning, Layout
from gpu_shuffle.rows.layout import common_layout
from gpu_shuffle.storage.buffers import AppendBuffer, as_bytes
from gpu_shuffle.storage.loading import Load


class ListBuffers(NamedTuple):
    kind: ListKind
    offsets: AppendBuffer
    values: AppendBuffer

    @property
    def item_bytes(self) -> int:
        return dtypes.carrier(self.kind.dtype).itemsize * math.prod(self.kind.shape)


def read_array(
    backend: Backend, buffer: AppendBuffer, dtype: DTypeLike, shape: Sequence[int], first: int = 0
) -> NDArray[Any]:
    """A host array of `shape`, from row `first` of the buffer on."""
    row_bytes = np.dtype(dtype).itemsize * math.prod(shape[1:])
    data = backend.host_empty(shape[0] * row_bytes)
    buffer.read_into(data, first * row_bytes)
    return data.view(dtype).reshape(shape)


@dataclass(frozen=True)
class StoredTable:
    layout: Layout
    num_rows: int
    words: AppendBuffer
    lists: Sequence[ListBuffers]
    warnings: frozenset[DeferredWarning]

    @property
    def nbytes(self) -> int:
        return self.words.size + sum(part.offsets.size + part.values.size for part in self.lists)

    def lengths(self, index: int) -> NDArray[np.int64]:
        offsets = np.empty(self.num_rows + 1, np.int64)  # Not from the back end, whose pools would keep it.
        self.lists[index].offsets.read_into(as_bytes(offsets))
        return np.diff(offsets)

    def blocks(self, backend: Backend, max_rows: int, max_list_bytes: int) -> Iterator[Block]:
        """Every row, on the device, in blocks of at least one row. Call `next` inside `background()`."""
        first = 0
        while first < self.num_rows:
            rows = min(max_rows, self.num_rows - first)
            offsets = [read_array(backend, part.offsets, np.int64, [rows + 1], first) for part in self.lists]
            if self.lists:
                sizes = sum((ends - ends[0]) * part.item_bytes for part, ends in zip(self.lists, offsets, strict=True))
                rows = max(1, int(np.searchsorted(sizes, max_list_bytes, side="right")) - 1)
            yield self._block(backend, first, rows, offsets)
            first += rows

    def _block(self, backend: Backend, first: int, rows: int, offsets: Sequence[NDArray[np.int64]]) -> Block:
        arrays = [read_array(backend, self.words, np.uint64, [rows, self.layout.words], first)]
        for (kind, _, values), ends in zip(self.lists, offsets, strict=True):
            shape = [int(ends[rows] - ends[0]), *kind.shape]
            arrays += [read_array(backend, values, dtypes.carrier(kind.dtype), shape, int(ends[0]))]
            arrays += [ends[: rows + 1] - ends[0]]
        return Block.from_arrays(self.layout, backend.upload_all(arrays), self.warnings)


def store_table(load: Load, stop: Stop, limit: int, new_buffer: Callable[[str, int], AppendBuffer]) -> StoredTable:
    """`new_buffer` takes a name and the bytes expected."""
    backend, num_rows = load.backend, load.scan.num_rows
    words = new_buffer("words", num_rows * load.encoder.guess.row_bytes)
    lists = [
        ListBuffers(kind, new_buffer(f"offsets-{i}", 8 * (num_rows + 1)), new_buffer(f"values-{i}", 0))
        for i, kind in enumerate(load.encoder.list_kinds)
    ]
    for part in lists:
        part.offsets.append(as_bytes(np.zeros(1, np.int64)))
    written: list[tuple[Layout, int]] = []
    warnings: frozenset[DeferredWarning] = frozenset()
    with closing(load.blocks(stop, limit)) as blocks:
        for block in blocks:
            with backend.background():
                words.append(as_bytes(backend.download(block.words)))
                for part, (values, offsets) in zip(lists, block.lists, strict=True):
                    part.offsets.append(as_bytes(backend.download(offsets)[1:] + part.values.size // part.item_bytes))
                    part.values.append(as_bytes(backend.download(values)))
            written.append((block.layout, len(block)))
            warnings |= block.warnings
            del block
    layout = common_layout(own for own, _ in written)
    if any(own != layout for own, _ in written):
        uneven, words = words, new_buffer("common-words", num_rows * layout.row_bytes)
        for data in _in_layout(backend, uneven, written, layout):
            stop.check()
            words.append(as_bytes(data))
        uneven.discard()
    return StoredTable(layout, num_rows, words, lists, warnings)


def _in_layout(
    backend: Backend, buffer: AppendBuffer, written: Sequence[tuple[Layout, int]], layout: Layout
) -> Iterator[NDArray[np.uint64]]:
    """Blocks that were packed by ranges of their own, rewritten one at a time."""
    first_word = 0
    for own, rows in written:
        stored = read_array(backend, buffer, np.uint64, [rows * own.words], first_word).reshape(rows, own.words)
        first_word += stored.size
        with backend.background():
            words = backend.empty((rows, layout.words), np.uint64)
            write_words(backend, Block(own, backend.upload(stored)), layout, words)
            rewritten = backend.download(words)
        yield rewritten
