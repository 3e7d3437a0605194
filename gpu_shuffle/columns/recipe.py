"""All of a loader's features together: what to read, and how it becomes a block."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.arrow import from_arrow
from gpu_shuffle.backends.blocks import Block, Note, fitting_layout
from gpu_shuffle.backends.layout import layout_of
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.backends.vectors import Array, Lists, Vector
from gpu_shuffle.columns import estimates
from gpu_shuffle.columns.binding import bind
from gpu_shuffle.columns.features import Feature
from gpu_shuffle.columns.host_steps import Input, SparkVectorsToLists, Tokenize
from gpu_shuffle.columns.numbers import Context
from gpu_shuffle.columns.specs import Spec
from gpu_shuffle.common.digests import digest
from gpu_shuffle.sources.scan import Scan


class Member(NamedTuple):
    """A feature, and which of a block's slots and lists are its own."""

    feature: Feature
    slots: slice
    lists: slice


class Recipe:
    """It holds no rows and is picklable."""

    def __init__(self, specs: Mapping[Hashable, Spec], scan: Scan) -> None:
        features = {key: bind(spec, scan) for key, spec in specs.items()}
        self.members: dict[Hashable, Member] = {}
        slots = lists = 0
        for key, feature in features.items():
            ends = slots + len(feature.slots), lists + len(feature.list_kinds)
            self.members[key] = Member(feature, slice(slots, ends[0]), slice(lists, ends[1]))
            slots, lists = ends
        self.features = list(features.values())
        self.inputs = list(dict.fromkeys(input for feature in self.features for input in feature.inputs))
        self.types = {input.column: scan.type_of(input.column) for input in self.inputs}
        self.list_kinds = [kind for feature in self.features for kind in feature.list_kinds]
        stored_bytes = {name: scan.row_bytes(name) for name in self.types}
        columns = [feature.inputs[0].column for feature in self.features]
        self.list_row_bytes = sum(
            estimates.list_bytes(feature, self.types[column], stored_bytes[column])
            for feature, column in zip(self.features, columns, strict=True)
        )
        """An estimate of one row's share of a block's lists."""
        self.guess = layout_of(
            tuple(slot for feature in self.features for slot in feature.slots),
            tuple(span for feature in self.features for span in estimates.lane_ranges(feature, scan)),
        )
        """The layout that the source's statistics suggest."""
        grows = any(isinstance(input.step, SparkVectorsToLists | Tokenize) for input in self.inputs)
        encoded_bytes = self.guess.unpacked_row_bytes + self.list_row_bytes
        self.expansion = max(1.0, encoded_bytes * (2 if grows else 1) / sum(stored_bytes.values()))
        """How much larger a piece gets between decoding and packing."""

    @cached_property
    def guess_is_complete(self) -> bool:
        return all(span or not slot.ranged for (slot, _), span in zip(self.guess.lanes, self.guess.ranges, strict=True))

    @property
    def row_bytes(self) -> float:
        """An estimate of one packed row, its lists included."""
        return max(1.0, self.guess.row_bytes + self.list_row_bytes)

    def fingerprint(self) -> str | None:
        """What identifies the blocks that it makes of given rows, or None if nothing does."""
        for input in self.inputs:
            if isinstance(input.step, Tokenize) and input.step.tokenizer.fingerprint() is None:
                return None
        return digest([repr(feature) for feature in self.features])

    def upload(self, backend: Backend, piece: Mapping[str, pa.Array], where: str) -> dict[Input, Vector]:
        """The inputs whose columns are in `piece`, taken through their host steps and onto the device."""
        vectors = {
            input: from_arrow(input.apply(piece[input.column], where)) for input in self.inputs if input.column in piece
        }
        if backend.device == "cpu":
            return vectors
        uploaded = iter(backend.upload_all([array for vector in vectors.values() for array in vector.arrays()]))
        return {input: vector.map(lambda _: next(uploaded)) for input, vector in vectors.items()}

    def pack(self, backend: Backend, vectors: Mapping[Input, Vector], where: str, room: Array | None = None) -> Block:
        """A block of `vectors`. Its words go to `room`, if that is given and the guess holds them."""
        notes: set[Note] = set()
        context = Context(backend, where, notes)
        lanes: list[Array] = []
        lists: list[Lists] = []
        for feature in self.features:
            own_lanes, own_lists = feature.encode(context, [vectors[input] for input in feature.inputs])
            lanes += own_lanes
            lists += own_lists
        rows = vectors[self.inputs[0]].size
        if self.guess_is_complete:
            words = backend.empty((rows, self.guess.words), np.uint64) if room is None else room
            if backend.try_pack(self.guess, lanes, words):
                return Block(self.guess, words, tuple(lists), frozenset(notes))
        layout = fitting_layout(self.guess, lanes)
        words = backend.empty((rows, layout.words), np.uint64)
        backend.pack(layout, lanes, words)
        return Block(layout, words, tuple(lists), frozenset(notes))

    def release(self) -> None:
        """Free what only encoding needs."""
        for feature in self.features:
            for coding in feature.codings:
                coding.release()
