"""How `ByLength` plans an epoch: shuffle, sort inside pools, cut, and shuffle the batches."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.permutation import Permutation
from gpu_shuffle.orders.base import Planner, Rows
from gpu_shuffle.orders.indexes import digest_arrays, stream_key
from gpu_shuffle.orders.kernels import runs
from gpu_shuffle.orders.plan import IndexPlan
from gpu_shuffle.orders.schedule import Geometry

_KEY_BITS = 32


def pool_planner(rows: Rows, seed: int, keys: Sequence[Hashable], pool: int, max_tokens: int | None) -> Planner:
    lengths = {key: rows.lengths(key) for key in keys}
    first, *others = lengths.values()
    budget = None
    if max_tokens is not None:
        lengths |= {key: rows.lengths(key) for key in rows.padded_keys() if key not in lengths}
        widths = (_widths(key, length, rows.padding(key), max_tokens) for key, length in lengths.items())
        widest = reduce(np.maximum, widths)
        budget = _Budget(max_tokens, widest.astype(np.uint32), int(widest.sum()))
    in_pool = _two_way_keys(first, reduce(np.maximum, others)) if others else _descending(first)
    in_batch = _descending(first) if others else None
    return _Planner(seed, pool, in_pool, in_batch, budget, digest_arrays(*lengths.values()))


@dataclass(frozen=True, eq=False)
class _Budget:
    max_tokens: int
    widths: NDArray[np.uint32]
    """Each row's length in its longest column, padded."""
    total: int

    def typical_rows(self) -> int:
        return max(1, self.max_tokens * len(self.widths) // max(1, self.total))


@dataclass(frozen=True, eq=False)
class _Planner:
    seed: int
    pool: int
    in_pool: NDArray[np.uint32]
    """Each row's sort key in its pool."""
    in_batch: NDArray[np.uint32] | None
    """And in its batch, if that is another."""
    budget: _Budget | None
    digest: str

    def __call__(self, epoch: int, geometry: Geometry) -> IndexPlan:
        size, budget = len(self.in_pool), self.budget
        batch_size = min(geometry.batch_size, size)
        index = runs.shuffled(Permutation.keyed(size, self.seed, epoch, "by length"))
        pools = _pools(size, min(batch_size, budget.typical_rows()) if budget else batch_size, self.pool)
        runs.sort_each(index, pools, self.in_pool)
        if budget:
            bounds, short = runs.cut(index, pools, budget.widths, batch_size, budget.max_tokens), None
        else:
            bounds, short = _even_cuts(pools, geometry.batch_size, stream_key(self.seed, epoch, "short batch"))
            self._pool_again(index, pools[:-1][np.isin(pools[:-1] + batch_size, bounds)], batch_size)
        if self.in_batch is not None:
            runs.sort_each(index, bounds, self.in_batch)
        batches = runs.shuffled(Permutation.keyed(len(bounds) - 1, self.seed, epoch, "batches"))
        if short is not None:
            batches = np.append(batches[batches != short], short)
        return IndexPlan(*runs.rearranged(index, bounds, batches), self.digest, ends_short=short is not None)

    def _pool_again(self, index: NDArray[np.int64], starts: NDArray[np.int64], batch_size: int) -> None:
        """Sort the pools' longest batches, at `starts`, in pools of their own.

        Lengths thin out at the top, where one batch would need more padding than all the rest of its pool.
        """
        if len(starts):
            positions = np.add.outer(starts, np.arange(batch_size)).ravel()
            rows = index[positions]
            runs.sort_each(rows, _pools(len(rows), batch_size, self.pool), self.in_pool)
            index[positions] = rows


def _pools(size: int, batch_rows: int, pool: int) -> NDArray[np.int64]:
    """The bounds of about equal pools of whole batches. A small last pool would need much padding."""
    batches = -(-size // batch_rows)
    count = max(1, (batches + pool // 2) // pool)
    return np.minimum(np.arange(count + 1) * batches // count * batch_rows, size)


def _even_cuts(pools: NDArray[np.int64], batch_size: int, key: int) -> tuple[NDArray[np.int64], int | None]:
    """The bounds of full batches and at most one short one, and which that is.

    It lies anywhere in the last pool, so that `drop_last` does not always drop the shortest rows.
    """
    full, left = divmod(int(pools[-1]), batch_size)
    bounds = np.arange(full + 1) * batch_size
    if not left:
        return bounds, None
    earliest = int(pools[-2]) // batch_size
    short = earliest + key % (full + 1 - earliest)
    return np.concatenate([bounds[: short + 1], bounds[short:] + left]), short


def _widths(key: Hashable, lengths: NDArray[np.int64], multiple_of: int, max_tokens: int) -> NDArray[np.int64]:
    widths = lengths if multiple_of == 1 else -(-lengths // multiple_of) * multiple_of
    if widths.max() > max_tokens:
        row = int(lengths.argmax())
        padded = "" if widths[row] == lengths[row] else f" ({widths[row]} when padded)"
        raise ValueError(
            f"Row {row} of column {key!r} has {lengths[row]} tokens{padded}, more than max_tokens={max_tokens}; "
            f"rows too long in all: {np.count_nonzero(widths > max_tokens)}. Raise max_tokens, or truncate "
            "them with Padded(..., max_length=)."
        )
    return widths


def _descending(lengths: NDArray[np.int64]) -> NDArray[np.uint32]:
    keys = np.empty(len(lengths), np.uint32)
    np.subtract(lengths.max(), lengths, out=keys, casting="unsafe")
    return keys


def _two_way_keys(first: NDArray[np.int64], second: NDArray[np.int64]) -> NDArray[np.uint32]:
    """Keys that sort by the longer of two lengths and then, back and forth, by their difference.

    So neighbours are close in both lengths, even where the longer one changes.
    """
    keys, lean = _descending(np.maximum(first, second)), first - second
    np.negative(lean, out=lean, where=(keys & 1).astype(np.bool_))
    minor = _descending(lean)
    needed = int(minor.max()).bit_length()
    bits = min(needed, _KEY_BITS - int(keys.max()).bit_length())
    keys <<= bits
    keys |= minor >> (needed - bits)
    return keys
