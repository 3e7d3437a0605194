"""Finding how a column spells its dates or numbers, by trying each way on all its cells."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.sources.text.inference import Converter, converter_for

_DAYS = ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d/%b/%Y", "%d/%B/%Y")
_CLOCKS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f")
_TIMES = (
    *(clock + zone for clock in _CLOCKS for zone in ("", "%z", " %z")),
    *(clock.replace("%H", "%I") + half for clock in _CLOCKS for half in ("%p", " %p")),
)
_DAY_AND_TIME = re.compile(r"(\d+(.).*?)(?:([ T])(\d\d?:.*))?")


class Spelling(NamedTuple):
    """What a user would pass in `types` and as `decimal`."""

    type: str
    decimal: str | None = None


def date_spellings(cell: str) -> list[Spelling]:
    """The formats that fit one cell."""
    match = _DAY_AND_TIME.fullmatch(cell)
    if match is None:
        return []
    day, mark, joint, time = match.groups()
    days = [form.replace("/", mark).replace("%Y", year) for year in ("%Y", "%y") for form in _DAYS]
    times = [joint + form for form in _TIMES if _parses(time, form)] if time else [""]
    return [Spelling(form + rest) for form in days if _parses(day, form) for rest in times]


def number_spellings(decimal: str | None) -> list[Spelling]:
    return [Spelling(type, mark) for mark in decimal or ".," for type in ("int64", "float64")]


def fitting(spellings: Sequence[Spelling], chunks: Iterable[pa.Array], nulls: tuple[str, ...]) -> list[Spelling]:
    """Those that fit every cell. Of several that give the same values, only the first."""
    converters = {spelling: converter_for("", spelling.type, nulls, spelling.decimal) for spelling in spellings}
    # For each chunk, the first spelling that gave the same values.
    twins: dict[Spelling, list[Spelling]] = {spelling: [] for spelling in spellings}
    for cells in chunks:
        read = {one: values for one in twins if (values := _exactly(converters[one], cells)) is not None}
        twins = {one: twins[one] for one in read}
        for one, values in read.items():
            twins[one].append(next(other for other in read if read[other].equals(values)))
        if not twins:
            break
    distinct: dict[tuple[Spelling, ...], Spelling] = {}
    for one, history in twins.items():
        if one.type != "float64" or one._replace(type="int64") not in twins:
            distinct.setdefault(tuple(history), one)
    return list(distinct.values())


def _parses(text: str, form: str) -> bool:
    try:
        datetime.strptime(text, form)
    except ValueError:
        return False
    return True


def _exactly(converter: Converter, cells: pa.Array) -> pa.Array | None:
    """None unless each cell is of the type: 1.0 is no integer here, and no integer may be rounded to a float."""
    try:
        values = converter.read(cells)
    except ValueError:
        return None
    unfit = {pa.int64(): r"\.", pa.float64(): r"^[+-]?\d{16,}$"}.get(converter.type)
    return None if unfit and pc.match_substring_regex(converter.cleaned(cells), unfit).true_count else values
