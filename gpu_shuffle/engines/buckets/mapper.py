"""One epoch's map pass, which the ranks of a machine make together, on the host."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gpu_shuffle.backends.blocks import take
from gpu_shuffle.backends.cpu.scattering import UNWANTED, Indices
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.buckets.budget import Budget
from gpu_shuffle.engines.buckets.keys import Keys
from gpu_shuffle.engines.reducers import bucket_count, even_cuts
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.rows import Block
from gpu_shuffle.sharing.workspace import Address, Workspace
from gpu_shuffle.storage.map_outputs import KeyedBlock, write_output
from gpu_shuffle.storage.tables import Table

PositionsOf: TypeAlias = Callable[[Backend, int, int], tuple[Indices, Indices]]
"""`Plan.positions_of`, for the rows of a table."""

# A disk reads small segments at a fraction of its speed. Below the first size a second level costs less.
_LEAST_SEGMENT_BYTES, _COARSE_SEGMENT_BYTES = 16 << 10, 64 << 10
_FEW_SEGMENTS = 4096  # So few cost little, however small.
_MAX_PLACES = 2**31  # In a bucket, with room for uneven ones: places have 32 bits.
_MAX_TASKS = 256
_DENSE = 0.75  # A block of which that share is wanted is sorted as it is.
_LIST_SLACK = 1.25


class Deal(NamedTuple):
    """The terms of a map pass, as JSON values."""

    ranks: Sequence[int]
    """Those that it serves."""
    buckets: int
    """For each of them."""
    coarse_buckets: int
    """Those that the pass writes. If they are fewer, each rank splits its own again."""
    task_rows: int

    @classmethod
    def of(cls, table: Table, rank_plan: RankPlan, budget: Budget, least: int | None, ranks: Sequence[int]) -> "Deal":
        rows = rank_plan.place(rank_plan.steps)
        buckets = bucket_count(rank_plan, budget.bucket_rows(table, rows), least)
        dealt_rows, everyones = rows * len(ranks), buckets * len(ranks)
        output_rows = budget.mapper_rows(table, everyones, dense=_is_dense(table, dealt_rows))
        output_bytes, outputs, coarse = output_rows * (table.row_bytes + 4), dealt_rows / output_rows, buckets
        if output_bytes < everyones * _LEAST_SEGMENT_BYTES and outputs * everyones > _FEW_SEGMENTS:
            coarse = round(max(output_bytes / _COARSE_SEGMENT_BYTES, math.sqrt(everyones)) / len(ranks))
            coarse = min(buckets, max(coarse, -(-rows // _MAX_PLACES)))
        # The source rows that fill an output, and so many of those that tasks stay few.
        filling = max(output_rows, output_rows * table.num_rows // dealt_rows * (not _is_dense(table, dealt_rows)))
        return cls(ranks, buckets, coarse, filling * -(-table.num_rows // (filling * _MAX_TASKS)))

    def tasks(self, table: Table) -> range:
        return range(-(-table.num_rows // self.task_rows))

    def steps(self, rank_plan: RankPlan) -> Iterator[list[range]]:
        """The buckets of each coarse one. There may be tens of thousands in all."""
        for own in even_cuts(self.buckets, self.coarse_buckets):
            yield [range(*(rank_plan.steps * end // self.buckets for end in (i, i + 1))) for i in own]


def _is_dense(table: Table, dealt_rows: int) -> bool:
    return _DENSE * table.num_rows <= dealt_rows <= table.num_rows


class Mapper:
    def __init__(
        self,
        host: Backend,
        table: Table,
        budget: Budget,
        rank_plan: RankPlan,
        deal: Deal,
        workspace: Workspace,
        positions_of: PositionsOf | None = None,
    ) -> None:
        """`positions_of` is for a table that has only some of the source's rows."""
        self._host, self._table, self._workspace = host, table, workspace
        self._plan, self._positions_of = rank_plan.plan, positions_of
        self._task_rows, self._keys = deal.task_rows, Keys(rank_plan, deal.ranks)
        self._bounds = self._keys.bounds([range(own[0].start, own[-1].stop) for own in deal.steps(rank_plan)])
        rows = budget.mapper_rows(table, deal.buckets * len(deal.ranks), dense=_is_dense(table, self._keys.count))
        self._limits = rows, int(_LIST_SLACK * rows * table.row_bytes)
        """A block's rows, and the bytes of its lists."""

    def map(self, task: int, stop: Stop) -> list[Address]:
        """The outputs that one task's source rows make."""
        rows = range(self._table.num_rows)[task * self._task_rows :][: self._task_rows]
        outputs, parts = list[Address](), list[KeyedBlock]()
        max_rows, max_list_bytes = self._limits
        for part in self._parts(rows, stop):
            parts.append(part)
            del part
            held_rows, list_bytes = np.sum([(len(one), one.nbytes - one.words.nbytes) for one, _ in parts], axis=0)
            if held_rows >= _DENSE * max_rows or list_bytes >= max_list_bytes / 2:
                outputs.append(write_output(self._host, self._workspace, parts, self._bounds))
                parts.clear()
        return [*outputs, write_output(self._host, self._workspace, parts, self._bounds)] if parts else outputs

    def _parts(self, rows: range, stop: Stop) -> Iterator[KeyedBlock]:
        first = rows.start
        for block in self._table.blocks(self._host, rows, *self._limits):
            own = range(first, first := first + len(block))
            # An order may go through a few rows so often that their positions would not fit in memory.
            plans = self._plan.cut_for(own, 2 * self._limits[0])
            for positions_of in [self._positions_of] if self._positions_of else (plan.positions_of for plan in plans):
                stop.check()
                yield from self._keyed(block, own, positions_of)
            del block

    def _keyed(self, block: Block, rows: range, positions_of: PositionsOf) -> Iterator[KeyedBlock]:
        host = self._host
        own, keys = positions_of(host, rows.start, rows.stop)
        self._keys.replace_positions(keys)
        each_once = len(own) == len(block) and bool((own[1:] > own[:-1]).all())
        if each_once and np.count_nonzero(keys != UNWANTED) >= _DENSE * len(block):
            del own
            yield KeyedBlock(block, keys)
        else:
            wanted = np.flatnonzero(keys != UNWANTED)
            own, keys = own[wanted], keys[wanted]
            for some in _within_limits(host, block, own, *self._limits):
                yield KeyedBlock(take(host, block, own[some]), keys[some])


def _within_limits(host: Backend, block: Block, rows: Indices, max_rows: int, max_list_bytes: int) -> Iterator[slice]:
    """Runs of `rows` small enough to copy at once; an order may repeat a block's rows many times over."""
    first = 0
    while first < len(rows):
        count = min(max_rows, len(rows) - first)
        while count > 1 and _list_bytes(host, block, rows[first : first + count]) > max_list_bytes:
            count //= 2
        yield slice(first, first + count)
        first += count


def _list_bytes(host: Backend, block: Block, rows: Indices) -> int:
    return sum(
        int(host.list_offsets(offsets, rows)[1][-1]) * (values.nbytes // max(1, len(values)))
        for values, offsets in block.lists
    )
