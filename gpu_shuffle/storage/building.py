"""Building a table with whichever other processes of the machine want it, so that each fragment is decoded once.

The fragments are cut into parts, and each part is two tasks. The first decodes it. Words in the guessed layout go
straight to their place; lists, whose places depend on all earlier rows, and words in other layouts are staged. When all
are decoded the layout and the lists' sizes are known, and the second task moves what is not yet in place.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import write_words
from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.rows import Block, DeferredWarning, Layout, offsets_of
from gpu_shuffle.rows.layout import common_layout, layout_from_json
from gpu_shuffle.sharing.raw_files import PAGE, Extent, RawFile, round_up
from gpu_shuffle.sharing.workspace import Address, Terms, Workspace
from gpu_shuffle.storage.loading import Limit, Load
from gpu_shuffle.storage.tables import ListExtents, StoredTable, item_bytes, read_array

SPARE_TASK = 0
"""For the caller's own use."""
_PLACE_WORDS, _PLACE_REST, _FIRST_PART = 1, 2, 3

# Decoded bytes. A part should be worth its claim, and a GPU decodes fastest many row groups at a time.
_CPU_PART_BYTES, _GPU_PART_BYTES = 32 << 20, 1 << 30
_CPU_PARTS, _GPU_PARTS = 64, 2  # For each rank, at least, so that they end together.


def extent_names(lists: int) -> list[str]:
    """Of the words in one layout or, if they had to be rewritten, in the other; and of the lists."""
    return ["words", "common-words", *(f"{name}-{i}" for i in range(lists) for name in ("offsets", "values"))]


def key_of(load: Load) -> str | None:
    """Processes build together only if they have the same rows, in the same fragments, and guess the same layout."""
    fragments = [fragment.num_rows for fragment in load.scan.fragments]
    return load.key and digest(load.key, fragments, load.encoder.guess.ranges)


