"""Buckets whose rows are read straight from the table, with no map pass."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gpu_shuffle.backends.cpu.spans import Indices
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.base import Bucket
from gpu_shuffle.engines.reducers import reduce_bucket, rows_of
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.storage.loading import Load
from gpu_shuffle.storage.stores import Store
from gpu_shuffle.storage.tables import Located, Table

_WIDE_BYTES = 4096


def is_wide(row_bytes: float, lists: int) -> bool:
    """Whether a disk reads such rows one by one about as fast as it could deal them. Each list is another read."""
    return row_bytes >= _WIDE_BYTES * max(1, lists // 2)


class _Wanted(NamedTuple):
    steps: range
    places: Indices
    rows: Indices
    """Ascending, so that neighbours on the disk are read together."""
    located: Located


class DiskReader(NamedTuple):
    load: Load
    store: Store[Table]
    rank_plan: RankPlan
    max_bytes: int
    """Of a bucket."""
    check_batch: Callable[[int, int], None] = lambda rows, nbytes: None
    """For a single batch that is larger."""

    def buckets(self, cuts: Iterable[range], stop: Stop) -> Iterator[Bucket]:
        """The disk is asked for each bucket's rows while the one before is read."""
        wanted = (one for steps in cuts for one in self._wanted(steps))
        current = next(wanted, None)
        while current:
            stop.check()
            following = next(wanted, None)
            yield self.store.read(partial(self._read, current))
            current = following

    def _wanted(self, steps: range) -> Iterator[_Wanted]:
        rows = rows_of(self.load.host, self.rank_plan, steps)
        places = np.argsort(rows)
        rows = rows[places]
        located = self.store.read(lambda table: table.locate(rows))
        if located.nbytes > self.max_bytes:
            if len(steps) > 1:  # The order put long lists together.
                for half in (steps[: len(steps) // 2], steps[len(steps) // 2 :]):
                    yield from self._wanted(half)
                return
            self.check_batch(len(rows), located.nbytes)
        located.read_ahead()
        yield _Wanted(steps, places, rows, located)

    def _read(self, wanted: _Wanted, table: Table) -> Bucket:
        backend, located = (
            self.load.backend,
            wanted.located if wanted.located.table is table else table.locate(wanted.rows),
        )
        with backend.background():
            block = located.read(backend)
            return reduce_bucket(backend, self.rank_plan, wanted.steps, block, backend.upload(wanted.places))
