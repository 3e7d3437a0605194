"""From a chunk to dicts of torch tensors, with no copy."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import repeat
from operator import sub
from typing import Any, NamedTuple

import numpy as np
import torch

from gpu_shuffle.backends.arrow import offsets_of
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.backends.vectors import Array
from gpu_shuffle.columns.features import ListFeature, Padding
from gpu_shuffle.columns.numbers import bits_of
from gpu_shuffle.columns.recipe import Member, Recipe
from gpu_shuffle.columns.stored import StoredFeature
from gpu_shuffle.common.dtypes import as_bits
from gpu_shuffle.core.chunks import Chunk, ChunkLists
from gpu_shuffle.core.objects import python_lists

_HANDFUL_OBJECTS = 512  # Python looks for garbage after every 700 new objects.
_MIN_HANDFUL = 8
_STRING_BYTES = 64  # What Python adds to each.

Cutter = Callable[[int, int], Sequence[Any]]
"""Gives one key's values in a range of a chunk's batches."""


class RaggedBatch(NamedTuple):
    """Row i is `values[offsets[i] : offsets[i + 1]]`."""

    values: torch.Tensor
    offsets: torch.Tensor


class PaddedBatch(NamedTuple):
    """Row i is `values[i, : lengths[i]]`."""

    values: torch.Tensor
    lengths: torch.Tensor


class TensorAssembler:
    """Arrays are finished for a whole chunk, but cut into tensors a handful of batches at a time.

    Thousands of tensors waiting in a queue would set off full garbage collections, which stop the trainer too.
    """

    max_batches = 2048

    def __init__(self, recipe: Recipe) -> None:
        self._keys: list[Hashable] = list(recipe.members)
        self._members = list(recipe.members.values())
        objects = 1 + sum(3 if isinstance(member.feature, ListFeature) else 1 for member in self._members)
        self._handful = max(_MIN_HANDFUL, _HANDFUL_OBJECTS // objects)
        stored = [member for member in self._members if isinstance(member.feature, StoredFeature)]
        self._stored_slots = {slot for member in stored for slot in range(member.slots.start, member.slots.stop)}
        self.object_bytes = _STRING_BYTES * len(stored)

    def stream(self, backend: Backend) -> Any:
        return None if backend.device == "cpu" else torch.cuda.current_stream(backend.device)

    def __call__(self, chunk: Chunk) -> Iterable[list[Any]]:
        count, rows = len(chunk.sizes), chunk.bounds[-1]
        # Batches are ordinary tensors, even if this thread happens to be validating.
        with torch.inference_mode(False):
            groups = {
                group.slots: _Pieces(group.view(chunk.slab, rows), group.dtype, chunk.bounds)
                for group in chunk.layout.groups
                if not self._stored_slots.issuperset(group.slots)
            }
            others = [_cutter(chunk, member) for member in self._members]
        firsts = range(0, count, self._handful)
        handfuls = (self._cut(groups, others, first, min(count, first + self._handful)) for first in firsts)
        return list(handfuls) if len(firsts) == 1 else handfuls  # A few large batches need not wait for the trainer.

    def _cut(
        self, groups: dict[tuple[int, ...], "_Pieces"], others: list[Cutter | None], first: int, stop: int
    ) -> list[Any]:
        by_slot: dict[int, Sequence[Any]] = {}
        with torch.inference_mode(False):
            for slots, pieces in groups.items():
                by_slot.update(zip(slots, pieces.of_each_slot(first, stop, len(slots)), strict=True))
            pairs = zip(self._members, others, strict=True)
            return self._join([cut(first, stop) if cut else by_slot[member.slots.start] for member, cut in pairs])

    def _join(self, columns: list[Sequence[Any]]) -> list[Any]:
        """From each key's value in each batch to the batches."""
        return list(map(dict, map(zip, repeat(self._keys), zip(*columns, strict=True))))


class PairAssembler(TensorAssembler):
    """`(features, label)`, where the label is the last column."""

    def _join(self, columns: list[Sequence[Any]]) -> list[Any]:
        return [(features, label) for *features, label in zip(*columns, strict=True)]


class _Pieces:
    """An array of one or more slots, end to end, in each of which batch i starts at `bounds[i]`."""

    def __init__(self, array: Array, dtype: str, bounds: list[int]) -> None:
        tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)  # type: ignore[attr-defined]
        self._tensor = tensor.view(torch.bfloat16) if dtype == "bfloat16" else tensor
        self._bounds = bounds

    def __call__(self, first: int, stop: int) -> Sequence[torch.Tensor]:
        return self.of_each_slot(first, stop, 1)[0]

    def of_each_slot(self, first: int, stop: int, slots: int) -> list[Sequence[torch.Tensor]]:
        bounds = self._bounds
        sizes = list(map(sub, bounds[first + 1 : stop + 1], bounds[first:stop]))
        before, after = bounds[first], bounds[-1] - bounds[stop]
        # One call cuts all the slots; the stretches between the wanted batches become tensors that are dropped.
        between = [after + before] if after + before else []
        # Unlike `split`, this gives each piece its own version counter, so that changing one in place does
        # not break `backward()` through another.
        pieces = self._tensor.unsafe_split_with_sizes([before, *(sizes + between) * (slots - 1), *sizes, after])
        stride = len(sizes) + len(between)
        return [pieces[start : start + len(sizes)] for start in range(1, 1 + slots * stride, stride)]


def _cutter(chunk: Chunk, member: Member) -> Cutter | None:
    """None for a member that is one slot of a group."""
    feature = member.feature
    if isinstance(feature, ListFeature):
        lists, dtype = chunk.lists[member.lists.start], feature.item.conversion.dtype
        return _padded(chunk, lists, dtype, feature.padding) if feature.padding else _ragged(chunk, lists, dtype)
    if isinstance(feature, StoredFeature):
        strings = python_lists(chunk, member, feature)
        return lambda first, stop: strings[first:stop]
    return None


def _ragged(chunk: Chunk, lists: ChunkLists, dtype: str) -> Cutter:
    bounds, counts = chunk.bounds, np.add(chunk.sizes, 1)
    edges = lists.host_offsets[bounds]
    # A bound between two batches ends the one and starts the other, so it is there twice.
    rebased = np.insert(lists.host_offsets, bounds[1:-1], edges[1:-1]) - np.repeat(edges[:-1], counts)
    values = _Pieces(lists.values(), dtype, edges.tolist())
    offsets = _Pieces(chunk.backend.upload(rebased), "int64", offsets_of(counts).tolist())
    return lambda first, stop: list(map(RaggedBatch, values(first, stop), offsets(first, stop)))


def _padded(chunk: Chunk, lists: ChunkLists, dtype: str, padding: Padding) -> Cutter:
    sizes, row_lengths = chunk.sizes, np.diff(lists.host_offsets)
    widths = -(-np.maximum.reduceat(row_lengths, chunk.bounds[:-1]) // padding.multiple_of) * padding.multiple_of
    starts = offsets_of(np.repeat(widths, sizes))
    cells = lists.allocate(int(starts[-1]))
    as_bits(cells).fill(bits_of(padding.value, dtype))
    lists.copy_to(cells, chunk.backend.upload(starts))
    flat = _Pieces(cells, dtype, starts[chunk.bounds].tolist())
    lengths = _Pieces(chunk.backend.upload(row_lengths), "int64", chunk.bounds)

    def cut(first: int, stop: int) -> list[PaddedBatch]:
        values = map(torch.Tensor.view, flat(first, stop), sizes[first:stop], widths[first:stop].tolist())
        return list(map(PaddedBatch, values, lengths(first, stop)))

    return cut
