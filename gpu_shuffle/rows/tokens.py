"""A token row: a window or a pack as one list of 32-bit words, from which the gather makes each `Part`.

    header   tokens' bits | HAS_BASE | documents << DOCUMENTS_SHIFT
    base     two words, if there is one: it is added to every token
    marks    how many masks there are; each document's end; each mask's start and end
    tokens   as many as the last document's end

Marks and tokens are bit streams, lowest bit first, and each starts a word. A window's last document ends at
`length + 1`, and its target is simply the next token. In a pack, a document's last token has no target, and neither
have the places in a mask. A row says all this itself, so rows of different sources can lie in one block.
"""

from enum import IntEnum
from typing import NamedTuple

HAS_BASE, DOCUMENTS_SHIFT = 128, 8
MAX_LENGTH = 2**24 - 1
NO_TARGET = -100  # What torch's losses ignore.


class Part(IntEnum):
    INPUT, TARGET, POSITION, SEGMENT = range(4)

    @property
    def needs_documents(self) -> bool:
        """Whether a window has to keep where its documents end."""
        return self in (Part.POSITION, Part.SEGMENT)


class Packing(NamedTuple):
    """How the integers of a range lie in a bit stream."""

    bits: int
    """From 1 to 32, or 64."""
    base: int

    @classmethod
    def of(cls, low: int, high: int) -> "Packing":
        bits = max(1, (high - low).bit_length())
        if bits > 32:
            return cls(64, 0)
        return cls(bits, 0 if low >= 0 and high.bit_length() <= bits else low)


def mark_bits(length: int) -> int:
    return (length + 1).bit_length()
