"""How `ByLength` plans an epoch: shuffle, sort inside pools, cut, and shuffle the batches.

Arrays with an entry for each row are on the device. Those with one for each batch are on the host, like the schedule.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import as_array
from gpu_shuffle.backends.choice import host_backend
from gpu_shuffle.backends.permutation import Permutation, Runs
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.orders.base import EpochPlanner, Rows
from gpu_shuffle.orders.indexes import slices, stream_key
from gpu_shuffle.orders.plan import IndexPlan
from gpu_shuffle.orders.schedule import Batching, NoScheduleError, batch_schedule
from gpu_shuffle.rows import Array, offsets_of

_KEY_BITS = 32


def pool_planner(rows: Rows, seed: int, keys: Sequence[Hashable], pool: int, max_tokens: int | None) -> EpochPlanner:
    lengths = {key: rows.lengths(key) for key in keys}
    first, *others = lengths.values()
    if max_tokens is not None:
        lengths |= {key: rows.lengths(key) for key in rows.padded_keys() if key not in lengths}
    backend, budget = rows.backend(), None
    xp = backend.xp
    with backend.background():
        if max_tokens is not None:
            widths = (_widths(key, length, rows.padding(key), max_tokens, xp) for key, length in lengths.items())
            widest = reduce(xp.maximum, widths)
            budget = _Budget(max_tokens, widest.astype(np.uint32), int(widest.sum()))
            del widest
        in_pool = _two_way_keys(first, reduce(xp.maximum, others), xp) if others else _descending(first, xp)
        in_batch = _descending(first, xp) if others else None
        return _Planner(backend, seed, pool, in_pool, in_batch, budget, backend.digest(*lengths.values()))


@dataclass(frozen=True, eq=False)
class _Budget:
    max_tokens: int
    widths: Array
    """Each row's length in its longest column, padded."""
    total: int

    def typical_rows(self) -> int:
        return max(1, self.max_tokens * len(self.widths) // max(1, self.total))


@dataclass(frozen=True, eq=False)
class _Planner:
    backend: Backend
    seed: int
    pool: int
    in_pool: Array
    """Each row's sort key in its pool."""
    in_batch: Array | None
    """And in its batch, if that is another."""
    budget: _Budget | None
    digest: str

    def __call__(self, epoch: int, batching: Batching) -> IndexPlan:
        with self.backend.background():
            return self._plan(epoch, batching)

    def _plan(self, epoch: int, batching: Batching) -> IndexPlan:
        """Steps of `batching.world_size` batches are sorted and shuffled whole."""
        backend, size, budget, ranks = self.backend, len(self.in_pool), self.budget, batching.world_size
        index = _shuffled(backend, Permutation.keyed(size, self.seed, epoch, "by length"))
        step_rows = ranks * (min(batching.batch_size, budget.typical_rows()) if budget else batching.batch_size)
        pools = _pools(size, min(step_rows, size), self.pool)
        backend.sort_runs(index, backend.upload(pools), self.in_pool)
        if budget:
            max_rows, short = min(batching.batch_size, size), None
            bounds = backend.cut_runs(index, backend.upload(pools), budget.widths, max_rows, budget.max_tokens)
            # Batches that were halved later would put the steps after them out of line.
            with suppress(NoScheduleError):
                bounds = batch_schedule(bounds, batching._replace(drop_last=False)).tail
            steps = np.append(bounds[:-1:ranks], size)
        else:
            steps, short = _even_cuts(pools, step_rows, stream_key(self.seed, epoch, "short batch"))
            step_rows = min(step_rows, size)
            self._pool_again(index, pools[:-1][np.isin(pools[:-1] + step_rows, steps)], step_rows)
            bounds = _shared_out(steps, ranks)
        if self.in_batch is not None:
            backend.sort_runs(index, backend.upload(bounds), self.in_batch)
        order = _shuffled(host_backend(), Permutation.keyed(len(steps) - 1, self.seed, epoch, "batches"))
        last = len(steps) - 2 if budget and (len(bounds) - 1) % ranks else short
        if last is not None:
            order = np.append(order[order != last], last)
        batches = order if ranks == 1 else _batches_of(order, np.searchsorted(bounds, steps))
        return IndexPlan(*_rearranged(backend, index, bounds, batches), self.digest, short is not None, backend)

    def _pool_again(self, index: Array, starts: NDArray[np.int64], batch_size: int) -> None:
        """Sort the pools' longest batches, at `starts`, in pools of their own.

        Lengths thin out at the top, where one batch would need more padding than all the rest of its pool.
        """
        if len(starts):
            backend = self.backend
            positions = (backend.upload(starts).reshape(-1, 1) + backend.xp.arange(batch_size)).ravel()
            rows = index[positions]
            backend.sort_runs(rows, backend.upload(_pools(len(rows), batch_size, self.pool)), self.in_pool)
            index[positions] = rows


def _shuffled(backend: Backend, permutation: Permutation) -> Array:
    return as_array(backend, Runs(0, permutation.size, permutation=permutation))


def _rearranged(
    backend: Backend, index: Array, bounds: NDArray[np.int64], order: NDArray[np.int64]
) -> tuple[Array, NDArray[np.int64]]:
    """The index and its bounds, with the runs in `order`."""
    moved, new_bounds = backend.xp.empty_like(index), offsets_of(np.diff(bounds)[order])
    starts, targets = backend.upload_all([bounds[order], new_bounds])
    backend.copy_lists(index, starts, targets, len(index), moved, targets)
    return moved, new_bounds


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


def _shared_out(steps: NDArray[np.int64], ranks: int) -> NDArray[np.int64]:
    """The bounds of each step's rows cut evenly into a batch for each rank, or for each row if they are fewer."""
    if ranks == 1:
        return steps
    cuts = steps[:-1, None] + np.diff(steps)[:, None] * np.arange(ranks) // ranks
    return np.unique(np.append(cuts, steps[-1]))


def _batches_of(steps: NDArray[np.int64], first_batches: NDArray[np.int64]) -> Array:
    return _rearranged(host_backend(), np.arange(first_batches[-1]), first_batches, steps)[0]


def _widths(key: Hashable, lengths: Array, multiple_of: int, max_tokens: int, xp: Any) -> Array:
    widths = lengths if multiple_of == 1 else (lengths + (multiple_of - 1)) // multiple_of * multiple_of
    if (widest := int(widths.max())) > max_tokens:
        longest = int(lengths.max())
        row, padded = int(xp.flatnonzero(lengths == longest)[0]), f" ({widest} when padded)" * (widest != longest)
        raise ValueError(
            f"Row {row} of column {key!r} has {longest} tokens{padded}, more than max_tokens={max_tokens}; "
            f"rows too long in all: {int(xp.count_nonzero(widths > max_tokens))}. Raise max_tokens, or truncate "
            "them with Padded(..., max_length=)."
        )
    return widths


def _descending(lengths: Array, xp: Any) -> Array:
    keys, longest = xp.empty(len(lengths), np.uint32), int(lengths.max())
    for part in slices(len(keys), xp):
        keys[part] = longest - lengths[part]
    return keys


def _two_way_keys(first: Array, second: Array, xp: Any) -> Array:
    """Keys that sort by the longer of two lengths and then, back and forth, by their difference.

    So neighbours are close in both lengths, even where the longer one changes.
    """
    keys, lean = _descending(xp.maximum(first, second), xp), first - second
    for part in slices(len(keys), xp):
        lean[part] *= 1 - 2 * (keys[part] & 1).astype(np.int64)
    minor = _descending(lean, xp)
    needed = int(minor.max()).bit_length()
    bits = min(needed, _KEY_BITS - int(keys.max()).bit_length())
    keys <<= bits
    keys |= minor >> (needed - bits)
    return keys
