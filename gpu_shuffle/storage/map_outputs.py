"""What a map pass writes: rows sorted by bucket, in outputs of whole pages, each written once and in one piece.

An output starts with an int64 index of where each column of each bucket begins, and its own end. A bucket's part of an
output is a *segment*. Its columns are the rows' words; their uint32 places in the bucket; and each list's int64 lengths
and its values.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu import scattering
from gpu_shuffle.backends.cpu.jit import address
from gpu_shuffle.backends.cpu.spans import Indices
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.rows import Block, offsets_of
from gpu_shuffle.sharing.raw_files import PAGE, Bytes, RawFile, as_bytes, round_up
from gpu_shuffle.sharing.workspace import Address, Workspace
from gpu_shuffle.storage.tables import Table, as_items

_PLACES = 1


class KeyedBlock(NamedTuple):
    block: Block
    keys: Indices
    """For each row. Those that are `scattering.UNWANTED` are left out."""


def write_output(host: Backend, workspace: Workspace, parts: Sequence[KeyedBlock], bounds: Indices) -> Address:
    """Bucket i gets the rows whose keys are from `bounds[i]` up to the next."""
    count, located = len(bounds) - 1, [scattering.locate(keys, bounds) for _, keys in parts]
    sizes = np.zeros((count, 2 + 2 * len(parts[0].block.lists)), np.int64)
    for (block, _), (buckets, places) in zip(parts, located, strict=True):
        rows = scattering.count_items(buckets, count, None)
        for column, (items, offsets) in enumerate(_columns(block, places)):
            counts = rows if offsets is None else scattering.count_items(buckets, count, offsets)
            sizes[:, column] += counts * _item_bytes(items)
    index = offsets_of(sizes.ravel())
    index += index.nbytes
    output = host.slab(round_up(int(index[-1]), PAGE))
    output[: index.nbytes], output[index[-1] :] = as_bytes(index), 0
    cursors = np.ascontiguousarray(index[:-1].reshape(count, -1).T) + address(output)
    for (block, _), (buckets, places) in zip(parts, located, strict=True):
        for (items, offsets), own in zip(_columns(block, places), cursors, strict=True):
            scattering.scatter(items, offsets, buckets, own)
    found = workspace.allocate(len(output))
    workspace.extent(found).write(output)
    return found


def _columns(block: Block, places: NDArray[np.uint32]) -> Iterator[tuple[NDArray[Any], Indices | None]]:
    yield from ((block.words, None), (places, None))
    for values, offsets in block.lists:
        yield from ((np.diff(offsets), None), (values, offsets))


def _item_bytes(items: NDArray[Any]) -> int:
    return items.nbytes // max(1, len(items))


class MapOutputs:
    def __init__(self, table: Table, workspace: Workspace, addresses: Iterable[Address], index_bytes: int) -> None:
        """It holds up to `index_bytes` of their indexes, or one bucket's entries."""
        self._table, self._files, self._index_bytes = table, workspace.files, index_bytes
        self._numbers, self._starts, _ = np.fromiter(addresses, (np.int64, 3)).T

    def segments(self, buckets: range) -> Iterator["Segments"]:
        """Those of each bucket in turn."""
        columns = 2 + 2 * len(self._table.list_kinds)
        at_once = max(1, self._index_bytes // (8 * columns * len(self._starts)))
        for first in buckets[::at_once]:
            count = min(at_once, buckets.stop - first)
            entries = self._entries(columns * first, columns * count + 1)
            for bucket in range(count):
                bounds = entries[:, columns * bucket :][:, : columns + 1]
                filled = bounds[:, 0] < bounds[:, -1]
                yield Segments(self._table, self._files, self._numbers[filled], bounds[filled])

    def _entries(self, first: int, count: int) -> Indices:
        """Of each output's index, as offsets in its file."""
        entries = np.empty((len(self._starts), count), np.int64)
        spans = self._starts + 8 * first, np.full(len(entries), 8 * count), 8 * count * np.arange(len(entries))
        for file, (starts, sizes, places) in _by_file(self._files, self._numbers, spans):
            file.read_spans(starts, sizes, as_bytes(entries), places)
        entries += self._starts[:, None]
        return entries


@dataclass(frozen=True, eq=False)
class Segments:
    """Rows of one bucket."""

    table: Table
    files: Sequence[RawFile]
    numbers: Indices
    """Of each segment's file."""
    bounds: Indices
    """For each segment, where its columns start in its file, and where it ends."""

    @property
    def rows(self) -> int:
        return int((self.bounds[:, _PLACES + 1] - self.bounds[:, _PLACES]).sum()) // 4

    @property
    def nbytes(self) -> int:
        return int((self.bounds[:, -1] - self.bounds[:, 0]).sum())

    def cut(self, max_bytes: int) -> list["Segments"]:
        """In groups of about that size, or of one segment if that is more."""
        sizes = self.bounds[:, -1] - self.bounds[:, 0]
        groups = (np.cumsum(sizes) - sizes) // max(1, max_bytes - int(sizes.mean()))
        cuts = np.flatnonzero(np.diff(groups)) + 1
        pairs = zip(np.split(self.numbers, cuts), np.split(self.bounds, cuts), strict=True)
        return [replace(self, numbers=numbers, bounds=bounds) for numbers, bounds in pairs]

    def read_ahead(self) -> None:
        spans = self.bounds[:, 0], self.bounds[:, -1] - self.bounds[:, 0]
        for file, (starts, sizes) in _by_file(self.files, self.numbers, spans):
            file.read_ahead(starts, sizes)

    def read(self, backend: Backend) -> tuple[Block, Any]:
        """The rows on the device, and their uint32 places. Call it inside `background()`."""
        words, places, *lists = self._columns(backend)
        table = self.table
        arrays: list[NDArray[Any]] = [words.view(np.uint64).reshape(self.rows, table.layout.words)]
        for kind, lengths, values in zip(table.list_kinds, lists[::2], lists[1::2], strict=True):
            offsets = offsets_of(lengths.view(np.int64))
            arrays += [as_items(values, kind, int(offsets[-1])), offsets]
        *uploaded, places = backend.upload_all([*arrays, places.view(np.uint32)])
        return Block.from_arrays(table.layout, uploaded, table.warnings), places

    def _columns(self, backend: Backend) -> list[Bytes]:
        sizes = np.diff(self.bounds)
        ends = np.cumsum(sizes, axis=0)
        columns = list(map(backend.host_empty, ends[-1].tolist()))
        for file, (bounds, places) in _by_file(self.files, self.numbers, (self.bounds, ends - sizes)):
            file.read_columns(bounds, columns, places)
        return columns


def _by_file(
    files: Sequence[RawFile], numbers: Indices, arrays: Sequence[Indices]
) -> Iterator[tuple[RawFile, list[Indices]]]:
    for number, file in enumerate(files):
        if (own := numbers == number).any():
            yield file, [array[own] for array in arrays]
