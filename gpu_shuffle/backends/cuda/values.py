"""Casts, hashes, vocabulary look-ups and null masks."""

from collections.abc import Sequence

import numpy as np

from gpu_shuffle.backends.cuda.jit import launch
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.common import dtypes
from gpu_shuffle.rows import Array, Vector
from gpu_shuffle.rows.vectors import Lookup

_EXPONENT_BITS = {"float16": 5, "bfloat16": 8, "float32": 8, "float64": 11}
_MASK_PADDING = 64  # libcudf reads masks in words, and pads them to this many bytes.


def cast_to_float(values: Array, source: str, target: str) -> Array:
    result = cp.empty(values.shape, dtypes.carrier(target))
    given = values.itemsize, values.dtype.kind in "if", _EXPONENT_BITS.get(source, 0)
    wanted = result.itemsize, _EXPONENT_BITS[target], dtypes.NAN_BITS[target]
    launch("cast_to_float", values.size, values, values.size, *given, result, *wanted)
    return result


def hash_items(items: Vector) -> Array:
    hashes = cp.empty(items.size, np.uint64)
    if items.offsets is None:
        launch("hash_integers", items.size, items.values, items.size, hashes)
    else:
        launch("hash_strings", items.size, *_arrays(items), items.size, hashes)
    return hashes


def look_up(lookups: Sequence[Lookup], items: Vector, hashes: Array) -> Array:
    codes, count = cp.empty(items.size, np.int64), items.size // len(lookups)
    data, offsets = _arrays(items)
    for run, lookup in enumerate(lookups):
        table, first = (lookup.shift, lookup.directory, lookup.hashes, lookup.places), run * count
        strings = items.offsets is not None, *_arrays(lookup.items), data, offsets[first:]
        launch("look_up", count, *table, *strings, hashes[first:], count, codes[first:])
    return codes


def unpack_mask(mask: Array, first: int, count: int) -> Array:
    """A bool for each of `count` bits."""
    valid = cp.empty(count, np.bool_)
    launch("unpack_mask", count, mask, first, count, valid)
    return valid


def pack_mask(valid: Array) -> Array:
    mask = cp.empty(-(-len(valid) // (8 * _MASK_PADDING)) * _MASK_PADDING, np.uint8)
    launch("pack_mask", len(mask), valid, len(valid), mask, len(mask))
    return mask


def _arrays(items: Vector) -> tuple[Array, Array]:
    """The bytes and their offsets. Integers stand in for both, since CuPy passes no null pointer."""
    return (items.values, items.values) if items.offsets is None else (items.children[0].values, items.offsets)
