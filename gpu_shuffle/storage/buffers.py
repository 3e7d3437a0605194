"""Append-only runs of bytes, in host memory or in files."""

import os
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.memory import allocate
from gpu_shuffle.common.folders import writing_to

Bytes: TypeAlias = NDArray[np.uint8]

_MAX_GROWTH = 64 << 20


def as_bytes(array: NDArray[Any]) -> Bytes:
    return array.reshape(-1).view(np.uint8)


class AppendBuffer(ABC):
    """One thread appends; when it has finished, any may read."""

    size = 0

    @abstractmethod
    def append(self, data: Bytes) -> None: ...

    @abstractmethod
    def read_into(self, target: Bytes, offset: int = 0) -> None: ...

    def discard(self) -> None:  # noqa: B027 - Space that is not given back here goes with its owner.
        """It will not be read again."""


class RawFile:
    """A descriptor that is closed when nothing refers to it, if not before."""

    def __init__(self, descriptor: int, where: Path, setting: str) -> None:
        self.descriptor, self._where, self._setting = descriptor, where, setting
        self._finalizer = weakref.finalize(self, os.close, descriptor)
        self._finalizer.atexit = False  # Threads may still be using it.

    def close(self) -> None:
        self.descriptor = -1  # The number may be given to another file.
        self._finalizer()

    def write(self, data: Bytes, offset: int) -> None:
        done = 0
        with writing_to(self._where, self._setting):
            while done < len(data):
                done += os.pwrite(self.descriptor, data[done:].data, offset + done)

    def read_into(self, target: Bytes, offset: int) -> None:
        done = 0
        while done < len(target):
            count = os.preadv(self.descriptor, [target[done:].data], offset + done)
            if not count:
                raise OSError(f"A file in {self._where} was cut short while in use. Make the loader again.")
            done += count


class SpillFile:
    """Room for any number of buffers: host memory up to an allowance, then a single file.

    The file never has a name, so no other user can open it, and it goes when the process does.
    """

    def __init__(self, folder: Path, allowance: int, spilled: Callable[[int], None]) -> None:
        self._folder, self._allowance, self.spilled = folder, allowance, spilled
        self.held = 0
        self._file: RawFile | None = None
        self._file_end = 0
        self._lock = threading.Lock()

    def buffer(self, expected_bytes: int) -> "SpillBuffer":
        return SpillBuffer(self, expected_bytes)

    def descriptor(self) -> int:
        return -1 if self._file is None else self._file.descriptor

    def rewind(self) -> None:
        """Start again, once no buffer is in use. Writing over cached pages costs less than making new ones."""
        self.held = self._file_end = 0

    def close(self) -> None:
        """Give back the disk space now, whoever still refers to it."""
        if self._file is not None:
            self._file.close()

    def reserve(self, nbytes: int) -> Bytes | tuple[RawFile, int]:
        """Memory, or a file and an offset in it."""
        with self._lock:
            if self.held + nbytes <= self._allowance:
                self.held += nbytes
                return allocate(nbytes)
            if self._file is None:
                with writing_to(self._folder, "spill_dir"), tempfile.TemporaryFile(dir=self._folder) as file:
                    self._file = RawFile(os.dup(file.fileno()), self._folder, "spill_dir")
            self._file_end += nbytes
            return self._file, self._file_end - nbytes


class SpillFiles:
    """Makes spill files, and reuses those whose rows are no longer needed."""

    def __init__(self, folder: Path, allowance: int) -> None:
        self.folder, self._allowance, self.spilled = folder, allowance, 0
        self._spare: deque[SpillFile] = deque(maxlen=1)
        self._live: weakref.WeakSet[SpillFile] = weakref.WeakSet()

    @property
    def held(self) -> int:
        return sum(spill.held for spill in list(self._live))

    @contextmanager
    def take(self) -> Iterator[SpillFile]:
        """A spill file, which is closed if the block fails."""
        try:
            spill = self._spare.pop()
        except IndexError:
            spill = SpillFile(self.folder, self._allowance, self._count)
            self._live.add(spill)
        try:
            yield spill
        except BaseException:
            spill.close()
            raise

    def give_back(self, spill: SpillFile) -> None:
        spill.rewind()
        self._spare.append(spill)

    def close(self) -> None:
        """An exception's traceback can keep a spill file alive, and must not keep its disk space too."""
        self._spare = deque(maxlen=0)
        for spill in list(self._live):
            spill.close()
            spill.rewind()

    def _count(self, nbytes: int) -> None:
        self.spilled += nbytes


class SpillBuffer(AppendBuffer):
    def __init__(self, spill: SpillFile, expected_bytes: int) -> None:
        self._spill, self._expected = spill, expected_bytes
        self._extents: list[Bytes | tuple[RawFile, int]] = []
        self._starts = [0]

    def append(self, data: Bytes) -> None:
        while (missing := self.size + len(data) - self._starts[-1]) > 0:
            wanted = self._expected - self._starts[-1]
            nbytes = min(_MAX_GROWTH, max(missing, wanted if wanted > 0 else self.size // 4))
            self._extents.append(self._spill.reserve(nbytes))
            self._starts.append(self._starts[-1] + nbytes)
        for extent, offset, part in self._parts(data, self.size):
            if isinstance(extent, tuple):
                extent[0].write(part, extent[1] + offset)
                self._spill.spilled(len(part))
            else:
                extent[offset : offset + len(part)] = part
        self.size += len(data)

    def read_into(self, target: Bytes, offset: int = 0) -> None:
        for extent, start, part in self._parts(target, offset):
            if isinstance(extent, tuple):
                extent[0].read_into(part, extent[1] + start)
            else:
                part[:] = extent[start : start + len(part)]

    def end(self) -> tuple[bool, int, int]:
        """After an append: whether the next byte goes to the spill's file, its offset or address, and the room left."""
        extent, used, room = self._extents[-1], self.size - self._starts[-2], self._starts[-1] - self.size
        return (True, extent[1] + used, room) if isinstance(extent, tuple) else (False, extent.ctypes.data + used, room)

    def advance(self, nbytes: int) -> None:
        """That many bytes have been written at `end()`."""
        self.size += nbytes
        if nbytes and isinstance(self._extents[-1], tuple):
            self._spill.spilled(nbytes)

    def discard(self) -> None:
        self._spill.held -= sum(len(extent) for extent in self._extents if not isinstance(extent, tuple))
        self._extents = []

    def _parts(self, data: Bytes, offset: int) -> Iterator[tuple[Bytes | tuple[RawFile, int], int, Bytes]]:
        """`data`, laid from `offset` on and cut where extents end."""
        index, done = bisect_right(self._starts, offset) - 1, 0
        while done < len(data):
            count = min(len(data) - done, self._starts[index + 1] - offset - done)
            yield self._extents[index], offset + done - self._starts[index], data[done : done + count]
            index, done = index + 1, done + count


class FileBuffer(AppendBuffer):
    """A named file of the cache."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.path = path
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL if create else os.O_RDONLY
        self.file = RawFile(os.open(path, flags, 0o666), path.parent.parent, "cache_dir")
        self.size = os.fstat(self.file.descriptor).st_size

    def append(self, data: Bytes) -> None:
        self.file.write(data, self.size)
        self.size += len(data)

    def read_into(self, target: Bytes, offset: int = 0) -> None:
        self.file.read_into(target, offset)

    def discard(self) -> None:
        self.path.unlink()
