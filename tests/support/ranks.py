"""Several ranks played in one process, and an order that tests the seam between orders and engines."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

import gpu_shuffle as gs
from gpu_shuffle.orders.base import Order
from gpu_shuffle.orders.plan import IndexPlan
from tests.support import data


def key_table(count):
    return pa.table({"key": np.arange(count)})


def steps_of(source, batch_size, world_size, *, state=None, epoch=0, **options):
    """One pass on every rank, as a list of steps, each with a list of keys for each rank."""
    passes = []
    for rank in range(world_size):
        with gs.Loader(source, batch_size, rank=rank, world_size=world_size, **options) as loader:
            if state is None:
                loader.set_epoch(epoch)
            else:
                loader.load_state_dict(state)
            promised = len(loader)
            passes.append(data.batches(loader))
            assert state is not None or len(passes[-1]) == promised
    return [list(step) for step in zip(*passes, strict=True)]


def joined(nested):
    return [key for item in nested for key in joined(item)] if isinstance(nested, list) else [nested]


@dataclass(frozen=True)
class Uneven(Order):
    """Leaves rows out and repeats others, in batches of 2 to 6 rows whose number changes with the epoch."""

    def batches(self, num_rows, epoch):
        sizes = [2 + (7 * i + epoch) % 5 for i in range(11 + epoch)]
        rows = (np.arange(sum(sizes)) ** 2 + epoch) % num_rows
        return [batch.tolist() for batch in np.split(rows, np.cumsum(sizes)[:-1])]

    def planner(self, rows, seed):
        def plan(epoch, _):
            batches = self.batches(rows.num_rows, epoch)
            return IndexPlan(np.array(joined(batches)), np.cumsum([0, *map(len, batches)]))

        return plan
