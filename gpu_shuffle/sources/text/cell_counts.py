"""Counting some columns' distinct cells during the pass that counts rows, which spares a vocabulary its own."""

from collections.abc import Sequence

import pyarrow as pa

from gpu_shuffle.backends.choice import host_backend
from gpu_shuffle.rows import from_arrow, to_arrow
from gpu_shuffle.sources.text.inference import TEXT


class CellCounts:
    """Threads may share it."""

    def __init__(self, names: Sequence[str]) -> None:
        self._counters = {name: host_backend().counter() for name in names}
        self._file: str | None = None
        self._seen: set[str] = set()

    def begin(self, file: str) -> None:
        if file == self._file:  # It is read again in another dialect, so these counts are of no use.
            self._counters = {}
        self._file = file

    def add(self, names: Sequence[str], columns: Sequence[pa.Array]) -> None:
        for name, cells in zip(names, columns, strict=True):
            if counter := self._counters.get(name):
                counter.add(from_arrow(cells))
                self._seen.add(name)

    def pop(self, name: str) -> tuple[pa.Array, pa.Array] | None:
        """The column's distinct cells and their counts, if the pass saw each of its cells once."""
        if name not in self._seen or name not in self._counters:
            return None
        cells, counts = self._counters.pop(name).total()
        return to_arrow(cells, TEXT), pa.array(counts)
