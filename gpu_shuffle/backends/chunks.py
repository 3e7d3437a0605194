"""Gathering the rows of many batches at once."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from gpu_shuffle.backends.blocks import as_array, slab_array
from gpu_shuffle.backends.permutation import RowNumbers
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.rows import Array, Block, Layout, offsets_of


@dataclass
class ChunkLists:
    """A chunk's lists, found but not yet copied, so that padding needs no second copy."""

    backend: Backend
    source: Array
    starts: Array
    offsets: Array
    bounds: Array
    """Of the chunk's batches, on the device."""
    allocated_bytes: int = 0

    @cached_property
    def edges(self) -> list[int]:
        """Where each batch's items start, and the last one's end. The host waits for them."""
        edges: list[int] = self.backend.download(self.offsets[self.bounds]).tolist()
        return edges

    def allocate(self, count: int) -> Array:
        values = slab_array(self.backend, (count, *self.source.shape[1:]), self.source.dtype)
        self.allocated_bytes += values.nbytes
        return values

    def copy_to(self, target: Array, targets: Array) -> None:
        self.backend.copy_lists(self.source, self.starts, self.offsets, len(target), target, targets)

    def values(self) -> Array:
        """The lists, end to end."""
        values = self.allocate(self.edges[-1])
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

    @classmethod
    def gather(cls, backend: Backend, block: Block, rows: RowNumbers, sizes: list[int]) -> "Chunk":
        lists = []
        if block.lists:
            rows, bounds = as_array(backend, rows), backend.upload(offsets_of(sizes))
            lists = [
                ChunkLists(backend, one.values, *backend.list_offsets(one.offsets, rows), bounds) for one in block.lists
            ]
        return cls(backend, block.layout, sizes, backend.gather(block.layout, block.words, rows), lists)

    @cached_property
    def bounds(self) -> list[int]:
        """Where each batch starts, and the last one ends."""
        return list(accumulate(self.sizes, initial=0))

    @cached_property
    def slots(self) -> list[Array]:
        return self.layout.slot_views(self.slab, self.bounds[-1])
