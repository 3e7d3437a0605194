"""Batches of rows of similar length."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from gpu_shuffle.common import checks
from gpu_shuffle.orders.base import EpochPlanner, Order, Rows
from gpu_shuffle.orders.indexes import check_indexable
from gpu_shuffle.orders.schedule import Batching, even_schedule


@dataclass(frozen=True, init=False)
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
    align_ranks
        Give the ranks of a step batches of like length, so that none waits for another. The order then
        depends on the number of ranks.
    """

    keys: tuple[Hashable, ...]
    pool: int
    max_tokens: int | None
    align_ranks: bool

    def __init__(
        self,
        keys: Hashable | Sequence[Hashable],
        *,
        pool: int = 100,
        max_tokens: int | None = None,
        align_ranks: bool = False,
    ) -> None:
        checks.assign(self, keys=tuple(keys) if checks.is_list(keys) else (keys,))
        # A spec can be hashed too, but is a mistake for its key.
        if not self.keys or not all(isinstance(key, Hashable) and not hasattr(key, "bind") for key in self.keys):
            raise TypeError(f"keys must be the key of a Padded or Ragged column, or a list of such keys, got {keys!r}.")
        checks.assign(self, pool=checks.integer("pool", pool, 1))
        checks.assign(self, max_tokens=checks.optional_integer("max_tokens", max_tokens, 1))
        checks.assign(self, align_ranks=checks.boolean("align_ranks", align_ranks))

    def check(self, rows: Rows) -> None:
        check_indexable("ByLength", rows.num_rows)
        for key in self.keys:
            rows.padding(key)

    def check_steps(self, rows: Rows, batching: Batching) -> None:
        if self.max_tokens is None:
            even_schedule(rows.num_rows, batching)

    def index_bytes(self, rows: Rows) -> int:
        return (8 + 4 * (1 + (len(self.keys) > 1) + (self.max_tokens is not None))) * rows.num_rows

    def fingerprint(self) -> str:
        aligned = ", align_ranks=True" * self.align_ranks
        return f"ByLength({list(map(str, self.keys))}, pool={self.pool}, max_tokens={self.max_tokens}{aligned})"

    def depends_on(self, batching: Batching) -> str:
        return f"batch_size = {batching.batch_size}" + f" and world_size = {batching.world_size}" * self.align_ranks

    def planner(self, rows: Rows, seed: int) -> EpochPlanner:
        from gpu_shuffle.orders.pools import pool_planner  # noqa: PLC0415 - Numba is slow to import.

        plan = pool_planner(rows, seed, self.keys, self.pool, self.max_tokens)
        return plan if self.align_ranks else lambda epoch, batching: plan(epoch, batching._replace(world_size=1))
