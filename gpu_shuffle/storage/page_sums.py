"""A checksum for each page of a cache entry, so that the first rows can be verified without reading the rest.

The file starts with a stamp of the files' sizes and whole checksums, which must be the manifest's. Then come each
file's sums in turn: little-endian XXH64, plus the sum's own offset, so that one which has moved does not match.
"""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.lists import copy_lists
from gpu_shuffle.backends.cpu.spans import Indices
from gpu_shuffle.backends.cpu.values import hash_items
from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.folders import writing_to
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.rows import Vector, offsets_of
from gpu_shuffle.sharing.raw_files import Bytes, Extent, Folder, RawFile, as_bytes

PAGE = 4096  # Part of the format, whatever the machine's own.
_STAMP_BYTES = 32
_AT_ONCE = 128


class DamagedError(ValueError):
    pass


class CheckedExtent(Extent):
    """Each page is verified before it is first used."""

    def __init__(self, unchecked: Extent, sums: Extent) -> None:
        super().__init__(unchecked.file, 0, unchecked.size)
        self._sums = sums
        # A bit for each page. Threads that race can only lose one, and the page is then verified again.
        self._passed = np.zeros(_pages(self.size) // 8 + 1, np.uint8)
        self._passed_before = 0

    @property
    def verified(self) -> bool:
        return self._passed_before >= _pages(self.size)

    def verify(self, starts: Indices, sizes: Indices) -> None:
        if not self.verified:
            deque(self._verified_groups(self._unverified_pages(starts, sizes)), maxlen=0)
            if len(starts) == 1 and sizes[0] and starts[0] // PAGE <= self._passed_before:  # Read from the front.
                self._passed_before = max(self._passed_before, _pages(int(starts[0] + sizes[0])))

    def read_spans(self, starts: Indices, sizes: Indices, target: Bytes) -> None:
        """Most spans are copied from their pages as those are verified, and so are not read twice."""
        if self.verified or not len(pages := self._unverified_pages(starts, sizes)):
            super().read_spans(starts, sizes, target)
            return
        firsts, lasts = starts // PAGE, (starts + sizes - 1) // PAGE
        found, ends = np.searchsorted(pages, firsts), np.searchsorted(pages, lasts, side="right")
        whole = (sizes > 0) & (ends - found == lasts + 1 - firsts) & (found // _AT_ONCE == (ends - 1) // _AT_ONCE)
        copied, places = np.flatnonzero(whole)[np.argsort(found[whole])], offsets_of(sizes)[:-1]
        cuts = np.searchsorted(found[copied], np.arange(0, len(pages) + _AT_ONCE, _AT_ONCE)).tolist()
        sources = (found % _AT_ONCE * PAGE + starts % PAGE)[copied]
        offsets, targets = offsets_of(sizes[copied]), places[copied]
        for data, (first, stop) in zip(self._verified_groups(pages), pairwise(cuts), strict=True):
            copy_lists(data, sources[first:stop], offsets[first:], stop - first, target, targets[first:])
        self.file.read_spans(starts[~whole], sizes[~whole], target, places[~whole])

    def _unverified_pages(self, starts: Indices, sizes: Indices) -> Indices:
        """Ascending."""
        firsts = starts // PAGE
        counts = np.where(sizes > 0, (starts + sizes - 1) // PAGE + 1 - firsts, 0)
        before = offsets_of(counts)
        pages = np.repeat(firsts - before[:-1], counts) + np.arange(before[-1])
        pages = np.sort(pages[(self._passed[pages >> 3] >> (pages & 7)) & 1 == 0])
        return pages[np.diff(pages, prepend=-1) > 0]

    def _verified_groups(self, pages: Indices) -> Iterator[Bytes]:
        """The pages' bytes, `_AT_ONCE` at a time."""
        sizes, expected = np.minimum(PAGE, self.size - PAGE * pages), np.empty(len(pages), np.uint64)
        self.read_ahead(PAGE * pages, sizes)
        self._sums.read_spans(8 * pages, np.full(len(pages), 8), as_bytes(expected))
        data = np.empty(_AT_ONCE * PAGE, np.uint8)
        for some in (slice(first, first + _AT_ONCE) for first in range(0, len(pages), _AT_ONCE)):
            offsets = offsets_of(sizes[some])
            self.file.read_spans(PAGE * pages[some], sizes[some], data, offsets[:-1])
            if (wrong := _sums(data, offsets, self._sums.start + 8 * pages[some]) != expected[some]).any():
                raise DamagedError(f"page {pages[some][wrong][0]} of a file does not match its checksum")
            yield data
        np.bitwise_or.at(self._passed, pages >> 3, (1 << (pages & 7)).astype(np.uint8))


@dataclass(frozen=True)
class PageSums:
    path: Path
    files: Sequence[Extent]

    def checked(self, checksums: Sequence[str]) -> list[Extent] | None:
        """The files, verified as they are read; or None if there are no sums for files with these checksums."""
        with suppress(OSError):
            sums, starts = RawFile(os.open(self.path, os.O_RDONLY), self._folder), self._starts
            whole = os.fstat(sums.descriptor).st_size == starts[-1]
            if whole and os.pread(sums.descriptor, _STAMP_BYTES, 0) == self._stamp(checksums):
                pairs = zip(self.files, starts, strict=False)
                return [CheckedExtent(one, Extent(sums, start, 8 * _pages(one.size))) for one, start in pairs]
        return None

    def write(self, stop: Stop) -> list[str]:
        """Read the files through. Gives each one's `caching.checksum`."""
        with writing_to(*self._folder):
            self.path.unlink(missing_ok=True)  # Whoever has the old sums open goes on trusting them.
            sums = RawFile(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666), self._folder)
        with closing(sums):
            checksums = [_write_sums(one, sums, at, stop) for one, at in zip(self.files, self._starts, strict=False)]
            sums.write(np.frombuffer(self._stamp(checksums), np.uint8), 0)
        return checksums

    @property
    def _folder(self) -> Folder:
        return Folder(self.path.parent, "cache_dir")

    @property
    def _starts(self) -> list[int]:
        return list((_STAMP_BYTES + offsets_of([8 * _pages(one.size) for one in self.files])).tolist())

    def _stamp(self, checksums: Sequence[str]) -> bytes:
        return digest(checksums, [one.size for one in self.files]).encode()


def _write_sums(extent: Extent, sums: RawFile, start: int, stop: Stop) -> str:
    whole, room = xxhash.xxh3_128(), np.empty(2 * _AT_ONCE * PAGE, np.uint8)
    for first in range(0, extent.size, len(room)):
        stop.check()
        extent.read_into(data := room[: extent.size - first], first)
        whole.update(data.data)
        pages = np.arange(_pages(len(data)) + 1)
        places = start + 8 * (first // PAGE + pages[:-1])
        sums.write(as_bytes(_sums(data, np.minimum(len(data), PAGE * pages), places)), int(places[0]))
    return whole.hexdigest()


def _sums(data: Bytes, offsets: Indices, places: Indices) -> NDArray[np.uint64]:
    pages = Vector(len(places), offsets=offsets, children=(Vector(len(data), values=data),))
    return hash_items(pages) + places.view(np.uint64)


def _pages(nbytes: int) -> int:
    return -(-nbytes // PAGE)
