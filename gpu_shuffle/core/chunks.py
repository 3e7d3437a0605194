"""Gathering many batches at once from an engine's rounds."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, islice
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import Block, Note
from gpu_shuffle.backends.layout import Layout
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.backends.vectors import Array
from gpu_shuffle.common.threads import ordered_map
from gpu_shuffle.engines.base import Round, Session, Upcoming
from gpu_shuffle.orders.route import Route

_ASSUMED_PADDING = 8


@dataclass
class ChunkLists:
    """A chunk's lists, found but not yet copied, so that padding needs no second copy."""

    backend: Backend
    source: Array
    starts: Array
    offsets: Array
    host_offsets: NDArray[np.int64]
    allocated_bytes: int = 0

    def allocate(self, count: int) -> Array:
        shape = (count, *self.source.shape[1:])
        slab = self.backend.slab(math.prod(shape) * self.source.dtype.itemsize)
        self.allocated_bytes += slab.nbytes
        return slab.view(self.source.dtype).reshape(shape)

    def copy_to(self, target: Array, targets: Array) -> None:
        self.backend.copy_lists(self.source, self.starts, self.offsets, int(self.host_offsets[-1]), target, targets)

    def values(self) -> Array:
        """The lists, end to end."""
        values = self.allocate(int(self.host_offsets[-1]))
        self.copy_to(values, self.offsets)
        return values


@dataclass(frozen=True)
class Chunk:
    """The rows of consecutive batches, unpacked."""

    backend: Backend
    layout: Layout
    sizes: list[int]
    slab: Array
    lists: list[ChunkLists]

    @cached_property
    def bounds(self) -> list[int]:
        """Where each batch starts, and the last one ends."""
        return list(accumulate(self.sizes, initial=0))

    @cached_property
    def slots(self) -> list[Array]:
        return self.layout.slot_views(self.slab, self.bounds[-1])


class Assembler(Protocol):
    """Makes the objects that the caller receives."""

    max_batches: int
    """In one chunk."""
    object_bytes: int
    """What the Python objects of one row take."""

    def stream(self, backend: Backend) -> Any:
        """The consumer's stream, or None for the default one."""

    def __call__(self, chunk: Chunk) -> Iterable[list[Any]]:
        """A batch for each of the chunk's sizes, in one or more lists, which the consumer's thread iterates over."""


def chunks_of_batches(
    session: Session, route: Route, upcoming: Upcoming, assemble: Assembler, warn: Callable[[frozenset[Note]], None]
) -> Generator[list[Any], None, None]:
    """The route's batches, a few at a time, gathered a bounded distance ahead."""
    backend = session.job.backend
    list_row_bytes: float | None = None

    def work() -> Generator[tuple[Round, range], None, None]:
        with closing(session.rounds(route, upcoming)) as rounds:
            for round in rounds:
                warn(round.block.notes)
                try:
                    left = round.steps
                    while left:
                        row_bytes = _row_bytes(round.block, list_row_bytes) + assemble.object_bytes
                        cuts = route.cut(left, int(session.chunk_bytes / row_bytes), assemble.max_batches)
                        for steps in islice(cuts, 1 if round.block.lists else None):  # Lists are measured anew.
                            yield round, steps
                            left = left[len(steps) :]
                finally:
                    backend.fence()
                del round

    def gather(item: tuple[Round, range]) -> Iterable[list[Any]]:
        nonlocal list_row_bytes
        round, steps = item
        with backend.foreground(assemble.stream(backend)):
            block, rows = round.block, round.rows(steps)
            slab = backend.gather(block.layout, block.words, rows)
            lists = list(_lists(backend, round, rows))
            batches = assemble(Chunk(backend, block.layout, route.sizes(steps), slab, lists))
        list_row_bytes = sum(part.allocated_bytes for part in lists) / len(rows)
        return batches

    threads, ahead = backend.gather_threads, session.chunks_ahead(route)
    with ExitStack() as stack:
        items = stack.enter_context(closing(work()))
        if session.gatherers:  # The engine's own work takes up the cores just now.
            gathered = session.gatherers.map(gather, items, ahead=ahead, first_here=True)
        else:
            gathered = ordered_map(gather, items, threads=threads, ahead=ahead, name="gather")
        stack.callback(gathered.close)
        yield from chain.from_iterable(gathered)


def _lists(backend: Backend, round: Round, rows: Array) -> Iterator[ChunkLists]:
    for values, all_offsets in round.block.lists:
        starts, offsets = backend.list_offsets(all_offsets, rows)
        yield ChunkLists(backend, values, starts, offsets, backend.download(offsets))


def _row_bytes(block: Block, measured_list_bytes: float | None) -> float:
    """What a row adds to a chunk. Padding depends on the order, so it is measured on the latest chunk."""
    mean = (block.nbytes - block.words.nbytes) / len(block)
    in_lists = _ASSUMED_PADDING * mean if measured_list_bytes is None else max(mean, measured_list_bytes)
    return float(block.layout.unpacked_row_bytes + in_lists + 8)  # 8 for the row's index.
