"""Plans made straight from columns, with no loader."""

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.cpu.backend import CpuBackend
from gpu_shuffle.common import arrow_types
from gpu_shuffle.orders.schedule import Batching
from gpu_shuffle.rows import from_arrow

BACKEND = CpuBackend(1)


class Columns:
    """The `Rows` of an order. Any column of integers can serve as lengths."""

    def __init__(self, backend=BACKEND, /, **columns):
        self.table, self._backend = pa.table(columns), backend
        self.num_rows = len(self.table)

    def read(self, column):
        return (batch[column] for batch in self.table.to_batches(max_chunksize=777))

    def type_of(self, column):
        return arrow_types.plain(self.table[column].type)

    def backend(self, positions=0):
        return self._backend

    def vectors(self, backend, projection):
        for piece in self.read(projection.column):
            array = projection.apply(piece.cast(self.type_of(projection.column)), "the table")
            with backend.background():
                vector = from_arrow(array).map(backend.upload)
            yield vector

    def lengths(self, key):
        with self._backend.background():
            return self._backend.upload(self.table[key].to_numpy())

    def padding(self, key):
        return 1

    def padded_keys(self):
        return []


def plans(order, columns, epochs=1, batch_size=8, seed=0, world_size=1, backend=BACKEND):
    planner = order.planner(Columns(backend, **columns), seed)
    return (planner(epoch, Batching(batch_size, world_size, False)) for epoch in range(epochs))


def rows(plan):
    return plan.rows_at(BACKEND, np.arange(plan.size))


def epochs(order, columns, count, **settings):
    """The rows of each epoch."""
    return [rows(plan) for plan in plans(order, columns, count, **settings)]


def epoch(order, columns, **settings):
    return epochs(order, columns, 1, **settings)[0]


def assert_frequencies(observed, expected):
    """Pearson's test, two-sided at 4 standard deviations, by the Wilson-Hilferty approximation."""
    observed, expected = np.ravel(observed), np.ravel(expected)
    freedom = len(expected) - 1
    statistic = ((observed - expected) ** 2 / expected).sum()
    assert abs((statistic / freedom) ** (1 / 3) - 1 + 2 / (9 * freedom)) < 4 * (2 / (9 * freedom)) ** 0.5
