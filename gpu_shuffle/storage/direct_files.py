"""Long reads and writes that bypass the page cache.

For data far larger than memory the cache never hits, and filling it costs more CPU than dealing the rows.
"""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from gpu_shuffle.backends.cpu.memory import allocate
from gpu_shuffle.backends.cpu.spans import Indices
from gpu_shuffle.sharing.raw_files import PAGE, Bytes, RawFile, round_up

_LONG_BYTES = 64 << 10  # Shorter spans go through the cache, where the disk can start on many at once.
_BUFFER_BYTES = 4 << 20

_thread = threading.local()


class DirectFile(RawFile):
    """Another way into a file that is open already."""

    def __init__(self, cached: RawFile, direct: int) -> None:
        super().__init__(os.dup(cached.descriptor), cached.folder)
        self._direct = RawFile(direct, cached.folder)

    @classmethod
    def of(cls, file: RawFile, flags: int) -> RawFile:
        """`file` itself if it is in memory or direct already, or the system cannot."""
        if file.folder and not isinstance(file, cls) and hasattr(os, "O_DIRECT"):
            with suppress(OSError):
                return cls(file, os.open(f"/proc/self/fd/{file.descriptor}", flags | os.O_DIRECT))
        return file

    def close(self) -> None:
        super().close()
        self._direct.close()

    def write(self, data: Bytes, offset: int) -> None:
        if (data.ctypes.data | len(data) | offset) % PAGE:
            super().write(data, offset)
        else:
            self._direct.write(data, offset)

    def read_into(self, target: Bytes, offset: int) -> None:
        if len(target) < _LONG_BYTES:
            super().read_into(target, offset)
        else:
            self._read_parts([target], offset)

    def read_columns(self, bounds: Indices, targets: Sequence[Bytes], places: Indices) -> None:
        if not _are_long(bounds[:, -1] - bounds[:, 0]):
            super().read_columns(bounds, targets, places)
            return
        for start, sizes, own in zip(bounds[:, 0].tolist(), np.diff(bounds).tolist(), places.tolist(), strict=True):
            self._read_parts([one[at : at + size] for one, at, size in zip(targets, own, sizes, strict=True)], start)

    def read_ahead(self, starts: Indices, sizes: Indices) -> None:
        if not _are_long(sizes):
            super().read_ahead(starts, sizes)

    def _read_parts(self, parts: Sequence[Bytes], offset: int) -> None:
        """Consecutive bytes, through a buffer, since only whole pages can be read."""
        if not hasattr(_thread, "buffer"):
            _thread.buffer = allocate(_BUFFER_BYTES)
        end, unused = offset + sum(map(len, parts)), _thread.buffer[:0]
        for part in parts:
            left = part
            while len(left):
                if not len(unused):
                    first = offset // PAGE * PAGE
                    pages = _thread.buffer[: round_up(end, PAGE) - first]
                    unused = pages[offset - first : os.preadv(self._direct.descriptor, [pages.data], first)]
                    if not len(unused):
                        super().read_into(left, offset)  # It says that the file was cut short.
                        unused = left
                count = min(len(left), len(unused))
                left[:count] = unused[:count]
                left, unused, offset = left[count:], unused[count:], offset + count


def _are_long(sizes: Indices) -> bool:
    return bool(sizes.sum() >= _LONG_BYTES * len(sizes))
