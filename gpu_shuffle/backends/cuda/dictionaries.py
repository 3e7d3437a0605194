"""Dictionary encoding, by sorting hashes."""

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.blocks import take_vector
from gpu_shuffle.backends.cpu import dictionaries as on_host
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.backends.lookups import as_keys, lookup_of, places_in
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common.dtypes import as_bits
from gpu_shuffle.rows import Array, Vector, to_arrow


def dictionary_encode(backend: Backend, items: Vector, type: pa.DataType) -> tuple[Array, pa.Array]:
    keys = _as_integers_or_strings(items)
    firsts = _first_of_each_hash(backend, keys)
    places = places_in(backend, lookup_of(backend, take_vector(backend, keys, firsts)), keys)
    found = int(cp.count_nonzero(places))
    if found < (items.size if items.valid is None else int(cp.count_nonzero(items.valid))):
        # Two strings share a hash, so the second is not in the dictionary.
        codes, dictionary = on_host.dictionary_encode(items.map(backend.download), type)
        return backend.upload(codes), dictionary
    dictionary = to_arrow(take_vector(backend, items, firsts).map(backend.download), type)
    codes = cp.where(places > 0, places - 1, len(firsts)).astype(np.int32)
    return codes, pa.concat_arrays([dictionary, pa.nulls(int(found < items.size), type)])


def _as_integers_or_strings(items: Vector) -> Vector:
    if items.values is None:
        return items
    if items.values.ndim == 1:
        return Vector(items.size, items.valid, as_bits(items.values))
    data = items.values.ravel().view(np.uint8)  # A decimal has several words.
    offsets = cp.arange(items.size + 1) * (8 * items.values.shape[1])
    return Vector(items.size, items.valid, offsets=offsets, children=(Vector(len(data), values=data),))


def _first_of_each_hash(backend: Backend, keys: Vector) -> Array:
    """Ascending row numbers, with no null among them."""
    rows = cp.arange(keys.size) if keys.valid is None else cp.flatnonzero(keys.valid)
    if not len(rows):
        return rows
    hashes = backend.hash_items(as_keys(keys))[rows]
    order = cp.argsort(hashes)  # It is stable.
    hashes = hashes[order]
    return cp.sort(rows[order[cp.concatenate([cp.ones(1, np.bool_), hashes[1:] != hashes[:-1]])]])
