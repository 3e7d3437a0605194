"""Counting a column's values for a vocabulary, and ranking them."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.columns import counting
from gpu_shuffle.columns.coding import check_categorical
from gpu_shuffle.columns.host_steps import DecimalsToIntegers
from gpu_shuffle.common import arrow_types
from gpu_shuffle.sources.fragments import DecodeRequest, Projection
from gpu_shuffle.sources.scan import Scan


def counted_projection(scan: Scan, column: str) -> Projection:
    type = scan.type_of(column)
    projection = Projection(column, DecimalsToIntegers() if pa.types.is_decimal(arrow_types.item_type(type)) else None)
    check_categorical(column, arrow_types.item_type(projection.result_type(type)))
    return projection


def count_values(
    projection: Projection, scan: Scan, gpu: Backend | None, min_count: int = 1, max_size: int | None = None
) -> pa.Table:
    """Distinct `values` and their `counts`. Those that `ranked` would leave out may be missing."""
    request = gpu and DecodeRequest(gpu, [projection], {projection.column: scan.type_of(projection.column)})
    on_device = request and scan.decodes_on_device(request)
    total = counting.most_frequent(scan, request, min_count, max_size) if request and on_device else None
    return _counted_by_arrow(scan, projection) if total is None else total


def ranked(total: pa.Table, min_count: int, max_size: int | None) -> list[Any]:
    total = total.filter(pc.greater_equal(total["counts"], min_count))
    ordered = total.sort_by([("counts", "descending"), ("values", "ascending")])
    values: list[Any] = ordered["values"][:max_size].to_pylist()
    return values


def _counted_by_arrow(scan: Scan, projection: Projection) -> pa.Table:
    counts: list[pa.Table] = []
    for stored in scan.read(projection.column):
        piece = projection.apply(getattr(stored, "storage", stored), scan.description)
        items = piece.flatten() if arrow_types.is_list(piece.type) else piece
        counts.append(pa.Table.from_struct_array(items.drop_null().value_counts()))
        if sum(map(len, counts[1:])) > max(counting.MERGE_AFTER, len(counts[0])):
            counts = [add_up(counts)]
    return add_up(counts)


def add_up(counts: list[pa.Table]) -> pa.Table:
    summed = pa.concat_tables(counts).group_by("values").aggregate([("counts", "sum")])
    return pa.table({"values": summed["values"], "counts": summed["counts_sum"]})
