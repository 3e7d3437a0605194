"""Decoded columns, in a form that holds NumPy or CuPy arrays alike."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""An array on a back end's device."""


@dataclass(frozen=True)
class Vector:
    """Numbers have `values`; lists have `offsets` and one child; structs have a child for each field.

    A string is a list of uint8. Offsets are int64, start at 0 and end at the child's size, and a null
    list is empty. A decimal is a row of uint64 words. What lies under a null number is arbitrary.
    """

    size: int
    valid: Array | None = None
    """One bool for each item, or None if no item is null."""
    values: Array | None = None
    offsets: Array | None = None
    children: tuple["Vector", ...] = ()

    def arrays(self) -> Iterator[Array]:
        """Every array, in the order that `map` visits them."""
        yield from (array for array in (self.valid, self.values, self.offsets) if array is not None)
        for child in self.children:
            yield from child.arrays()

    def present(self, xp: Any) -> Array | None:
        """`valid`, with NaN counted as null."""
        if self.values is None or self.values.dtype.kind != "f":
            return self.valid
        numbers = ~xp.isnan(self.values)
        return numbers if self.valid is None else numbers & self.valid

    def map(self, function: Callable[[Array], Array]) -> "Vector":
        valid, values, offsets = (
            None if array is None else function(array) for array in (self.valid, self.values, self.offsets)
        )
        return Vector(self.size, valid, values, offsets, tuple(c.map(function) for c in self.children))


class Lists(NamedTuple):
    """A list for each row: row i is `values[offsets[i] : offsets[i + 1]]`, and offsets start at 0."""

    values: Array
    offsets: Array


def offsets_of(lengths: Array, xp: Any = np) -> Array:
    """`xp` is the library of `lengths`."""
    offsets = xp.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = xp.cumsum(lengths)
    return offsets


class Lookup(NamedTuple):
    """A vocabulary sorted by hash.

    The entries whose hashes have `h >> shift == b` are `directory[b] : directory[b + 1]`. Strings are
    compared too; XXH64 maps 8-byte values one to one, so for integers equal hashes settle it.
    """

    shift: int
    directory: Array
    hashes: Array
    places: Array
    """Each entry's index in `items`."""
    items: Vector
