"""Counting values, by sorting their hashes."""

import threading
from collections.abc import Sequence

import numpy as np

from gpu_shuffle.backends.blocks import concatenate_vectors, take_vector
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.backends.lookups import as_keys, lookup_of, places_in
from gpu_shuffle.backends.protocol import Backend, Counts, HashCollisionError
from gpu_shuffle.rows import Vector

MERGE_AFTER = 1 << 22
"""Counts that wait before they are added up."""


class SortingCounter:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._parts, self._lock = backend, list[Counts](), threading.Lock()

    def add(self, items: Vector) -> None:
        with self._lock:
            self._parts.append(_add_up(self._backend, [Counts(items, cp.ones(items.size, np.int64))]))
            if sum(len(part.counts) for part in self._parts[1:]) > max(MERGE_AFTER, len(self._parts[0].counts)):
                self._parts = [self.total()]

    def total(self) -> Counts:
        return _add_up(self._backend, self._parts)


def _add_up(backend: Backend, parts: Sequence[Counts]) -> Counts:
    items = concatenate_vectors(backend, [part.items for part in parts])
    counts = cp.concatenate([part.counts for part in parts])
    if not items.size:
        return Counts(items, counts)
    hashes = backend.hash_items(as_keys(items))
    order = cp.argsort(hashes)
    hashes = hashes[order]
    lasts = cp.flatnonzero(cp.concatenate([hashes[1:] != hashes[:-1], cp.ones(1, np.bool_)]))
    totals = cp.concatenate([cp.zeros(1, np.int64), cp.cumsum(counts[order])[lasts]])
    distinct = take_vector(backend, items, order[lasts])
    if items.values is None and not places_in(backend, lookup_of(backend, distinct), items).all():
        raise HashCollisionError
    return Counts(distinct, totals[1:] - totals[:-1])
