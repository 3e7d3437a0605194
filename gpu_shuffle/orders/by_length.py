"""Batches of rows of similar length."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from gpu_shuffle.common import checks
from gpu_shuffle.orders.base import Order, Planner, Rows
from gpu_shuffle.orders.indexes import check_indexable
from gpu_shuffle.orders.schedule import Geometry, even_schedule


@dataclass(init=False)
class ByLength(Order):
    """Every row once, in batches that need little padding, each with its longest row first.

    Each epoch the rows are shuffled, sorted inside pools, and cut into batches, which are shuffled.

    Parameters
    ----------
    keys
        The key in `columns=` of a `Padded` or `Ragged` column, or a list of them. With several, a
        batch's rows descend by the first.
    pool
        About how many batches are sorted together. More gives less padding, and less varied batches.
    max_tokens
        The most cells, rows times padded length, in any `Padded` column or any of `keys`.
        `batch_size` then only caps the rows.
    """

    keys: tuple[Hashable, ...]
    pool: int
    max_tokens: int | None

    def __init__(self, keys: Hashable | Sequence[Hashable], *, pool: int = 100, max_tokens: int | None = None) -> None:
        self.keys = tuple(keys) if isinstance(keys, list | tuple) else (keys,)
        if not self.keys or not all(isinstance(key, Hashable) for key in self.keys):
            raise TypeError(f"keys must be the key of a Padded or Ragged column, or a list of such keys, got {keys!r}.")
        self.pool = checks.integer("pool", pool, 1)
        self.max_tokens = checks.optional_integer("max_tokens", max_tokens, 1)

    def check(self, rows: Rows) -> None:
        check_indexable("ByLength", rows.num_rows)
        for key in self.keys:
            rows.padding(key)

    def check_steps(self, rows: Rows, geometry: Geometry) -> None:
        if self.max_tokens is None:
            even_schedule(rows.num_rows, geometry)

    def index_bytes(self, rows: Rows) -> int:
        return (8 + 4 * (1 + (len(self.keys) > 1) + (self.max_tokens is not None))) * rows.num_rows

    def fingerprint(self) -> str:
        return f"ByLength({list(map(str, self.keys))}, pool={self.pool}, max_tokens={self.max_tokens})"

    def depends_on(self, geometry: Geometry) -> str:
        return f"batch_size = {geometry.batch_size}"

    def planner(self, rows: Rows, seed: int) -> Planner:
        from gpu_shuffle.orders.pools import pool_planner  # noqa: PLC0415 - Numba is slow to import.

        return pool_planner(rows, seed, self.keys, self.pool, self.max_tokens)
