"""Appending to thousands of tapes at once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu import pieces
from gpu_shuffle.engines.storage.tapes import Bytes, Spool, SpooledTape


class Fan:
    """A kernel writes the pieces, since Python would take longer over each than the system, and hold the GIL.

    A piece that needs new room, or whose write failed, is left to its tape, which can make room or say why not.
    """

    def __init__(self, spool: Spool, tapes: Sequence[SpooledTape]) -> None:
        self._spool, self._tapes = spool, tapes
        self._places = np.zeros((len(tapes), 3), np.int64)
        self._room_given = [0] * len(tapes)

    def append(self, data: Bytes, cuts: NDArray[np.int64]) -> None:
        """Add `data[cuts[i] : cuts[i + 1]]` to tape i."""
        for index in pieces.write_pieces(data, cuts, self._places, self._spool.descriptor):
            self._settle(index)
            self._tapes[index].append(data[cuts[index] : cuts[index + 1]])
            end = self._tapes[index].end()
            self._places[index], self._room_given[index] = end, end[pieces.ROOM]

    def finish(self) -> None:
        """Call before the tapes are read."""
        for index in range(len(self._tapes)):
            self._settle(index)

    def _settle(self, index: int) -> None:
        self._tapes[index].advance(self._room_given[index] - int(self._places[index, pieces.ROOM]))
        self._places[index], self._room_given[index] = 0, 0
