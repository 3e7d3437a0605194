"""The length of a column's equal-length lists, which Parquet's types do not record."""

import pyarrow as pa

from gpu_shuffle.columns.features import unequal_lists
from gpu_shuffle.columns.host_steps import Input, SparkVectorsToLists
from gpu_shuffle.common import arrow_types
from gpu_shuffle.sources.row_groups import RowGroup
from gpu_shuffle.sources.scan import Scan

_SAMPLE_BYTES = 1 << 18


def list_lengths(input: Input, type: pa.DataType, scan: Scan) -> tuple[int, ...]:
    """The length of each level of lists in `type`, which is what `input` gives. Loading checks every row."""
    lengths, level = list[int](), type
    while isinstance(level, pa.FixedSizeListType):
        lengths, level = [*lengths, level.list_size], level.value_type
    if not arrow_types.is_list(level):
        return tuple(lengths)
    if not arrow_types.is_list(type.value_type) and (length := _from_remote_footers(input, scan)):
        return (length,)
    types = {input.column: scan.type_of(input.column)}
    for part in scan.parts:
        for piece in part.read(types, _SAMPLE_BYTES):
            found = _from_rows(input, piece[input.column], part.segment.where)
            if found is not None:
                return found
    raise ValueError(
        f"Column {input.column!r} has only null lists, so its width is unknown. Write it as fixed-size "
        "lists, load it with Ragged, or leave it out with columns=."
    )


def _from_remote_footers(input: Input, scan: Scan) -> int | None:
    """This spares a download. Local rows cost little to read, and show unequal lists sooner."""
    if scan.filtered:
        return None
    lengths = set()
    for part in scan.sample:
        group, name = part.segment, input.column
        if not isinstance(group, RowGroup) or group.parent.file.is_local:
            return None
        if isinstance(input.step, SparkVectorsToLists):
            low, high, _ = group.statistics(f"{name}.size")
            if low is not None:  # Only sparse vectors have a size.
                lengths |= {low, high}
                continue
            name = f"{name}.values"
        length, rest = divmod(group.list_items(name), group.num_rows)
        # A null or empty list counts as one null item.
        if rest or group.statistics(name).has_nulls is not False:
            return None
        lengths.add(length)
    length = lengths.pop()
    return length if not lengths and 0 < length <= SparkVectorsToLists.max_size else None


def _from_rows(input: Input, array: pa.Array, where: str) -> tuple[int, ...] | None:
    lengths: list[int] = []
    array = array.drop_null()
    if isinstance(input.step, SparkVectorsToLists):
        array = input.apply(array[:1], where)
    nested = arrow_types.is_list(arrow_types.item_type(array.type))
    while arrow_types.is_list(array.type):
        fixed = pa.types.is_fixed_size_list(array.type)
        found = [array.type.list_size] if fixed else array.value_lengths().drop_null().unique().to_pylist()
        if len(found) > 1:
            raise unequal_lists(input.column, where, (found[0], found[1]), nested)
        if not found and 0 not in lengths:
            return None
        lengths.append(found[0] if found else 0)
        array = array.flatten()
    return tuple(lengths)
