"""Finding strings and integers among others, on any back end."""

import numpy as np

from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.rows import Array, Vector, offsets_of
from gpu_shuffle.rows.vectors import Lookup


def as_keys(items: Vector) -> Vector:
    """Integers of every width as int64, so that a hash does not depend on how the id was stored."""
    if items.values is None:
        return Vector(items.size, offsets=items.offsets, children=items.children)
    values = items.values
    return Vector(items.size, values=values.view(np.int64) if values.dtype.itemsize == 8 else values.astype(np.int64))


def lookup_of(backend: Backend, items: Vector) -> Lookup:
    """`items` are on the device, and none is null."""
    xp, keys, bits = backend.xp, as_keys(items), max(1, items.size.bit_length())
    hashes = backend.hash_items(keys)
    places = xp.argsort(hashes)
    hashes = hashes[places]
    if items.size:
        directory = offsets_of(xp.bincount((hashes >> np.uint64(64 - bits)).view(np.int64), minlength=1 << bits), xp)
    else:
        directory = xp.zeros(3, np.int64)  # CuPy cannot count nothing.
    return Lookup(64 - bits, directory, hashes, places, keys)


def places_in(backend: Backend, lookup: Lookup, items: Vector) -> Array:
    """Each item's place plus 1, or 0 if it is null or not there."""
    keys = as_keys(items)
    places = backend.look_up([lookup], keys, backend.hash_items(keys))
    return places if items.valid is None else places * items.valid
