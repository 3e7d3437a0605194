"""Appending to thousands of buffers at once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu import scattering
from gpu_shuffle.storage.buffers import Bytes, SpillBuffer, SpillFile


class BucketWriter:
    """A kernel writes the slices, since Python would take longer over each than the system, and hold the GIL.

    A slice that needs new room, or whose write failed, is left to its buffer, which can make room or say why not.
    """

    def __init__(self, spill: SpillFile, buffers: Sequence[SpillBuffer]) -> None:
        self._spill, self._buffers = spill, buffers
        self._places = np.zeros((len(buffers), 3), np.int64)
        self._room_given = [0] * len(buffers)

    def append(self, data: Bytes, cuts: NDArray[np.int64]) -> None:
        """Add `data[cuts[i] : cuts[i + 1]]` to buffer i."""
        for index in scattering.write_slices(data, cuts, self._places, self._spill.descriptor):
            self._settle(index)
            self._buffers[index].append(data[cuts[index] : cuts[index + 1]])
            end = self._buffers[index].end()
            self._places[index], self._room_given[index] = end, end[scattering.ROOM]

    def finish(self) -> None:
        """Call before the buffers are read."""
        for index in range(len(self._buffers)):
            self._settle(index)

    def _settle(self, index: int) -> None:
        self._buffers[index].advance(self._room_given[index] - int(self._places[index, scattering.ROOM]))
        self._places[index], self._room_given[index] = 0, 0
