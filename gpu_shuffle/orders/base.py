"""What an order is, and the two orders that need no data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpu_shuffle.backends.permutation import Permutation
from gpu_shuffle.orders.plan import PermutedPlan, Plan, SequentialPlan
from gpu_shuffle.orders.schedule import Geometry, even_schedule

Planner: TypeAlias = Callable[[int, Geometry], Plan]
"""From an epoch and a geometry to that epoch's plan."""


class Rows(Protocol):
    """What an order may learn of the data. Only `read` and `lengths` touch rows."""

    @property
    def num_rows(self) -> int: ...

    def type_of(self, column: str) -> pa.DataType:
        """A source column's plain type. An unknown name raises, suggesting the nearest."""

    def read(self, column: str) -> Iterator[pa.Array]:
        """A source column, in pieces, in row order."""

    def padding(self, key: Hashable) -> int:
        """What the `Padded` or `Ragged` column under this key rounds lengths up to; others raise."""

    def padded_keys(self) -> list[Hashable]:
        """The keys of all `Padded` columns."""

    def lengths(self, key: Hashable) -> NDArray[np.int64]:
        """Each row's length in that column, as batches have it. It waits for the data to load."""


class Order(ABC):
    """A description that holds no data, so that loaders can share one."""

    plans_ahead: ClassVar[bool] = True
    """Whether an epoch may be planned before it is selected."""
    reshuffles: ClassVar[bool] = True
    """Whether epochs differ."""

    @abstractmethod
    def planner(self, rows: Rows, seed: int) -> Planner:
        """Called once, on first use, to read what all epochs need."""

    def check(self, rows: Rows) -> None:  # noqa: B027 - Most orders have nothing to check.
        """Refuse, without reading rows, data that the order cannot work on."""

    def check_steps(self, rows: Rows, geometry: Geometry) -> None:
        """Refuse, without reading rows, a geometry under which no epoch can be dealt."""
        if size := self.known_size(rows):
            even_schedule(size, geometry)

    def known_size(self, rows: Rows) -> int | None:
        """An epoch's positions, if they are known unplanned and are dealt in even batches."""
        return None

    def index_bytes(self, rows: Rows) -> int:
        """An estimate of the memory that one epoch's plan takes."""
        return 0

    def fingerprint(self) -> str:
        """What a saved state must match. It outlives releases, so it is never a `repr`."""
        return type(self).__name__

    def depends_on(self, geometry: Geometry) -> str:
        """In words, what the sequence of rows takes from `geometry`; a mid-epoch state must match it."""
        return ""


@dataclass(frozen=True)
class Shuffle(Order):
    """Every row once, in a fresh uniform permutation each epoch."""

    def known_size(self, rows: Rows) -> int:
        return rows.num_rows

    def planner(self, rows: Rows, seed: int) -> Planner:
        return lambda epoch, _: PermutedPlan(Permutation.keyed(rows.num_rows, seed, epoch))


@dataclass(frozen=True)
class Sequential(Order):
    """Every row once, in the source's order."""

    reshuffles: ClassVar[bool] = False

    def known_size(self, rows: Rows) -> int:
        return rows.num_rows

    def planner(self, rows: Rows, seed: int) -> Planner:
        return lambda *_: SequentialPlan(rows.num_rows)
