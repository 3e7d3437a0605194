"""Counting a column's values on the device, by sorting their hashes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.blocks import concatenate_vectors, take_vector
from gpu_shuffle.backends.lookups import as_keys, lookup_of, places_in
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common import arrow_types
from gpu_shuffle.rows import Array, Vector, to_arrow
from gpu_shuffle.sources.fragments import DecodeRequest
from gpu_shuffle.sources.scan import Scan

MERGE_AFTER = 1 << 22
"""Counts that wait before they are added up."""


class _Counts(NamedTuple):
    items: Vector
    counts: Array

    def take(self, backend: Backend, rows: Array) -> "_Counts":
        return _Counts(take_vector(backend, self.items, rows), self.counts[rows])


class _CollisionError(Exception):
    pass


def most_frequent(scan: Scan, request: DecodeRequest, min_count: int, max_size: int | None) -> pa.Table | None:
    """The `values` and `counts` of a vocabulary, and of any strings that tie with its last.

    None if two strings share a hash, or the device has no room for the distinct values.
    """
    backend, (projection,), parts = request.backend, request.projections, list[_Counts]()
    type = projection.result_type(request.types[projection.column])
    try:
        for piece in scan.pieces(request):
            with backend.background():
                items = piece.vectors()[projection]
                items = items.children[0] if arrow_types.is_list(type) else items
                if items.valid is not None:
                    items = take_vector(backend, items, backend.xp.flatnonzero(items.valid))
                parts.append(_add_up(backend, [_Counts(items, backend.xp.ones(items.size, np.int64))]))
                if sum(len(part.counts) for part in parts[1:]) > max(MERGE_AFTER, len(parts[0].counts)):
                    parts = [_add_up(backend, parts)]
        with backend.background():
            items, counts = _largest(backend, _add_up(backend, parts), min_count, max_size)
            values = to_arrow(items.map(backend.download), arrow_types.item_type(type))
            return pa.table({"values": values, "counts": backend.download(counts)})
    except (_CollisionError, MemoryError):
        return None


def _add_up(backend: Backend, parts: Sequence[_Counts]) -> _Counts:
    xp, items = backend.xp, concatenate_vectors(backend, [part.items for part in parts])
    counts = xp.concatenate([part.counts for part in parts])
    if not items.size:
        return _Counts(items, counts)
    hashes = backend.hash_items(as_keys(items))
    order = xp.argsort(hashes)
    hashes = hashes[order]
    lasts = xp.flatnonzero(xp.concatenate([hashes[1:] != hashes[:-1], xp.ones(1, np.bool_)]))
    totals = xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(counts[order])[lasts]])
    distinct = take_vector(backend, items, order[lasts])
    if items.values is None and not places_in(backend, lookup_of(backend, distinct), items).all():
        raise _CollisionError
    return _Counts(distinct, totals[1:] - totals[:-1])


def _largest(backend: Backend, total: _Counts, min_count: int, max_size: int | None) -> _Counts:
    xp = backend.xp
    if max_size and len(total.counts) > max_size:
        if total.items.values is not None:
            by_value = xp.argsort(total.items.values)
            total = total.take(backend, by_value[xp.argsort(-total.counts[by_value])[:max_size]])
        else:
            min_count = max(min_count, int(xp.sort(total.counts)[-max_size]))
    return total.take(backend, xp.flatnonzero(total.counts >= min_count))
