"""An epoch as a function from position to source row."""

import pickle
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import as_array
from gpu_shuffle.backends.permutation import Permutation, RowNumbers, Runs
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.orders.indexes import PLACE_BITS, PLACE_MASK, sorted_pairs
from gpu_shuffle.orders.schedule import Batching, Schedule, batch_schedule, even_schedule
from gpu_shuffle.rows import Array


class Plan(ABC):
    """All that an engine knows of an order. Plans are immutable, thread-safe and picklable."""

    has_stretches: ClassVar[bool] = False
    """Whether it may be far longer than the data, so that an engine prepares it a stretch at a time."""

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

    def within(self, first: int, stop: int) -> "Plan":
        """The same, though `positions_of` need give only these positions."""
        return self

    def cut_for(self, rows: range, max_positions: int) -> Iterator["Plan"]:
        """Plans `within` it that together have all the positions of those rows, and each about that many at most."""
        yield self

    def rows_of(self, backend: Backend, positions: RowNumbers) -> RowNumbers:
        """`rows_at`, with no array if none is needed."""
        return self.rows_at(backend, as_array(backend, positions))

    def schedule(self, batching: Batching, origin: int = 0) -> Schedule:
        """The steps from position `origin` on."""
        return even_schedule(self.size, batching, origin)

    def identity(self) -> str:
        """A hash of all that it holds, so that plans of other loaders and processes can be told to be the same."""
        state, arrays = xxhash.xxh3_128(), list[pickle.PickleBuffer]()
        state.update(pickle.dumps(self, 5, buffer_callback=arrays.append))
        for array in arrays:
            state.update(array.raw())
        return state.hexdigest()

    @property
    def nbytes(self) -> int:
        """The memory that its index arrays take."""
        return 0

    @property
    def is_closed_form(self) -> bool:
        """Whether it is computed from a few numbers, and so is cheap to send."""
        return not self.nbytes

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

    def rows_of(self, backend: Backend, positions: RowNumbers) -> RowNumbers:
        if isinstance(positions, Runs):
            return replace(positions, permutation=self.permutation)
        return self.rows_at(backend, positions)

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

    def rows_of(self, backend: Backend, positions: RowNumbers) -> RowNumbers:
        return positions

    def positions_of(self, backend: Backend, first: int, stop: int) -> tuple[Array, Array]:
        return backend.runs(0, stop - first, 0, 1), backend.runs(first, stop - first, 0, 1)


@dataclass(frozen=True, eq=False)
class IndexPlan(Plan):
    """Any sequence of rows. `bounds`, from 0 to the size, cuts it into batches of the order's choosing."""

    index: Array
    bounds: NDArray[np.int64] | None = None
    checked_digest: str = ""
    ends_short: bool = False
    """Whether the last of those batches is incomplete, so that `drop_last` leaves it out."""
    backend: Backend | None = None
    """The one whose background work made `index`, or None if it is a NumPy array.

    A pass holds its plan until it has called `fence`, so the index outlives the gathers that read it.
    """
    _uploaded: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _inverses: dict[bool, Array] = field(default_factory=dict, init=False, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._host_index(), self.bounds, self.checked_digest, self.ends_short)

    @property
    def size(self) -> int:
        return len(self.index)

    def rows_at(self, backend: Backend, positions: Array) -> Array:
        if self._lies_on(backend):
            return self.index[positions]
        with self._lock:
            if backend.device not in self._uploaded:
                self._uploaded[backend.device] = backend.upload(self._host_index())
        return self._uploaded[backend.device][positions]

    def positions_of(self, backend: Backend, first: int, stop: int) -> tuple[Array, Array]:
        here = self._lies_on(backend)
        xp = backend.xp if here else np
        with self._lock:
            if here not in self._inverses:
                self._inverses[here] = sorted_pairs(self.index if here else self._host_index(), xp)
        inverse = self._inverses[here]
        start, end = xp.searchsorted(inverse, (first + (stop - first) * xp.arange(2)) << PLACE_BITS).tolist()
        found = [(inverse[start:end] >> PLACE_BITS) - first, inverse[start:end] & PLACE_MASK]
        rows, positions = found if here else backend.upload_all(found)
        return rows, positions

    def schedule(self, batching: Batching, origin: int = 0) -> Schedule:
        if self.bounds is None:
            return super().schedule(batching, origin)
        return batch_schedule(
            self.bounds[:-1] if self.ends_short and batching.drop_last else self.bounds, batching, origin
        )

    @property
    def nbytes(self) -> int:
        return 8 * self.size * (1 + len(self._inverses)) + (0 if self.bounds is None else self.bounds.nbytes)

    @property
    def digest(self) -> str:
        return self.checked_digest

    def _lies_on(self, backend: Backend) -> bool:
        return self.backend is not None and self.backend.device == backend.device

    def _host_index(self) -> Array:
        if self.backend is None:
            return self.index
        with self.backend.background():
            return self.backend.download(self.index)
