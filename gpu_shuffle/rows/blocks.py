"""Blocks of packed rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpu_shuffle.rows.layout import Layout
from gpu_shuffle.rows.vectors import Array, Lists


class DeferredWarning(NamedTuple):
    """Something about a column's values that the user is warned of once."""

    kind: str
    column: str


@dataclass(frozen=True)
class Block:
    layout: Layout
    words: Array
    """uint64, of shape (rows, layout.words)."""
    lists: tuple[Lists, ...] = ()
    warnings: frozenset[DeferredWarning] = frozenset()

    @classmethod
    def from_arrays(cls, layout: Layout, arrays: Sequence[Array], warnings: frozenset[DeferredWarning]) -> "Block":
        return cls(layout, arrays[0], tuple(map(Lists, arrays[1::2], arrays[2::2])), warnings)

    def __len__(self) -> int:
        return len(self.words)

    @property
    def arrays(self) -> tuple[Array, ...]:
        """The words, then each list's values and offsets."""
        return self.words, *(array for lists in self.lists for array in lists)

    @property
    def nbytes(self) -> int:
        return sum(int(array.nbytes) for array in self.arrays)
