"""What a source's footers suggest of its packed rows, before any is read. Nothing here need be right."""

import math
from collections.abc import Iterator

import pyarrow as pa

from gpu_shuffle.backends.layout import Range, union
from gpu_shuffle.columns.features import DenseFeature, Feature, Item, ListFeature
from gpu_shuffle.columns.stored import StoredFeature
from gpu_shuffle.common import arrow_types, dtypes
from gpu_shuffle.sources.scan import Scan


def list_bytes(feature: Feature, type: pa.DataType, stored_bytes: float) -> float:
    """One row's share of the feature's lists, from the type and size of the column that they come from."""
    offsets = 8 * len(feature.list_kinds)
    if not isinstance(feature, ListFeature):
        return offsets and offsets + stored_bytes
    leaf = next(arrow_types.leaves(type))
    stored_item = 4 if arrow_types.is_text(leaf) or leaf.bit_width <= 32 else 8  # A token is about 4 bytes.
    items = min(stored_bytes / stored_item, feature.max_length or math.inf)
    return offsets + items * dtypes.carrier(feature.list_kinds[0].dtype).itemsize


def lane_ranges(feature: Feature, scan: Scan) -> Iterator[Range]:
    if isinstance(feature, DenseFeature):
        ranged = feature.slots[0].ranged
        yield from (_item_range(item, scan) if ranged else None for item in feature.items)
    elif isinstance(feature, StoredFeature):
        low, high, has_nulls = scan.statistics(feature.column)
        yield None if has_nulls is None else (int(not has_nulls), 1)
        for slot in feature.slots[1:]:
            if feature.categories:
                yield 0, max(0, feature.categories.largest - 1)
            elif slot.dtype == "bool":
                yield 0, 1
            elif pa.types.is_integer(feature.type) and low is not None:
                yield _clip(union([(low, high), (0, 0) if has_nulls else None]), slot.dtype)
            else:
                yield None


def _item_range(item: Item, scan: Scan) -> Range:
    conversion = item.conversion
    if item.coding is not None:
        return _clip((0, item.coding.largest), conversion.dtype)
    if conversion.dtype == "bool":
        return 0, 1
    low, high, has_nulls = (
        (0, 1, None) if pa.types.is_boolean(conversion.stored) else scan.statistics(item.input.column)
    )
    if low is None or not math.isfinite(high - low):
        return None
    filled = conversion.fill is not None and has_nulls is not False
    return _clip(union([(int(low), int(high)), (int(conversion.fill),) * 2 if filled else None]), conversion.dtype)


def _clip(span: Range, dtype: str) -> Range:
    """Statistics can be wrong, and can cover rows that a filter removes."""
    if span is None:
        return None
    least, greatest = dtypes.limits(dtype)
    low, high = max(span[0], least), min(span[1], greatest)
    return (low, high) if low <= high else None
