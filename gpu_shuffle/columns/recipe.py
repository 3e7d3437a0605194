"""All of a loader's features together: what to read, and how it becomes a block."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.arrow import from_arrow
from gpu_shuffle.backends.blocks import Block, Note, fitting_layout
from gpu_shuffle.backends.layout import Layout, Range, layout_of, union
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.backends.vectors import Array, Lists, Vector
from gpu_shuffle.columns.binding import bind
from gpu_shuffle.columns.features import DenseFeature, Feature, Input, Item
from gpu_shuffle.columns.host_steps import SparkVectorsToLists, Tokenize
from gpu_shuffle.columns.numbers import Context
from gpu_shuffle.columns.specs import Spec
from gpu_shuffle.columns.stored import StoredFeature
from gpu_shuffle.common import arrow_types, dtypes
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
        self.list_row_bytes = sum(_list_bytes(feature, stored_bytes, self.types) for feature in self.features)
        """An estimate of one row's share of a block's lists."""
        self.guess = layout_of(
            tuple(slot for feature in self.features for slot in feature.slots),
            tuple(span for feature in self.features for span in _guess_ranges(feature, scan)),
        )
        """The layout that the source's statistics suggest."""
        grows = any(isinstance(input.step, SparkVectorsToLists | Tokenize) for input in self.inputs)
        encoded_bytes = self.guess.unpacked_row_bytes + self.list_row_bytes
        self.expansion = max(1.0, encoded_bytes * (2 if grows else 1) / sum(stored_bytes.values()))
        """How much larger a piece gets between decoding and packing."""

    @property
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
        layout, rows = fitting_layout(self.guess, lanes), vectors[self.inputs[0]].size
        words = room if room is not None and layout == self.guess else backend.empty((rows, layout.words), np.uint64)
        backend.pack(layout, lanes, words)
        return Block(layout, words, tuple(lists), frozenset(notes))

    def release(self) -> None:
        """Free what only encoding needs."""
        for feature in self.features:
            for coding in feature.codings:
                coding.release()

    def may_be_null(self, layout: Layout, member: Member) -> bool:
        """Whether a stored feature has nulls anywhere in data of this layout."""
        lane = sum(len(slot.lane_widths) for slot in layout.slots[: member.slots.start])
        return layout.ranges[lane] != (1, 1)


def _list_bytes(feature: Feature, stored_bytes: Mapping[str, float], types: Mapping[str, pa.DataType]) -> float:
    if not feature.list_kinds:
        return 0.0
    column = feature.inputs[0].column
    offsets = 8 * len(feature.list_kinds)
    if isinstance(feature, StoredFeature):
        return offsets + stored_bytes[column]
    leaf = next(arrow_types.leaves(types[column]))
    stored_item = 4 if arrow_types.is_text(leaf) or leaf.bit_width <= 32 else 8  # A token is about 4 bytes.
    items = min(stored_bytes[column] / stored_item, getattr(feature, "max_length", None) or math.inf)
    return offsets + items * dtypes.carrier(feature.list_kinds[0].dtype).itemsize


def _guess_ranges(feature: Feature, scan: Scan) -> Iterator[Range]:
    if isinstance(feature, DenseFeature):
        yield from (_item_range(item, scan) if feature.slots[0].ranged else None for item in feature.items)
    elif isinstance(feature, StoredFeature):
        low, high, has_nulls = scan.statistics(feature.column)
        yield None if has_nulls is None else (int(not has_nulls), 1)
        known = pa.types.is_integer(feature.held_type) and not feature.categories and isinstance(low, int)
        for slot in feature.slots[1:]:
            yield _clip(union([(low, high), (0, 0) if has_nulls else None]), slot.dtype) if known else None


def _item_range(item: Item, scan: Scan) -> Range:
    conversion = item.conversion
    if item.coding is not None:
        return _clip((0, item.coding.largest), conversion.dtype)
    if conversion.dtype == "bool":
        return 0, 1
    if not pa.types.is_integer(conversion.stored):
        return None
    low, high, has_nulls = scan.statistics(item.input.column)
    if not isinstance(low, int):
        return None
    filled = conversion.fill is not None and has_nulls is not False
    return _clip(union([(low, high), (int(conversion.fill),) * 2 if filled else None]), conversion.dtype)


def _clip(span: Range, dtype: str) -> Range:
    """Statistics can be wrong, and can cover rows that a filter removes."""
    if span is None:
        return None
    low, high = max(span[0], dtypes.limits(dtype)[0]), min(span[1], dtypes.limits(dtype)[1])
    return (low, high) if low <= high else None
