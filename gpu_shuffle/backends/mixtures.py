"""The closed form of `Mix`: which source a position is of, and which of its rows. Changing it changes that order.

The sources are the leaves of a balanced tree. Of a node's first n turns, `(n * fraction + 2**63) >> 64` go to its left
child, which is its share to within half a turn. So any run of positions has each source in its share to within the
tree's depth. A source's turns go through one permutation after another; the keys of *cycle* c are SplitMix64's outputs
`6c` to `6c + 5` for the source's key.

Turns are counted from the start of epoch 0, here in Python's integers. A kernel gets a table of where each node stands
at one position, and counts from there in 64 bits.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.permutation import Permutation

# The columns of a table, which has a row for each node, with the root first. A leaf's LEFT is 0. Its rows are SIZE from
# FIRST_ROW on, and it has DRAWN so many of them in its present CYCLE.
LEFT, RIGHT, FRACTION, PHASE, SIZE, BITS, HEIGHT, FIRST_ROW, KEY, CYCLE, DRAWN = range(NODE_WORDS := 11)

_ONE = 1 << 64


class Leaf(NamedTuple):
    rows: range
    key: int


class Turns(NamedTuple):
    """A leaf's, over some positions."""

    leaf: Leaf
    turns: range
    """Counted from the table's own position."""
    path: list[int]
    """The nodes from the root to it."""


class Mixture(NamedTuple):
    """A node of the tree."""

    children: tuple["Mixture", ...] = ()
    fraction: int = 0
    leaf: Leaf = Leaf(range(1), 0)

    @classmethod
    def of(cls, leaves: Sequence[Leaf], shares: Sequence[Fraction]) -> "Mixture":
        if not (half := len(leaves) // 2):
            return cls(leaf=leaves[0])
        children = cls.of(leaves[:half], shares[:half]), cls.of(leaves[half:], shares[half:])
        return cls(children, _ONE * sum(shares[:half]) // sum(shares))

    def table(self, turn: int) -> NDArray[np.int64]:
        nodes: list[list[int]] = []
        self._list(turn, nodes)
        return np.array(nodes, np.uint64).view(np.int64)

    def _list(self, turn: int, nodes: list[list[int]]) -> int:
        (rows, key), number = self.leaf, len(nodes)
        lefts, phase = divmod(turn * self.fraction + _ONE // 2, _ONE)
        grid, (cycle, drawn) = Permutation(len(rows), ()), divmod(turn, len(rows))
        nodes.append(
            [0, 0, self.fraction, phase, len(rows), grid.bits, grid.height, rows.start, key, cycle % _ONE, drawn]
        )
        for side, (child, own) in enumerate(zip(self.children, (lefts, turn - lefts), strict=False)):
            nodes[number][side] = child._list(own, nodes)
        return number


def turns_in(table: NDArray[np.int64], positions: range, rows: range) -> list[Turns]:
    """Of the leaves that have any of those rows, and any turn at those positions."""
    nodes, found = table.view(np.uint64).tolist(), []

    def descend(path: list[int], turns: range) -> None:
        node = nodes[path[-1]]
        if node[LEFT]:
            first, stop = ((end * node[FRACTION] + node[PHASE]) // _ONE for end in (turns.start, turns.stop))
            descend([*path, node[LEFT]], range(first, stop))
            descend([*path, node[RIGHT]], range(turns.start - first, turns.stop - stop))
        elif turns and node[FIRST_ROW] < rows.stop and rows.start < node[FIRST_ROW] + node[SIZE]:
            found.append(Turns(Leaf(range(node[FIRST_ROW], node[FIRST_ROW] + node[SIZE]), node[KEY]), turns, path))

    descend([0], positions)
    return found