def terms_of(load: Load) -> Terms:
    """The first fragment of each part, and the end."""
    most, least = (_CPU_PART_BYTES, _CPU_PARTS) if load.backend.device == "cpu" else (_GPU_PART_BYTES, _GPU_PARTS)
    starts = offsets_of([fragment.num_rows for fragment in load.scan.fragments])
    rows = min(most / max(1.0, load.encoder.unpacked_row_bytes), int(starts[-1]) / (least * load.sharers))
    bounds = [*np.flatnonzero(np.diff(starts[:-1] // max(1, int(rows)), prepend=-1)).tolist(), len(starts) - 1]
    return Terms(_FIRST_PART + 2 * (len(bounds) - 1), bounds)


class _Stored(NamedTuple):
    """A decoded block, as JSON values."""

    rows: int
    ranges: Any
    """None if its words are in the guessed layout, and in place."""
    items: Sequence[int]
    """In each list."""
    staged: Address | None
    """Any words, then each list's offsets and values."""


@dataclass
class TableBuilder:
    load: Load
    workspace: Workspace
    stop: Stop
    limit: Limit
    files: Mapping[str, RawFile] | None = None
    """One for each of `extent_names`. Without them the table lies in the workspace."""

    def build(self) -> StoredTable:
        board, encoder, parts = self.workspace.board, self.load.encoder, len(self._fragments)
        guessed = self._extents(_PLACE_WORDS, {"words": self._words_bytes(encoder.guess) * encoder.guess_is_complete})
        with self.load.progress() as advance:
            decoding = range(_FIRST_PART, _FIRST_PART + parts)
            board.complete(decoding, lambda tasks: self._decode(tasks, guessed["words"], advance), self.stop)
        layout, uniform, items, warnings = self._summary()
        rewritten = not uniform or (encoder.guess_is_complete and layout != encoder.guess)
        words = "common-words" if rewritten else "words"
        sizes = {} if layout == encoder.guess else {words: self._words_bytes(layout)}
        for i, kind in enumerate(encoder.list_kinds):
            sizes |= {f"offsets-{i}": 8 * (self._rows[-1] + 1), f"values-{i}": int(items[-1, i]) * item_bytes(kind)}
        extents = guessed | self._extents(_PLACE_REST, sizes, [guessed["words"]] if rewritten else [])
        lists = [
            ListExtents(kind, *(extents[f"{name}-{i}"] for name in ("values", "offsets")))
            for i, kind in enumerate(encoder.list_kinds)
        ]
        table = StoredTable(layout, self._rows[-1], extents[words], lists, warnings)
        if sizes:
            moving = range(decoding.stop, decoding.stop + parts)
            board.complete(moving, lambda tasks: self._move(tasks, moving, guessed["words"], table, items), self.stop)
        return table

    @cached_property
    def _fragments(self) -> list[range]:
        return [range(*ends) for ends in pairwise(self.workspace.terms)]

    @cached_property
    def _rows(self) -> list[int]:
        """The first of each part, and the end."""
        starts = offsets_of([fragment.num_rows for fragment in self.load.scan.fragments])
        return list(starts[self.workspace.terms].tolist())

    def _words_bytes(self, layout: Layout) -> int:
        return self._rows[-1] * layout.row_bytes

    def _extents(self, task: int, sizes: Mapping[str, int], replaced: Sequence[Extent] = ()) -> dict[str, Extent]:
        if self.files is not None:
            for name, size in sizes.items():
                self.files[name].grow_to(size)
            return {name: Extent(self.files[name], 0, size) for name, size in sizes.items()}

        def allocate() -> dict[str, Address]:
            for extent in replaced:
                self.workspace.write_off(extent)
            return {name: self.workspace.allocate(size) for name, size in sizes.items()}

        found = self.workspace.board.once(task, allocate, self.stop)
        return {name: self.workspace.extent(address) for name, address in found.items()}

    def _decode(self, tasks: Iterator[int], words: Extent, advance: Callable[[int], None]) -> None:
        claimed: deque[int] = deque()

        def fragments() -> Iterator[range]:
            for task in tasks:
                claimed.append(task - _FIRST_PART)
                yield self._fragments[claimed[-1]]

        row_bytes, done, stored, warnings = self.load.encoder.guess.row_bytes, 0, [], set[DeferredWarning]()
        with closing(self.load.blocks(self.stop, self.limit, parts=fragments())) as blocks:
            for block in blocks:
                first, stop = self._rows[claimed[0] : claimed[0] + 2]
                if not done:
                    words.expect_writes(first * row_bytes, stop * row_bytes)
                stored.append(self._store(block, words, (first + done) * row_bytes))
                done, warnings = done + len(block), warnings | block.warnings
                del block
                advance(first + done)
                if first + done == stop:
                    self.workspace.board.finish(_FIRST_PART + claimed.popleft(), [stored, sorted(warnings)])
                    done, stored, warnings = 0, [], set()

    def _store(self, block: Block, words: Extent, offset: int) -> _Stored:
        backend, in_place = self.load.backend, block.layout == self.load.encoder.guess
        with backend.background():
            arrays = [backend.download(block.words)]
            arrays += [backend.download(array) for values, offsets in block.lists for array in (offsets, values)]
        if in_place:
            words.write(arrays.pop(0), offset)
        staged = None
        if arrays:
            starts = offsets_of([array.nbytes for array in arrays]).tolist()
            staged = self.workspace.allocate(round_up(starts[-1], PAGE), briefly=True)
            for array, start in zip(arrays, starts, strict=False):
                self.workspace.extent(staged).write(array, start)
        items = [len(values) for values, _ in block.lists]
        return _Stored(len(block), None if in_place else block.layout.ranges, items, staged)

    def _stored(self, part: int) -> tuple[list[_Stored], list[DeferredWarning]]:
        blocks, warnings = self.workspace.board.result(_FIRST_PART + part)
        return list(map(_Stored._make, blocks)), list(map(DeferredWarning._make, warnings))

    def _layout_of(self, block: _Stored) -> Layout:
        guess = self.load.encoder.guess
        return guess if block.ranges is None else layout_from_json(guess.slots, block.ranges)

    def _summary(self) -> tuple[Layout, bool, NDArray[np.int64], frozenset[DeferredWarning]]:
        """The layout; whether every block has it; each list's items before each part, and in all; the warnings."""
        items = np.zeros((len(self._rows), len(self.load.encoder.list_kinds)), np.int64)
        layout, uniform, warnings = None, True, set[DeferredWarning]()
        for part in range(len(self._fragments)):
            blocks, own_warnings = self._stored(part)
            warnings.update(own_warnings)
            items[part + 1] = items[part] + np.sum([block.items for block in blocks], axis=0, dtype=np.int64)
            for own in map(self._layout_of, blocks):
                uniform &= layout in (None, own)
                layout = own if layout in (None, own) else common_layout([layout or own, own])
        assert layout is not None
        return layout, uniform, items, frozenset(warnings)

    def _move(
        self, tasks: Iterator[int], moving: range, guessed: Extent, table: StoredTable, items: NDArray[np.int64]
    ) -> None:
        guess = self.load.encoder.guess
        for task in tasks:
            part = moving.index(task)
            (first, stop), before, blocks = self._rows[part : part + 2], items[part].copy(), self._stored(part)[0]
            if table.layout != guess:
                table.words.expect_writes(first * table.layout.row_bytes, stop * table.layout.row_bytes)
            for (kind, values, offsets), ends in zip(table.lists, items[part : part + 2].T.tolist(), strict=True):
                offsets.expect_writes(8 * first, 8 * stop)
                values.expect_writes(*(end * item_bytes(kind) for end in ends))
            row = first
            for block in blocks:
                self.stop.check()
                self._move_block(block, row, before, guessed, table)
                row, before = row + block.rows, before + np.array(block.items, np.int64)
            self.workspace.board.finish(task)
            # Only now, since whoever took an unfinished task over would need them.
            for staged in (self.workspace.extent(block.staged) for block in blocks if block.staged):
                staged.discard(0, staged.size)
            if table.layout != guess and guessed.size:
                guessed.discard(first * guess.row_bytes, stop * guess.row_bytes)

    def _move_block(
        self, block: _Stored, row: int, items_before: NDArray[np.int64], guessed: Extent, table: StoredTable
    ) -> None:
        host, own, read = self.load.host, self._layout_of(block), 0

        def staged(nbytes: int) -> NDArray[np.uint8]:
            nonlocal read
            assert block.staged is not None
            read += nbytes
            return read_array(host, self.workspace.extent(block.staged), np.uint8, [nbytes], read - nbytes)

        if table.layout != self.load.encoder.guess:
            if block.ranges is None:
                stored = read_array(host, guessed, np.uint64, [block.rows, own.words], row)
            else:
                stored = staged(block.rows * own.row_bytes).view(np.uint64).reshape(block.rows, own.words)
            words = host.empty((block.rows, table.layout.words), np.uint64)
            write_words(host, Block(own, stored), table.layout, words)
            table.words.write(words, row * table.layout.row_bytes)
        for (kind, values, offsets), count, before in zip(table.lists, block.items, items_before.tolist(), strict=True):
            offsets.write(staged(8 * (block.rows + 1)).view(np.int64) + before, 8 * row)
            values.write(staged(count * item_bytes(kind)), before * item_bytes(kind))
