"""Plans made straight from columns, with no loader."""

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.cpu.backend import CpuBackend
from gpu_shuffle.orders.schedule import Geometry

BACKEND = CpuBackend(1)


class Columns:
    """The `Rows` of an order. Any column of integers can serve as lengths."""

    def __init__(self, **columns):
        self.table = pa.table(columns)
        self.num_rows = len(self.table)

    def read(self, column):
        return (batch[column] for batch in self.table.to_batches(max_chunksize=777))

    def lengths(self, key):
        return self.table[key].to_numpy()

    def padding(self, key):
        return 1

    def padded_keys(self):
        return []


def plans(order, columns, epochs=1, batch_size=8, seed=0):
    planner = order.planner(Columns(**columns), seed)
    return (planner(epoch, Geometry(batch_size, 1, False)) for epoch in range(epochs))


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
