"""The features of one table together: what to read, and how it becomes a block."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gpu_shuffle.backends.blocks import fitting_layout
from gpu_shuffle.columns.base import Context, Feature, Member, Spec
from gpu_shuffle.columns.column import Column
from gpu_shuffle.common import checks
from gpu_shuffle.common.digests import digest
from gpu_shuffle.rows import Array, Block, Lists, Vector
from gpu_shuffle.rows.layout import layout_from_json
from gpu_shuffle.sources.fragments import Piece
from gpu_shuffle.sources.scan import Scan


def specs_of(columns: Any) -> dict[Hashable, Spec]:
    """The `columns` argument as a spec for each key of a batch."""
    if not isinstance(columns, Mapping):
        names = list(columns) if hasattr(columns, "__iter__") and not isinstance(columns, str | set) else [None]
        if not all(isinstance(name, str) for name in names):
            raise TypeError(
                f"columns must be None, a list of names, or a dict of key to name or spec, got {columns!r}."
            )
        if (repeated := checks.repeated(names)) is not None:
            raise ValueError(f"The column {repeated!r} is named twice. To load it twice, use a dict with two keys.")
        columns = {name: name for name in names}
    if not columns:
        raise ValueError("columns is empty. Name at least one, or pass None for all.")
    for key, spec in columns.items():
        if not isinstance(spec, str | Spec):
            raise TypeError(f"columns[{key!r}] must be a name, or a spec such as Column or Stack, got {spec!r}.")
    return {key: Column(spec) if isinstance(spec, str) else spec for key, spec in columns.items()}


def bind(specs: Mapping[Hashable, Spec], scan: Scan) -> tuple[Scan, dict[Hashable, Feature]]:
    """With the scan whose types the features have."""
    scan = scan.as_whole(name for spec in specs.values() for name in spec.whole_columns())
    return scan, {key: spec.bind(scan) for key, spec in specs.items()}


def members_of(features: Mapping[Hashable, Feature]) -> dict[Hashable, Member]:
    members, slots, lists = {}, 0, 0
    for key, feature in features.items():
        ends = slots + len(feature.slots), lists + len(feature.list_kinds)
        members[key] = Member(feature, slice(slots, ends[0]), slice(lists, ends[1]))
        slots, lists = ends
    return members


def encode_all(
    features: Iterable[Feature], context: Context, vectors_of: Callable[[Feature], Sequence[Vector]]
) -> tuple[list[Array], list[Lists]]:
    inputs: list[Array] = []
    lists: list[Lists] = []
    for feature in features:
        own_inputs, own_lists = feature.encode(context, vectors_of(feature))
        inputs += own_inputs
        lists += own_lists
    return inputs, lists


def fingerprint_of(features: Collection[Feature]) -> str | None:
    known = all(step.key() for feature in features for _, step in feature.projections if step)
    return digest([feature.key() for feature in features]) if known else None


class RowEncoder:
    """It holds no rows and is picklable."""

    def __init__(
        self, by_key: Mapping[Hashable, Feature], scan: Scan, known_ranges: Callable[[str | None], Any] | None = None
    ) -> None:
        """`known_ranges` takes its fingerprint, and may spare it reading every fragment's statistics."""
        self._features = features = list(by_key.values())
        self.members = members_of(by_key)
        self.projections = list(dict.fromkeys(one for feature in features for one in feature.projections))
        self.types = {column: scan.type_of(column) for column, _ in self.projections}
        self.list_kinds = [kind for feature in features for kind in feature.list_kinds]
        stored_bytes = sum(map(scan.row_bytes, self.types))
        self.list_row_bytes = sum(feature.list_bytes(scan) for feature in features)
        """An estimate of one row's share of a block's lists."""
        known = known_ranges and known_ranges(self.fingerprint())
        ranges = known or [span for feature in features for span in feature.ranges(scan)]
        self.guess = layout_from_json(tuple(slot for feature in features for slot in feature.slots), ranges)
        """The layout that the source's statistics suggest."""
        self.computed_row_bytes = sum(feature.computed_row_bytes for feature in features)
        self.unpacked_row_bytes = self.guess.unpacked_row_bytes + self.list_row_bytes + self.computed_row_bytes
        copies = 2 if any(step and step.grows for _, step in self.projections) else 1
        self.expansion = max(1.0, self.unpacked_row_bytes * copies / stored_bytes)
        """How much larger a piece gets between decoding and packing."""

    @cached_property
    def guess_is_complete(self) -> bool:
        inputs = zip(self.guess.inputs, self.guess.ranges, strict=True)
        return all(span or not slot.ranged or not width for (slot, width), span in inputs)

    @property
    def row_bytes(self) -> float:
        """An estimate of one packed row, its lists included."""
        return max(1.0, self.guess.row_bytes + self.list_row_bytes)

    def fingerprint(self) -> str | None:
        """What identifies the blocks that it makes of given rows, or None if nothing does."""
        return fingerprint_of(self._features)

    def pack(self, context: Context, piece: Piece, room: Array | None = None) -> Block:
        """The block's words go to `room`, if that is given and the guess holds them."""
        backend, context = context.backend, replace(context, where=piece.where, warnings=set())
        vectors = piece.vectors()
        inputs, lists = encode_all(self._features, context, lambda own: [vectors[one] for one in own.projections])
        if self.guess_is_complete:
            words = backend.empty((piece.num_rows, self.guess.words), np.uint64) if room is None else room
            if backend.try_pack(self.guess, inputs, words):
                return Block(self.guess, words, tuple(lists), frozenset(context.warnings))
        layout = fitting_layout(self.guess, inputs)
        words = backend.empty((piece.num_rows, layout.words), np.uint64)
        backend.pack(layout, inputs, words)
        return Block(layout, words, tuple(lists), frozenset(context.warnings))
