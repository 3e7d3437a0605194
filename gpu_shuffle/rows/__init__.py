"""The data model: column vectors, the bit layout, and blocks. It knows no device library."""

from gpu_shuffle.rows.arrow import from_arrow, to_arrow
from gpu_shuffle.rows.blocks import Block, DeferredWarning
from gpu_shuffle.rows.layout import Layout, Range, Slot
from gpu_shuffle.rows.vectors import Array, Lists, Vector, offsets_of

__all__ = [
    "Array", "Block", "DeferredWarning", "Layout", "Lists", "Range", "Slot", "Vector", "from_arrow", "offsets_of",
    "to_arrow",
]  # fmt: skip
