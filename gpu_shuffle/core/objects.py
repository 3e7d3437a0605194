"""Stored features as Python lists and as DataFrames."""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.arrow import to_arrow
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.columns.recipe import Member, Recipe
from gpu_shuffle.columns.stored import StoredFeature
from gpu_shuffle.core.chunks import Chunk

_CHUNK_COLUMNS = 2048  # Over all of a chunk's frames.


def python_lists(chunk: Chunk, member: Member, feature: StoredFeature) -> list[list[Any]]:
    """For each batch, a list of its rows' strings."""
    download = chunk.backend.download
    slots = [download(slot) for slot in chunk.slots[member.slots]]
    lists = [download(part.values()) for part in chunk.lists[member.lists]]
    array = to_arrow(feature.rebuild(np, slots, lists), feature.type)
    rows = (array if feature.fill is None else array.fill_null(feature.fill)).to_pylist()
    return [rows[first:stop] for first, stop in pairwise(chunk.bounds)]


class FrameAssembler:
    """pandas DataFrames on the CPU, and cuDF's on a GPU."""

    object_bytes = 0

    def __init__(self, recipe: Recipe) -> None:
        self._members = [(m, m.feature) for m in recipe.members.values() if isinstance(m.feature, StoredFeature)]
        self._categories: dict[str, Any] = {}
        self.max_batches = max(1, _CHUNK_COLUMNS // len(self._members))

    def stream(self, backend: Backend) -> None:
        """cuDF works on the default stream."""

    def __call__(self, chunk: Chunk) -> list[list[Any]]:
        backend, values = chunk.backend, [part.values() for part in chunk.lists]
        first_lanes = list(accumulate((len(slot.lane_widths) for slot in chunk.layout.slots), initial=0))
        # The layout is that of all the data, so a column is nullable in every batch or in none.
        schema = pa.schema(
            pa.field(feature.column, feature.held_type, chunk.layout.ranges[first_lanes[member.slots.start]] != (1, 1))
            for member, feature in self._members
        )
        frames = []
        for first, stop in pairwise(chunk.bounds):
            slots = [slot[first:stop] for slot in chunk.slots]
            lists = [
                items[int(part.host_offsets[first]) : int(part.host_offsets[stop])]
                for items, part in zip(values, chunk.lists, strict=True)
            ]
            columns = {f.column: f.rebuild(backend.xp, slots[m.slots], lists[m.lists]) for m, f in self._members}
            frame = backend.to_frame(columns, schema)
            for _, feature in self._members:
                if feature.categories is not None:
                    frame[feature.column] = self._categorical(backend, frame[feature.column], feature)
            frames.append(frame)
        return [frames]

    def _categorical(self, backend: Backend, codes: Any, feature: StoredFeature) -> Any:
        if feature.column not in self._categories and feature.categories:
            self._categories[feature.column] = backend.category_type(feature.categories.items, feature.ordered)
        return backend.to_categorical(codes, self._categories[feature.column])
