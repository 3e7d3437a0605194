"""A gather that is generated for one layout, with its shifts and masks as constants and the permutation inside it.

A thread takes each row's scalars and narrow matrices, and loads each of their words once. The wide matrices of a row
go to a team of neighbouring threads, as many as keep the cost of finding the row small beside that of moving it.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from gpu_shuffle.rows import Layout
from gpu_shuffle.rows.layout import WORD

_MAX_STATEMENTS = 256  # With more, compiling takes seconds, and registers spill.
_MAX_NARROW_BYTES = 256
_THREAD_BYTES = 96  # The least for each thread of a team: six moves, or a warp for 768 floats.

# It has no loop over the grid, out of which the compiler would lift every output's address into registers.
_KERNEL = """
KERNEL gather_rows(const u64* __restrict__ words, {parameters}, i64 count,
                   u8* __restrict__ slab, i64 padded_count, const Field* __restrict__ fields) {{
    const i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    {prologue}
    const auto row_at = [&](i64 i) {{ {find_row} return words + number * {words}; }};
{body}
}}
"""
_INDEXED = {"parameters": "const i64* __restrict__ rows", "prologue": "", "find_row": "const i64 number = rows[i];"}
# `(i + 1) * reciprocal >> 64` is `i / length` while both are below 2**32. A size of 0 stands for no permutation.
_COMPUTED = {
    "parameters": "u64 first, u64 gap, u64 reciprocal, u64 size, i64 bits, i64 height, "
    "u64 k0, u64 k1, u64 k2, u64 k3, u64 k4, u64 k5",
    "prologue": "const Network network = {size, bits, height, {k0, k1, k2, k3, k4, k5}};",
    "find_row": "u64 number = first + i + __umul64hi(i + 1, reciprocal) * gap; "
    "if (size) number = permuted(number, network, false);",
}


class Gather(NamedTuple):
    source: str
    team: int
    """The threads that each row can keep busy."""


class _Slot(NamedTuple):
    """A row of `Layout.slot_table`."""

    straight: int
    width: int
    itemsize: int
    start: int
    least: int
    before_group: int
    before_slot: int

    @property
    def nbytes(self) -> int:
        return self.width * self.itemsize

    def target(self, unit: int) -> str:
        """Row i's output, as units of that many bytes. Groups are aligned to 16."""
        slot = f"slab + padded_count * {self.before_group} + count * {self.before_slot}"
        return f"(({_type(unit)}*)({slot}) + i * {self.nbytes // unit})"


@lru_cache(maxsize=64)
def gather_for(layout: Layout, *, computed: bool) -> Gather | None:
    """For rows that are `computed` from `Runs`, or else listed. None if it would take too long to compile."""
    slots = [slot for slot in map(_Slot._make, layout.slot_table.tolist()) if slot.width]
    narrow = [slot for slot in slots if not slot.straight and slot.nbytes <= _MAX_NARROW_BYTES]
    wide = [slot for slot in slots if slot.straight or slot.nbytes > _MAX_NARROW_BYTES]
    if sum(slot.width for slot in narrow) + 8 * len(wide) > _MAX_STATEMENTS:
        return None
    shift = max(1, sum(slot.nbytes for slot in wide) // _THREAD_BYTES).bit_length() - 1
    by_row, by_team = list(_narrow(layout, narrow)), [_wide(layout, slot, 1 << shift) for slot in wide]
    body = [_part(0, by_row), _part(shift, by_team)] if shift else [_part(0, by_row + by_team)]
    parts = _COMPUTED if computed else _INDEXED
    return Gather(_KERNEL.format(**parts, words=layout.words, body="".join(body)), 1 << shift)


def _part(shift: int, statements: list[str]) -> str:
    if not statements:
        return ""
    head = [f"const i64 i = thread >> {shift};", "[[maybe_unused]] const u64* const row = row_at(i);"]
    return "\n        ".join([f"    if (thread < count << {shift}) {{", *head, *statements]) + "\n    }\n"


def _narrow(layout: Layout, slots: list[_Slot]) -> Iterator[str]:
    """In the order of their words, so that few are held at a time."""
    loaded: set[int] = set()
    for slot in sorted(slots, key=lambda slot: int(layout.fields[slot.start, WORD])):
        fields, unit = layout.fields[slot.start : slot.start + slot.width].tolist(), math.gcd(slot.nbytes, 16)
        together = unit // slot.itemsize
        for index in range(slot.width // together):
            own = fields[index * together :][:together]
            for word in sorted({word for word, _, mask, _ in own if mask} - loaded):
                loaded.add(word)
                yield f"const u64 w{word} = row[{word}];"
            yield f"{slot.target(unit)}[{index}] = {_joined([_value(*field) for field in own], slot.itemsize)};"


def _value(word: int, shift: int, mask: int, base: int) -> str:
    return f"(((w{word} >> {shift}) & {mask:#x}ull) + {base:#x}ull)" if mask else f"{base:#x}ull"


def _joined(values: list[str], itemsize: int) -> str:
    """Neighbouring elements as one unit."""
    size = len(values) * itemsize
    if size == 16:
        half = len(values) // 2
        return f"Pair{{{_joined(values[:half], itemsize)}, {_joined(values[half:], itemsize)}}}"
    shifted = (f"(u64)({_type(itemsize)}){value} << {8 * itemsize * place}" for place, value in enumerate(values))
    return f"({_type(size)})({' | '.join(shifted)})"


def _wide(layout: Layout, slot: _Slot, team: int) -> str:
    """A loop in which neighbouring threads write neighbouring units."""
    unit = math.gcd(slot.nbytes, 16) if slot.straight == slot.itemsize else slot.itemsize
    if not slot.straight:
        value = f"unpack(row[fields[{slot.start} + j].word], fields[{slot.start} + j])"
    elif slot.straight < slot.itemsize:
        value = f"{_source(slot, slot.straight)}[j] + {slot.least % 2**64:#x}ull"
    elif unit == 16 and (layout.row_bytes | slot.start) % 16:  # Packed rows are aligned only to 8 bytes.
        value = f"Pair{{{_source(slot, 8)}[2 * j], {_source(slot, 8)}[2 * j + 1]}}"
    else:
        value = f"{_source(slot, unit)}[j]"
    units, move = slot.nbytes // unit, f"{slot.target(unit)}[j] = ({_type(unit)})({value});"
    body = f"const i64 j = turn * {team} + (thread & {team - 1}); if (j < {units}) {move}"
    return f"#pragma unroll 6\n        for (i64 turn = 0; turn < {-(-units // team)}; turn++) {{ {body} }}"


def _source(slot: _Slot, unit: int) -> str:
    return f"((const {_type(unit)}*)(row + {slot.start // 8}))"


def _type(nbytes: int) -> str:
    return "Pair" if nbytes == 16 else f"u{8 * nbytes}"
