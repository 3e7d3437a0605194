"""Kernels that lay several keys' lists out key by key, within each batch."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import slab_array
from gpu_shuffle.backends.cuda.jit import launch
from gpu_shuffle.backends.cuda.lists import tile_threads
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.rows import offsets_of
from gpu_shuffle.rows.jagged import KeyedRows, KeyMajor


def key_major(backend: Backend, tables: Sequence[KeyedRows], bounds: NDArray[np.int64]) -> KeyMajor:
    keys, batches = sum(len(table.keys) for table in tables), len(bounds) - 1
    columns = np.full((len(tables), keys), -1, np.int64)
    for own, table in zip(columns, tables, strict=True):
        own[table.keys] = np.arange(len(table.keys))
    key_bounds = offsets_of(np.repeat(np.diff(bounds), keys))
    batch_bounds, key_bounds, *own_columns = backend.upload_all([bounds * keys, key_bounds, *columns])
    shapes = [
        (table.counts, own, len(table.keys), keys, batch_bounds, batches)
        for table, own in zip(tables, own_columns, strict=True)
    ]
    lengths = backend.empty(int(bounds[-1]) * keys, np.int64)
    for shape in shapes:
        launch("key_major_lengths", tile_threads(len(lengths)), *shape, lengths)
    offsets = offsets_of(lengths, backend.xp)
    edges = backend.download(offsets[key_bounds])
    values = slab_array(backend, (int(edges[-1]),), tables[0].scalars.dtype)
    for table, shape in zip(tables, shapes, strict=True):
        sources = table.num_lists, table.items, table.starts, table.scalars, values.itemsize
        launch("key_major_values", tile_threads(len(values)), *shape, *sources, offsets, values)
    return KeyMajor(values, lengths, backend.batch_offsets(offsets, batch_bounds), edges)
