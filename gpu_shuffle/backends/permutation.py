"""The keys and shape of the stateless permutation. Changing either changes every order.

It is a Feistel network over a grid of `2**bits` by `height` cells, just larger than `size`. An index
that lands outside the range is sent through again until it is inside (cycle-walking).
"""

import struct
from dataclasses import dataclass
from hashlib import blake2b
from typing import TypeAlias

from gpu_shuffle.rows import Array

ROUNDS = 12  # Eight leave a measurable bias in pairs.
MAX_SIZE = 2**60  # Keeps the sum of two heights within 32 bits.


@dataclass(frozen=True)
class Permutation:
    size: int
    keys: tuple[int, ...]
    """One 32-bit key for each round."""

    @classmethod
    def keyed(cls, size: int, seed: int, epoch: int, purpose: str = "") -> "Permutation":
        """`purpose`, of up to 16 bytes, makes permutations for one seed and epoch independent."""
        if not 0 < size <= MAX_SIZE:
            raise ValueError(f"A shuffle takes from 1 to 2**60 rows, got {size}.")
        digest = blake2b(struct.pack("<QQ", seed, epoch), digest_size=4 * ROUNDS, person=purpose.encode())
        return cls(size, struct.unpack(f"<{ROUNDS}I", digest.digest()))

    @property
    def bits(self) -> int:
        # Grids under 16 by 16 mix too slowly.
        return max(4, ((self.size - 1).bit_length() + 1) // 2)

    @property
    def height(self) -> int:
        # Even, because an odd height biases the permutation's parity.
        return max(16, 2 * -(-self.size >> (self.bits + 1)))


@dataclass(frozen=True)
class Runs:
    """Row numbers that need no array: `count` runs of `length` numbers, `stride` apart, through any permutation."""

    first: int
    length: int
    stride: int = 0
    count: int = 1
    permutation: Permutation | None = None

    def __len__(self) -> int:
        return self.length * self.count


RowNumbers: TypeAlias = "Array | Runs"
