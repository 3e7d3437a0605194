"""Cutting an engine's buckets into chunks, which are gathered ahead of the trainer."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from typing import Any, Protocol

from gpu_shuffle.backends.chunks import SlabChunk
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common.threads import ordered_map
from gpu_shuffle.engines.base import Bucket, RunningEngine, Upcoming
from gpu_shuffle.iteration.side_rows import SideRows
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.rows import Block, DeferredWarning

_ASSUMED_PADDING = 8


class Assembler(Protocol):
    """Makes the objects that the caller receives."""

    max_batches: int
    """In one chunk."""
    added_row_bytes: int
    """What it makes of one row, beside the chunk's slots and lists."""

    def stream(self, backend: Backend) -> Any:
        """The consumer's stream, or None for the default one."""

    def __call__(self, chunk: SlabChunk) -> Iterable[list[Any]]:
        """A batch for each of the chunk's sizes, in one or more lists, which the consumer's thread iterates over."""


def chunks_of_batches(
    engine: RunningEngine[Any],
    side_tables: Sequence[SideRows],
    rank_plan: RankPlan,
    upcoming: Upcoming,
    assemble: Assembler,
    warn: Callable[[frozenset[DeferredWarning]], None],
) -> Generator[list[Any], None, None]:
    """The rank plan's batches, a few at a time, gathered a bounded distance ahead."""
    backend = engine.load.backend
    list_row_bytes: float | None = None

    def work() -> Generator[tuple[Bucket, range], None, None]:
        with closing(engine.buckets(rank_plan, upcoming)) as buckets:
            for bucket in buckets:
                blocks = [bucket.block, *(table.block for table in side_tables)]
                warn(frozenset().union(*(block.warnings for block in blocks)))
                try:
                    left, has_lists = bucket.steps, any(block.lists for block in blocks)
                    while left:
                        row_bytes = _row_bytes(blocks, list_row_bytes)
                        max_rows = int(engine.chunk_bytes / (row_bytes + assemble.added_row_bytes))
                        cuts = rank_plan.cut(left, max_rows, assemble.max_batches)
                        for steps in islice(cuts, 1 if has_lists else None):  # Lists are measured anew.
                            yield bucket, steps
                            left = left[len(steps) :]
                finally:
                    backend.fence()
                del bucket, blocks

    def gather(item: tuple[Bucket, range]) -> Iterable[list[Any]]:
        nonlocal list_row_bytes
        bucket, steps = item
        with backend.foreground(assemble.stream(backend)):
            chunk = SlabChunk(backend, bucket.block, bucket.rows(steps), rank_plan.sizes(steps))
            chunk.source_rows = partial(rank_plan.rows, backend, steps)
            chunk.joined.extend(table.gather(chunk) for table in side_tables)
            batches = assemble(chunk)
        allocated = sum(lists.allocated_bytes for one in (chunk, *chunk.joined) for lists in one.lists)
        list_row_bytes = allocated / chunk.bounds[-1]
        return batches

    threads, ahead = backend.gather_threads, engine.chunks_ahead(rank_plan)
    with ExitStack() as stack:
        items = stack.enter_context(closing(work()))
        if engine.first_chunk_is_slow:
            yield from gather(next(items))
        if engine.gatherers:  # The engine's own work takes up the cores just now.
            gathered = engine.gatherers.feed(gather, items, ahead=ahead)
        else:
            gathered = ordered_map(gather, items, threads=threads, ahead=ahead, name="gather")
        stack.callback(gathered.close)
        yield from chain.from_iterable(gathered)


def _row_bytes(blocks: Sequence[Block], measured_list_bytes: float | None) -> float:
    """What a row adds to a chunk. Padding depends on the order, so it is measured on the latest chunk."""
    mean = sum((block.nbytes - block.words.nbytes) / len(block) for block in blocks)
    in_lists = _ASSUMED_PADDING * mean if measured_list_bytes is None else max(mean, measured_list_bytes)
    return in_lists + sum(block.layout.unpacked_row_bytes + 8 for block in blocks)  # 8 for the row's index.
