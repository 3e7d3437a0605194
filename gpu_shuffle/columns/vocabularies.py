"""Fitting a vocabulary."""

from functools import cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.backends.choice import default_gpu
from gpu_shuffle.columns import counting
from gpu_shuffle.columns.coding import check_categorical
from gpu_shuffle.columns.host_steps import DecimalsToIntegers
from gpu_shuffle.common import arrow_types, checks
from gpu_shuffle.sources.fragments import DecodeRequest, Projection
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.sources.scan import Scan


def vocabulary(source: Any, column: str, *, min_count: int = 1, max_size: int | None = None) -> list[Any]:
    """A column's distinct values, or its lists' items: the most frequent first, ties by value.

    Nulls are left out, as are values seen fewer than `min_count` times and those past `max_size`.
    """
    min_count, max_size = checks.integer("min_count", min_count, 1), checks.optional_integer("max_size", max_size, 1)
    gpu = cache(default_gpu)
    scan = open_source(source, None, gpu).as_whole([checks.column_name("column", column)])
    type = scan.type_of(column)
    projection = Projection(column, DecimalsToIntegers() if pa.types.is_decimal(arrow_types.item_type(type)) else None)
    check_categorical(column, arrow_types.item_type(projection.result_type(type)))
    total, request = None, (backend := gpu()) and DecodeRequest(backend, [projection], {column: type})
    if request and scan.decodes_on_device(request):
        total = counting.most_frequent(scan, request, min_count, max_size)
    total = _counted_by_arrow(scan, projection) if total is None else total
    total = total.filter(pc.greater_equal(total["counts"], min_count))
    ranked = total.sort_by([("counts", "descending"), ("values", "ascending")])
    values: list[Any] = ranked["values"][:max_size].to_pylist()
    return values


def _counted_by_arrow(scan: Scan, projection: Projection) -> pa.Table:
    counts: list[pa.Table] = []
    for stored in scan.read(projection.column):
        piece = projection.apply(getattr(stored, "storage", stored), scan.description)
        items = piece.flatten() if arrow_types.is_list(piece.type) else piece
        counts.append(pa.Table.from_struct_array(items.drop_null().value_counts()))
        if sum(map(len, counts[1:])) > max(counting.MERGE_AFTER, len(counts[0])):
            counts = [_add_up(counts)]
    return _add_up(counts)


def _add_up(counts: list[pa.Table]) -> pa.Table:
    summed = pa.concat_tables(counts).group_by("values").aggregate([("counts", "sum")])
    return pa.table({"values": summed["values"], "counts": summed["counts_sum"]})
