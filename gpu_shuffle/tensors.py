"""From a chunk to dicts of torch tensors, with no copy."""

from collections.abc import Hashable, Sequence
from itertools import repeat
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


class RaggedBatch(NamedTuple):
    """Row i is `values[offsets[i] : offsets[i + 1]]`."""

    values: torch.Tensor
    offsets: torch.Tensor


class PaddedBatch(NamedTuple):
    """Row i is `values[i, : lengths[i]]`."""

    values: torch.Tensor
    lengths: torch.Tensor


class TensorAssembler:
    def __init__(self, recipe: Recipe) -> None:
        self._keys: list[Hashable] = list(recipe.members)
        self._members = list(recipe.members.values())
        self._stored_slots = {
            slot
            for member in self._members
            if isinstance(member.feature, StoredFeature)
            for slot in range(member.slots.start, member.slots.stop)
        }

    def stream(self, backend: Backend) -> Any:
        return None if backend.device == "cpu" else torch.cuda.current_stream(backend.device)

    def __call__(self, chunk: Chunk) -> list[Any]:
        # Batches are ordinary tensors, even if this thread happens to be validating.
        with torch.inference_mode(False):
            return self._join(self._columns(chunk))

    def _join(self, columns: list[Sequence[Any]]) -> list[Any]:
        return list(map(dict, map(zip, repeat(self._keys), zip(*columns, strict=True))))

    def _columns(self, chunk: Chunk) -> list[Sequence[Any]]:
        """For each key, its value in each batch."""
        count, rows = len(chunk.sizes), chunk.bounds[-1]
        by_slot: dict[int, Sequence[torch.Tensor]] = {}
        for group in chunk.layout.groups:
            if not self._stored_slots.issuperset(group.slots):
                pieces = _split(group.view(chunk.slab, rows), group.dtype, chunk.sizes * len(group.slots))
                for place, slot in enumerate(group.slots):
                    by_slot[slot] = pieces[place * count : (place + 1) * count]
        return [_column(chunk, member, by_slot) for member in self._members]


class PairAssembler(TensorAssembler):
    """`(features, label)`, where the label is the last column."""

    def _join(self, columns: list[Sequence[Any]]) -> list[Any]:
        return [(features, label) for *features, label in zip(*columns, strict=True)]


def _column(chunk: Chunk, member: Member, by_slot: dict[int, Sequence[torch.Tensor]]) -> Sequence[Any]:
    feature = member.feature
    if isinstance(feature, ListFeature):
        lists, dtype = chunk.lists[member.lists.start], feature.item.conversion.dtype
        return _padded(chunk, lists, dtype, feature.padding) if feature.padding else _ragged(chunk, lists, dtype)
    if isinstance(feature, StoredFeature):
        return python_lists(chunk, member, feature)
    return by_slot[member.slots.start]


def _split(array: Array, dtype: str, sizes: list[int]) -> Sequence[torch.Tensor]:
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)  # type: ignore[attr-defined]
    if dtype == "bfloat16":
        tensor = tensor.view(torch.bfloat16)
    # Unlike `split`, this gives each piece its own version counter, so that changing one in place does
    # not break `backward()` through another.
    return tensor.unsafe_split_with_sizes(sizes)


def _ragged(chunk: Chunk, lists: ChunkLists, dtype: str) -> list[RaggedBatch]:
    offsets, bounds = lists.host_offsets, chunk.bounds
    edges = offsets[bounds]
    counts = [size + 1 for size in chunk.sizes]
    # A bound between two batches ends the one and starts the other, so it is there twice.
    rebased = np.insert(offsets, bounds[1:-1], edges[1:-1]) - np.repeat(edges[:-1], counts)
    values = _split(lists.values(), dtype, np.diff(edges).tolist())
    return list(map(RaggedBatch, values, _split(chunk.backend.upload(rebased), "int64", counts)))


def _padded(chunk: Chunk, lists: ChunkLists, dtype: str, padding: Padding) -> list[PaddedBatch]:
    sizes, lengths = chunk.sizes, np.diff(lists.host_offsets)
    widths = -(-np.maximum.reduceat(lengths, chunk.bounds[:-1]) // padding.multiple_of) * padding.multiple_of
    starts = offsets_of(np.repeat(widths, sizes))
    cells = lists.allocate(int(starts[-1]))
    as_bits(cells).fill(bits_of(padding.value, dtype))
    lists.copy_to(cells, chunk.backend.upload(starts))
    flat = _split(cells, dtype, (widths * sizes).tolist())
    values = map(torch.Tensor.view, flat, sizes, widths.tolist())
    return list(map(PaddedBatch, values, _split(chunk.backend.upload(lengths), "int64", sizes)))
