"""Counting columns' values for vocabularies, and ranking them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import take_vector
from gpu_shuffle.backends.choice import host_backend
from gpu_shuffle.backends.protocol import Backend, Counts, HashCollisionError
from gpu_shuffle.columns.coding import check_categorical
from gpu_shuffle.columns.host_steps import as_categories
from gpu_shuffle.columns.passes import kept_items, map_pieces
from gpu_shuffle.common import arrow_types
from gpu_shuffle.rows import Array, Vector, from_arrow, to_arrow
from gpu_shuffle.sources.fragments import Projection
from gpu_shuffle.sources.scan import Scan


def counted_projection(scan: Scan, column: str, tokenizer: Any) -> Projection:
    projection = as_categories(column, scan.type_of(column), tokenizer)
    check_categorical(column, arrow_types.item_type(projection.result_type(scan.type_of(column))))
    return projection


def count_values(
    projections: Sequence[Projection], scan: Scan, gpu: Backend | None, min_count: int = 1, max_size: int | None = None
) -> list[pa.Table]:
    """For each, distinct `values` and their `counts`. Those that `ranked` would leave out may be missing."""
    if gpu:
        with suppress(HashCollisionError, MemoryError):
            return _counted(projections, scan, gpu, min_count, max_size)
    return _counted(projections, scan, host_backend(), min_count, max_size)


def projected(projection: Projection, counted: pa.Table, where: str) -> pa.Table:
    """From what `Source.open_counting` gave."""
    table = counted.set_column(0, "values", projection.apply(counted["values"].combine_chunks(), where)).drop_null()
    return table if arrow_types.is_text(table["values"].type) else add_up([table])


def add_up(counts: Sequence[pa.Table]) -> pa.Table:
    summed = pa.concat_tables(counts).group_by("values").aggregate([("counts", "sum")])
    return pa.table({"values": summed["values"], "counts": summed["counts_sum"]})


def ranked(total: pa.Table, min_count: int, max_size: int | None) -> pa.Table:
    total = total.filter(pc.greater_equal(total["counts"], min_count))
    by_value = _ascending(total["values"].combine_chunks())
    return total.take(by_value[np.argsort(-total["counts"].to_numpy()[by_value], kind="stable")[:max_size]])


def _ascending(values: pa.Array) -> NDArray[np.integer]:
    """NumPy sorts integers several times as fast as Arrow sorts anything, so strings try their first 8 bytes."""
    vector = from_arrow(values)
    if vector.offsets is None:
        return np.argsort(np.asarray(vector.values))
    data = np.concatenate([np.asarray(vector.children[0].values), np.zeros(8, np.uint8)])
    spare_bits = (64 - 8 * np.minimum(np.diff(vector.offsets), 8)).astype(np.uint64)
    starts = np.ndarray(len(data) - 7, ">u8", data, strides=(1,))[vector.offsets[:-1]] >> spare_bits << spare_bits
    order = np.argsort(starts)
    return order if np.diff(starts[order]).all() else np.asarray(pc.sort_indices(values))


def _counted(
    projections: Sequence[Projection], scan: Scan, backend: Backend, min_count: int, max_size: int | None
) -> list[pa.Table]:
    types = {one: one.result_type(scan.type_of(one.column)) for one in projections}
    counters = {one: backend.counter() for one in projections}

    def count(vectors: Mapping[Projection, Vector], where: str) -> None:
        for projection, counter in counters.items():
            items = vectors[projection].children[0] if arrow_types.is_list(types[projection]) else vectors[projection]
            counter.add(kept_items(backend, items))

    for _ in map_pieces(scan, backend, projections, count):
        pass
    tables = []
    for projection, type in types.items():
        with backend.background():
            items, counts = _largest(backend, counters.pop(projection).total(), min_count, max_size)
            values = to_arrow(items.map(backend.download), arrow_types.item_type(type))
            tables.append(pa.table({"values": values, "counts": backend.download(counts)}))
    return tables


def _largest(backend: Backend, total: Counts, min_count: int, max_size: int | None) -> Counts:
    """With any strings that tie with the last."""

    def take(rows: Array) -> Counts:
        return Counts(take_vector(backend, total.items, rows), total.counts[rows])

    xp = backend.xp
    if max_size and len(total.counts) > max_size:
        min_count = max(min_count, int(xp.sort(total.counts)[-max_size]))
    if min_count > 1:
        total = take(xp.flatnonzero(total.counts >= min_count))
    if max_size and len(total.counts) > max_size and total.items.values is not None:
        by_value = xp.argsort(total.items.values)
        total = take(by_value[xp.argsort(-total.counts[by_value], kind="stable")[:max_size]])
    return total
