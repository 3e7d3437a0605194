"""An epoch as a function from position to source row."""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.permutation import Permutation
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.backends.vectors import Array
from gpu_shuffle.orders.indexes import PLACE_BITS, PLACE_MASK, sorted_pairs
from gpu_shuffle.orders.schedule import Geometry, Schedule, dealt_schedule, even_schedule


class Plan(ABC):
    """All that an engine knows of an order. Plans are immutable, thread-safe and picklable."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The epoch's positions."""

    @abstractmethod
    def rows_at(self, backend: Backend, positions: Array) -> Array:
        """The source row of each position. It may overwrite `positions`."""

    @abstractmethod
    def positions_of(self, backend: Backend, first: int, stop: int) -> tuple[Array, Array]:
        """Pairs (row - first, position) for the rows from `first` to `stop`: none, one or many each."""

    def schedule(self, geometry: Geometry, origin: int = 0) -> Schedule:
        """The steps from position `origin` on."""
        return even_schedule(self.size, geometry, origin)

    @property
    def nbytes(self) -> int:
        """The memory that its index arrays take."""
        return 0

    @property
    def digest(self) -> str:
        """A hash of the order where the seed, epoch and arguments do not settle it, checked on resume."""
        return ""


@dataclass(frozen=True)
class PermutedPlan(Plan):
    permutation: Permutation

    @property
    def size(self) -> int:
        return self.permutation.size

    def rows_at(self, backend: Backend, positions: Array) -> Array:
        backend.permute(self.permutation, positions)
        return positions

    def positions_of(self, backend: Backend, first: int, stop: int) -> tuple[Array, Array]:
        positions = backend.runs(first, stop - first, 0, 1)
        backend.permute(self.permutation, positions, inverse=True)
        return backend.runs(0, stop - first, 0, 1), positions


@dataclass(frozen=True)
class SequentialPlan(Plan):
    num_rows: int

    @property
    def size(self) -> int:
        return self.num_rows

    def rows_at(self, backend: Backend, positions: Array) -> Array:
        return positions

    def positions_of(self, backend: Backend, first: int, stop: int) -> tuple[Array, Array]:
        return backend.runs(0, stop - first, 0, 1), backend.runs(first, stop - first, 0, 1)


@dataclass(frozen=True, eq=False)
class IndexPlan(Plan):
    """Any sequence of rows. `bounds`, from 0 to the size, cuts it into batches of the order's choosing."""

    index: NDArray[np.int64]
    bounds: NDArray[np.int64] | None = None
    checked_digest: str = ""
    ends_short: bool = False
    """Whether the last of those batches is incomplete, so that `drop_last` leaves it out."""
    _on_device: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _inverse: list[NDArray[np.int64]] = field(default_factory=list, init=False, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.index, self.bounds, self.checked_digest, self.ends_short)

    @property
    def size(self) -> int:
        return len(self.index)

    def rows_at(self, backend: Backend, positions: Array) -> Array:
        with self._lock:
            if backend.device not in self._on_device:
                self._on_device[backend.device] = backend.upload(self.index)
        return self._on_device[backend.device][positions]

    def positions_of(self, backend: Backend, first: int, stop: int) -> tuple[Array, Array]:
        with self._lock:
            if not self._inverse:
                self._inverse.append(sorted_pairs(self.index))
        start, end = np.searchsorted(self._inverse[0], [first << PLACE_BITS, stop << PLACE_BITS])
        pairs = self._inverse[0][start:end]
        rows, positions = backend.upload_all([(pairs >> PLACE_BITS) - first, pairs & PLACE_MASK])
        return rows, positions

    def schedule(self, geometry: Geometry, origin: int = 0) -> Schedule:
        if self.bounds is None:
            return super().schedule(geometry, origin)
        return dealt_schedule(
            self.bounds[:-1] if self.ends_short and geometry.drop_last else self.bounds, geometry, origin
        )

    @property
    def nbytes(self) -> int:
        return self.index.nbytes * (1 + len(self._inverse)) + (0 if self.bounds is None else self.bounds.nbytes)

    @property
    def digest(self) -> str:
        return self.checked_digest
