"""An order that the user computes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.digests import digest_arrays
from gpu_shuffle.common import checks
from gpu_shuffle.orders.base import EpochPlanner, Order, Rows
from gpu_shuffle.orders.indexes import MAX_INDEXED, check_indexable, stream_key
from gpu_shuffle.orders.plan import IndexPlan
from gpu_shuffle.orders.schedule import Batching

_EXACT_IN_A_FLOAT = 2**53


@dataclass(frozen=True, eq=False)
class Data:
    """What a custom order sees: `data[name]` is a read-only NumPy array, and `len(data)` the row count."""

    _num_rows: int
    _columns: Mapping[str, NDArray[Any]]

    def __len__(self) -> int:
        return self._num_rows

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._columns:
            raise KeyError(f"The order reads {name!r}, which it has not asked for. Add it to Custom(fn, columns=...).")
        return self._columns[name]


@dataclass(frozen=True)
class Custom(Order):
    """The rows that `fn(data, epoch, rng)` names, in that order.

    Parameters
    ----------
    fn
        Returns row numbers from 0 to `len(data) - 1`, any number of them, repeats allowed, and the same
        on every rank. `rng` is a NumPy generator seeded by the seed and epoch. It is called only once
        its epoch is selected, so it can use what the last epoch found.
    columns
        The source columns that it reads as `data[name]`.
    """

    plans_ahead: ClassVar[bool] = False

    fn: Callable[[Data, int, np.random.Generator], Any]
    _: KW_ONLY
    columns: Sequence[str] = ()

    def __post_init__(self) -> None:
        checks.function("Custom's fn", self.fn, "data", "epoch", "rng")
        given: object = self.columns
        names = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        checks.assign(self, columns=tuple(checks.column_name("Each of Custom's columns", name) for name in names))

    def check(self, rows: Rows) -> None:
        check_indexable("Custom", rows.num_rows)
        for name in self.columns:
            rows.type_of(name)

    def index_bytes(self, rows: Rows) -> int:
        return 8 * rows.num_rows * (1 + len(self.columns))

    def fingerprint(self) -> str:
        # The function is known by its result, which is in the plan's digest.
        return f"Custom(columns={sorted(self.columns)})"

    def planner(self, rows: Rows, seed: int) -> EpochPlanner:
        fn, data = self.fn, Data(rows.num_rows, {name: _read(rows, name) for name in self.columns})

        def plan(epoch: int, _: Batching) -> IndexPlan:
            rng = np.random.Generator(np.random.PCG64(stream_key(seed, epoch, "custom")))
            index = _checked_index(fn(data, epoch, rng), len(data), f"The custom order of epoch {epoch}")
            return IndexPlan(index, None, digest_arrays(index))

        return plan


def _read(rows: Rows, name: str) -> NDArray[Any]:
    column = pa.chunked_array(list(rows.read(name)))
    if column.null_count and pa.types.is_integer(column.type):
        ends = pc.min_max(column).as_py().values()
        if any(abs(end or 0) > _EXACT_IN_A_FLOAT for end in ends):
            raise ValueError(
                f"Column {name!r} has nulls, and integers that would change as floats, so it cannot be a NumPy "
                "array. Leave its nulls out with filters=, or fill them in the source."
            )
    array: NDArray[Any] = column.to_numpy()
    array.flags.writeable = False  # Every epoch sees the same arrays.
    return array


def _checked_index(result: Any, num_rows: int, what: str) -> NDArray[np.int64]:
    wanted = f"Return a list or 1-D array of row numbers from 0 to {num_rows - 1}"
    try:
        index = np.asarray(result.cpu() if hasattr(result, "cpu") else result)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{what} is a {type(result).__name__} that is no array of numbers. {wanted}.") from error
    if index.ndim == 0:
        raise TypeError(f"{what} is {'None' if result is None else f'a {type(result).__name__}'}. {wanted}.")
    if index.ndim > 1:
        raise ValueError(f"{what} has the shape {index.shape}. {wanted}.")
    if not 0 < len(index) <= MAX_INDEXED:
        raise ValueError(f"{what} is {'too long' if len(index) else 'empty'}. {wanted}, 1 to {MAX_INDEXED:,} of them.")
    if index.dtype.kind not in "iu":
        hint = "; np.flatnonzero gives those of a mask" if index.dtype == np.bool_ else ""
        raise TypeError(f"{what} holds {index.dtype}, not integers. {wanted}{hint}.")
    if index.min() < 0 or index.max() >= num_rows:
        position = int(np.argmax((index < 0) | (index >= num_rows)))
        raise ValueError(f"{what} has row {index[position]} at position {position}, out of range. {wanted}.")
    return index.astype(np.int64)  # A copy, since the caller may go on to change its own.
