"""From a chunk to dicts of torch tensors, with no copy."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import repeat
from operator import sub
from typing import Any

import numpy as np
import torch

from gpu_shuffle.backends.chunks import SlabChunk
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.columns.base import Gathered, Splitter
from gpu_shuffle.columns.batches import SOURCE, BatchColumn, BatchColumns
from gpu_shuffle.rows import Array

_OBJECTS_AT_ONCE = 512  # Python looks for garbage after every 700 new objects.
_MIN_AT_ONCE = 8


def as_tensor(array: Array, dtype: str) -> torch.Tensor:
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)  # type: ignore[attr-defined]
    return tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor


def current_stream(backend: Backend) -> Any:
    return None if backend.device == "cpu" else torch.cuda.current_stream(backend.device)


class TensorAssembler:
    """Arrays are finished for a whole chunk, but cut into tensors a few batches at a time.

    Thousands of tensors waiting in a queue would set off full garbage collections, which stop the trainer too.
    """

    max_batches = 2048
    reshape: Any = staticmethod(torch.Tensor.view)

    def __init__(self, columns: BatchColumns) -> None:
        self._keys: list[Hashable] = list(columns.by_key)
        self._columns = list(columns.by_key.values())
        self._slots = [column.members[0][1].slots.start for column in self._columns]
        objects = 1 + sum(column.feature.tensors for column in self._columns)
        self._at_once = max(_MIN_AT_ONCE, _OBJECTS_AT_ONCE // objects)
        self.added_row_bytes = sum(column.feature.added_row_bytes for column in self._columns)

    def split(self, array: Array, dtype: str, bounds: list[int]) -> Splitter:
        return _Batches(array, dtype, bounds)

    def stream(self, backend: Backend) -> Any:
        return current_stream(backend)

    def __call__(self, chunk: SlabChunk) -> Iterable[list[Any]]:
        count, rows = len(chunk.sizes), chunk.bounds[-1]
        # Batches are ordinary tensors, even if this thread happens to be validating.
        with torch.inference_mode(False):
            others = [self._assemble(column, chunk) for column in self._columns]
            plain = {slot for slot, other in zip(self._slots, others, strict=True) if other is None}
            groups = {
                group.slots: _Batches(group.view(chunk.slab, rows), group.dtype, chunk.bounds)
                for group in chunk.layout.groups
                if not plain.isdisjoint(group.slots)
            }
        firsts = range(0, count, self._at_once)
        batches = (self._cut(groups, others, first, min(count, first + self._at_once)) for first in firsts)
        return list(batches) if len(firsts) == 1 else batches  # A few large batches need not wait for the trainer.

    def _assemble(self, column: BatchColumn, chunk: SlabChunk) -> Splitter | None:
        (table, member), *others = column.members
        if table == SOURCE and not others:
            return column.feature.assemble(chunk, member, self)
        chunks = chunk, *chunk.joined
        return column.feature.assemble_joined([Gathered(chunks[table], one) for table, one in column.members], self)

    def _cut(
        self, groups: dict[tuple[int, ...], "_Batches"], others: list[Splitter | None], first: int, stop: int
    ) -> list[Any]:
        by_slot: dict[int, Sequence[Any]] = {}
        with torch.inference_mode(False):
            for slots, tensors in groups.items():
                by_slot.update(zip(slots, tensors.of_each_slot(first, stop, len(slots)), strict=True))
            pairs = zip(self._slots, others, strict=True)
            return self._join([cut(first, stop) if cut else by_slot[slot] for slot, cut in pairs])

    def _join(self, columns: list[Sequence[Any]]) -> list[Any]:
        """From each key's value in each batch to the batches."""
        return list(map(dict, map(zip, repeat(self._keys), zip(*columns, strict=True))))


class PairAssembler(TensorAssembler):
    """`(features, label)`, where the label is the last column."""

    def _join(self, columns: list[Sequence[Any]]) -> list[Any]:
        return [(features, label) for *features, label in zip(*columns, strict=True)]


class _Batches:
    """An array of one or more slots, end to end, in each of which batch i starts at `bounds[i]`."""

    def __init__(self, array: Array, dtype: str, bounds: list[int]) -> None:
        self._tensor, self._bounds = as_tensor(array, dtype), bounds

    def __call__(self, first: int, stop: int) -> Sequence[torch.Tensor]:
        return self.of_each_slot(first, stop, 1)[0]

    def of_each_slot(self, first: int, stop: int, slots: int) -> list[Sequence[torch.Tensor]]:
        bounds = self._bounds
        sizes = list(map(sub, bounds[first + 1 : stop + 1], bounds[first:stop]))
        before, after = bounds[first], bounds[-1] - bounds[stop]
        # One call cuts all the slots; the gaps between the wanted batches become tensors that are dropped.
        between = [after + before] if after + before else []
        # Unlike `split`, this gives each piece its own version counter, so that changing one in place does
        # not break `backward()` through another.
        tensors = self._tensor.unsafe_split_with_sizes([before, *(sizes + between) * (slots - 1), *sizes, after])
        stride = len(sizes) + len(between)
        return [tensors[start : start + len(sizes)] for start in range(1, 1 + slots * stride, stride)]
