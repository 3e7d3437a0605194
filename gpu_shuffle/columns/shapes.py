"""Equal-length lists: their length, which Parquet's types do not record, and their items."""

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.blocks import take_vector
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.columns.base import Context
from gpu_shuffle.columns.host_steps import SparkVectorsToLists
from gpu_shuffle.common import arrow_types
from gpu_shuffle.rows import Array, Vector
from gpu_shuffle.sources.fragments import Projection
from gpu_shuffle.sources.scan import Scan

_SAMPLE_BYTES = 1 << 18


def list_lengths(projection: Projection, type: pa.DataType, scan: Scan, *, ragged: bool = False) -> tuple[int, ...]:
    """The length of each level of lists in `type`, which is what `projection` gives. Loading checks every row.

    With `ragged`, the outermost level is left out.
    """
    lengths, level = list[int](), type.value_type if ragged else type
    while isinstance(level, pa.FixedSizeListType):
        lengths, level = [*lengths, level.list_size], level.value_type
    if not arrow_types.is_list(level):
        return tuple(lengths)
    name, stored, scan = projection.column, scan.type_of(projection.column), scan.storing(projection.column)
    if scan.members and not ragged:
        _check_members(scan, name)
    if not arrow_types.is_list(type.value_type) and (length := _from_remote_footers(projection, scan)):
        return (length,)
    for fragment in scan.fragments:
        whole = (piece[name] for piece in fragment.read({name: stored}, _SAMPLE_BYTES))
        for array in fragment.sample_items(name, stored, _SAMPLE_BYTES) if ragged else whole:
            found = _from_rows(projection, array, fragment.where, ragged)
            if found is not None:
                return found
    if ragged:
        raise ValueError(
            f"Column {projection.column!r} has no inner list, so their length is unknown. Write it as lists of "
            "fixed-size lists, or leave it out with columns=."
        )
    raise ValueError(
        f"Column {projection.column!r} has only null lists, so its width is unknown. Write it as fixed-size "
        "lists, load it with Ragged, or leave it out with columns=."
    )


def list_items(context: Context, lists: Vector, length: int, column: str, *, nested: bool) -> Vector:
    """The items of equal-length lists, with `length` nulls for each null list."""
    xp = context.backend.xp
    offsets: Array = lists.offsets
    lengths, items = offsets[1:] - offsets[:-1], lists.children[0]
    wrong = lengths != length if lists.valid is None else (lengths != length) & lists.valid
    if wrong.any():
        raise _unequal_lists(column, context.where, (length, int(lengths[wrong][0])), nested)
    if lists.valid is None or length == 0:
        return items
    valid = (lists.valid.reshape(-1, 1) & xp.ones((1, length), np.bool_)).reshape(-1)
    if items.size == 0:
        return _nulls_like(context.backend, items, valid)
    # A null list borrows a neighbour's items, so at the next level a null list need not be empty.
    places = (offsets[:-1].reshape(-1, 1) + xp.arange(length, dtype=np.int64)).reshape(-1)
    spread = take_vector(context.backend, items, xp.minimum(places, items.size - 1))
    valid = valid if spread.valid is None else valid & spread.valid
    return Vector(spread.size, valid, spread.values, spread.offsets, spread.children)


def _check_members(scan: Scan, name: str) -> None:
    sizes = {type.list_size: where for where, type in scan.stored_types(name) if pa.types.is_fixed_size_list(type)}
    if len(sizes) > 1:
        one, other, *_ = sizes
        raise _unequal_lists(name, f"{sizes[one]} and {sizes[other]}", (one, other), nested=False)


def _from_remote_footers(projection: Projection, scan: Scan) -> int | None:
    """This spares a download. Local rows cost little to read, and show unequal lists sooner."""
    if scan.filters:
        return None
    lengths = set()
    for fragment in scan.sample:
        name = projection.column
        if fragment.remote_list_items(name) is None:
            return None
        if isinstance(projection.step, SparkVectorsToLists):
            low, high, _ = fragment.statistics(f"{name}.size")
            if low is not None:  # Only sparse vectors have a size.
                lengths |= {low, high}
                continue
            name = f"{name}.values"
        length, rest = divmod(fragment.remote_list_items(name) or 0, fragment.stored_rows)
        # A null or empty list counts as one null item.
        if rest or fragment.statistics(name).has_nulls is not False:
            return None
        lengths.add(length)
    length = lengths.pop()
    return length if not lengths and 0 < length <= SparkVectorsToLists.max_size else None


def _from_rows(projection: Projection, array: pa.Array, where: str, in_list: bool) -> tuple[int, ...] | None:
    lengths: list[int] = []
    array = array.drop_null()
    if isinstance(projection.step, SparkVectorsToLists):
        array = projection.apply(array[:1], where)
    nested = in_list or arrow_types.is_list(arrow_types.item_type(array.type))
    while arrow_types.is_list(array.type):
        fixed = pa.types.is_fixed_size_list(array.type)
        found = [array.type.list_size] if fixed else array.value_lengths().drop_null().unique().to_pylist()
        if len(found) > 1:
            raise _unequal_lists(projection.column, where, (found[0], found[1]), nested)
        if not found and 0 not in lengths:
            return None
        lengths.append(found[0] if found else 0)
        array = array.flatten()
    return tuple(lengths)


def _unequal_lists(column: str, where: str, lengths: tuple[int, int], nested: bool) -> ValueError:
    remedy = "Write it as plain lists" if nested else f"Load it with Ragged({column!r}) or Padded({column!r})"
    return ValueError(
        f"Column {column!r} has lists of different lengths ({lengths[0]} and {lengths[1]}) in {where}, so it is "
        f"no matrix. {remedy}, or leave it out with columns=."
    )


def _nulls_like(backend: Backend, empty: Vector, valid: Array) -> Vector:
    if empty.values is not None:
        return Vector(len(valid), valid, backend.xp.zeros(len(valid), empty.values.dtype))
    return Vector(len(valid), valid, None, backend.xp.zeros(len(valid) + 1, np.int64), empty.children)
