"""Type inference: which kinds of cell a CSV column has, the type that makes it, and converting the cells to it."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.sources.text.decoding import POOL

TEXT = pa.large_string()
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "None", "NaN", "nan", "-nan", "NaT", "\\N")
"""Nulls in every column but one of text."""

_DATE = r"\d{4}-\d\d-\d\d"
_TIME = _DATE + r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
_EXPONENT = r"([eE][+-]?\d+)?"
_SPACES = " '\u00a0\u202f\u2019"
_CURRENCY = " ?[$%\u00a2-\u00a5\u20a0-\u20bf] ?"
_MINUS = "\u2212"
_DIGITS = rf"(\d{{1,3}}([.,{_SPACES}]\d{{3}})+|\d+)([.,]\d+)?"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = rf"\d\d?[/.-]\d\d?[/.-]\d{{4}}|\d\d?/\d\d?/\d\d|\d{{4}}[/.-]\d\d?[/.-]\d\d?|\d\d?[ -]{_MONTH}[ -]\d\d(\d\d)?"

# A cell is of the first kind that it matches, or else a "word".
_KINDS = {
    "integer": r"[+-]?(0|[1-9]\d{0,14})",
    "long": r"[+-]?[1-9]\d{15,}",  # More digits than a float keeps.
    "code": r"0\d+",
    "point or thousands": r"[+-]?[1-9]\d{0,2}\.\d{3}",
    "point": rf"[+-]?(\d+\.\d*|\.\d+){_EXPONENT}",
    "real": r"[+-]?(\d+[eE][+-]?\d+|(?i:inf|infinity))",
    "comma or thousands": r"[+-]?[1-9]\d{0,2},\d{3}",
    "comma": rf"[+-]?\d+,\d+{_EXPONENT}",
    "boolean": "(?i:true|false)",
    "date": _DATE,
    "time": _TIME,
    "zoned": _TIME + r"(Z|[+-]\d\d(:?\d\d)?)",
    "other date": rf"({_DAY})([ T]\d\d?:\d\d.{{0,16}})?",
    "grouped": rf"[+-]?{_DIGITS}",
    "marked": rf"[(+\-{_MINUS}]?({_CURRENCY})?[+\-{_MINUS}]?{_DIGITS}({_CURRENCY})?[)-]?",
}
_ANY_KIND = "|".join(_KINDS.values())
_POINTS, _COMMAS = {"point", "point or thousands"}, {"comma", "comma or thousands"}
_NUMBERS = {"integer", "long", "huge", "real", "grouped", "marked"} | _POINTS | _COMMAS
_TIMES = {"date", "time", "zoned"}
_TIME_TYPES = {"date": pa.date32(), "time": pa.timestamp("us"), "zoned": pa.timestamp("us", "UTC")}
_FEW_WORDS = 3


class NoType(NamedTuple):
    """Why the counts give a column no type."""

    name: str
    what: str
    example: str
    remedy: str
    spelt: str | None = None
    """Either "dates" or "numbers", if it may yet have one spelling of them."""

    def error(self) -> ValueError:
        return ValueError(
            f"Column {self.name!r} {self.what}: {self.example}. {self.remedy}; or keep it as text with "
            f'Csv(..., types={{{self.name!r}: "string"}}), or leave it out with columns=.'
        )


@dataclass(frozen=True)
class Converter:
    """How a column's cells become values."""

    type: pa.DataType
    nulls: tuple[str, ...] = ()
    decimal: str | None = None
    """The decimal mark. When it is known, other marks between groups of three digits are dropped."""
    date_format: str | None = None

    def read(self, cells: pa.Array) -> pa.Array:
        """It raises ValueError if a cell is not of the type."""
        if self.type == TEXT:
            return _nulled(cells, self.nulls) if self.nulls else cells
        cells = self.cleaned(cells)
        if self.date_format:
            import pandas as pd  # noqa: PLC0415 - Arrow's strptime takes 30 February for a day in March.

            times = pd.to_datetime(cells.to_pandas(), format=self.date_format, utc="%z" in self.date_format)
            return pa.array(times).cast(self.type)
        if pa.types.is_integer(self.type):
            try:
                return cells.cast(self.type)
            except pa.ArrowInvalid:
                cells = pc.replace_substring_regex(cells, r"^\+?(-?\d+)(\.0*)?$", r"\1")
        elif pa.types.is_timestamp(self.type) and self.type.unit == "us" and _longest(cells) > 26:
            cells = pc.replace_substring_regex(cells, r"(\.\d{6})\d+", r"\1")
        return cells.cast(self.type)

    def cleaned(self, cells: pa.Array) -> pa.Array:
        """Trimmed, with nulls, and with numbers as Arrow writes them if the decimal mark is known."""
        cells = _nulled(pc.utf8_trim_whitespace(cells, memory_pool=POOL), MISSING + self.nulls)
        if self.decimal is None or pa.types.is_temporal(self.type):
            return cells
        group = f"[{',' if self.decimal == '.' else '.'}{_SPACES}]"
        grouped = _matches(cells, rf"[+-]?[1-9]\d{{0,2}}({group}\d{{3}})+([{self.decimal}]\d+)?")
        if grouped.true_count:
            cells = pc.if_else(grouped, pc.replace_substring_regex(cells, group, ""), cells)
        if self.decimal == ",":  # Swapped, so that a stray point does not pass for a decimal mark.
            cells = pc.replace_substring_regex(pc.replace_substring(cells, ".", "\u00b7"), r"^([+-]?\d*),", r"\1.")
        return cells

    def first_unreadable(self, cells: pa.Array) -> int:
        low, high = 0, len(cells)
        while high - low > 1:
            middle = (low + high) // 2
            try:
                self.read(cells[low:middle])
                low = middle
            except ValueError:
                high = middle
        return low


@dataclass
class ColumnCounts:
    """What is known of a column. Its fields are JSON values."""

    counts: dict[str, int] = field(default_factory=dict)
    """The cells of each kind."""
    examples: dict[str, str] = field(default_factory=dict)
    """The first cell of each kind, with its place."""
    words: list[str] = field(default_factory=list)
    """Distinct words, until there are more than a few."""
    extremes: list[int] = field(default_factory=list)
    has_nulls: bool = False
    text_bytes: int = 0

    def add(self, other: "ColumnCounts") -> None:
        self.counts = dict(Counter(self.counts) + Counter(other.counts))
        self.examples = other.examples | self.examples
        self.words = list(dict.fromkeys(self.words + other.words))[: _FEW_WORDS + 1]
        both = self.extremes + other.extremes
        self.extremes = [min(both), max(both)] if both else []
        self.has_nulls |= other.has_nulls
        self.text_bytes += other.text_bytes

    def count(self, kinds: Collection[str]) -> int:
        return sum(self.counts.get(kind, 0) for kind in kinds)

    def example(self, kinds: Collection[str]) -> str:
        clearest_first = ("word", "bad date", "huge", *_KINDS)
        return next(self.examples[kind] for kind in clearest_first if kind in kinds and kind in self.counts)


def count_typed(values: pa.Array, cells: pa.Array) -> ColumnCounts:
    """Of a column whose type was given."""
    return ColumnCounts(extremes=_extremes(values), has_nulls=values.null_count > 0, text_bytes=cells.nbytes)


def count_kinds(cells: pa.Array, converter: Converter) -> tuple[ColumnCounts, dict[str, int]]:
    """Of a column whose type is to be found, and the row of the first cell of each kind."""
    rest, firsts = converter.cleaned(cells), {}
    column = ColumnCounts(has_nulls=rest.null_count > 0, text_bytes=cells.nbytes)
    rows, rest = np.flatnonzero(rest.is_valid()), pc.drop_null(rest, memory_pool=POOL)

    def take(kind: str, chosen: pa.Array) -> pa.Array:
        nonlocal rows, rest
        mask = np.asarray(chosen)
        if not mask.any():
            return rest[:0]
        column.counts[kind], firsts[kind] = int(mask.sum()), int(rows[mask.argmax()])
        taken, rest = (rest, rest[:0]) if mask.all() else (_only(rest, mask), _only(rest, ~mask))
        rows = rows[~mask]
        return taken

    # Most columns are of one kind, which a few cells show. That spares a pass for each of the others.
    sample = rest[:8].to_pylist()
    if not all(map(is_value, sample)):
        column.words = _few(take("word", pc.invert(_matches(rest, _ANY_KIND))))
    likely = [kind for kind in (*_TIME_TYPES, "boolean") if sample and re.fullmatch(_KINDS[kind], sample[0])]
    for kind in dict.fromkeys([*likely, *_KINDS]):
        if not len(rest):
            break
        taken = take(kind, _matches(rest, _KINDS[kind]))
        if len(taken) and (kind in _TIMES or kind in ("integer", "long")):
            exact = Converter(_TIME_TYPES.get(kind, pa.int64()))
            try:
                column.add(ColumnCounts(extremes=_extremes(exact.read(taken))))
            except ValueError:
                bad, value = "bad date" if kind in _TIMES else "huge", taken[exact.first_unreadable(taken)]
                column.counts[bad], firsts[bad] = 1, pc.index(converter.cleaned(cells), value).as_py()
    if len(rest):
        column.words = _few(take("word", rest.is_valid()))
    return column, firsts


def infer_type(name: str, column: ColumnCounts, marks: set[str]) -> Converter | NoType:
    """`marks` are the decimal marks that the files could have."""
    kinds = set(column.counts)

    def no_type(what: str, shown: Collection[str], remedy: str, spelt: str | None = None) -> NoType:
        return NoType(name, what, column.example(shown), remedy, spelt)

    if "code" in kinds and not kinds & (_POINTS | _COMMAS):
        return Converter(TEXT)
    for family, what in ((_NUMBERS, "numbers"), (_TIMES, "dates"), ({"boolean"}, "true and false")):
        odd = kinds - family - {"bad date"}
        usual, unusual = column.count(family), column.count(odd)
        # A few odd cells are more likely slips, or markers of missing values, than a column of text.
        if odd and usual > unusual and (usual >= 9 * unusual or len(column.words) <= _FEW_WORDS):
            remedy = "Correct it, or list it in nulls= if it stands for a missing value"
            return no_type(f"holds {what}, but not only", odd, remedy)
    if kinds <= _NUMBERS:
        return _number_type(kinds, marks, no_type)
    if "other date" in kinds and kinds <= _TIMES | {"other date", "bad date"}:
        remedy = f'Write them all alike, or give their format, as in types={{{name!r}: "%d/%m/%Y"}}'
        return no_type("holds dates that no usual format fits in every row", {"other date"}, remedy, "dates")
    if "bad date" in kinds and kinds <= _TIMES | {"bad date"}:
        return no_type("holds a date that does not exist", {"bad date"}, "Correct it, or list it in nulls=")
    if kinds <= _TIMES:
        if "zoned" in kinds and len(kinds) > 1:
            return no_type("holds times with a zone, and others with none", kinds - {"zoned"}, "Give each a zone")
        return Converter(_TIME_TYPES["time" if len(kinds) > 1 else kinds.pop()])
    return Converter(pa.bool_() if kinds == {"boolean"} else TEXT)


def _number_type(kinds: set[str], marks: set[str], no_type: Callable[..., NoType]) -> Converter | NoType:
    if kinds and kinds <= {"integer", "long", "huge"}:
        return Converter(TEXT if "huge" in kinds else pa.int64())
    if "marked" in kinds:
        return no_type("holds numbers with a unit or an unusual sign", {"marked"}, "Write them as plain numbers")
    if "long" in kinds:
        return no_type(
            "holds fractions, and an integer that a float would round", {"long"}, 'Give its type as "float64"'
        )
    if "comma" in kinds and not kinds & (_POINTS | {"grouped"}) and marks != {","}:
        remedy = 'Pass decimal="," if they are fractions'
        return no_type("holds what could be fractions or pairs of integers", {"comma"}, remedy)
    unclear_commas = kinds & _COMMAS and (kinds & _POINTS or marks != {","})
    unclear_points = "point or thousands" in kinds and "point" not in kinds and marks != {"."}
    if "grouped" in kinds or unclear_commas or unclear_points:
        shown = kinds & {"grouped"} or kinds & _COMMAS or _POINTS
        return no_type("holds numbers that no one decimal mark fits", shown, "Write them all alike", "numbers")
    return Converter(pa.float64(), decimal="," if kinds & _COMMAS else None)


def is_value(cell: str) -> bool:
    """Whether it is a number, a date or a bool, however it is spelt."""
    return re.fullmatch(_ANY_KIND, cell, re.ASCII) is not None


def decimal_marks(columns: Collection[ColumnCounts], delimiters: Collection[str]) -> set[str]:
    """Spreadsheets write semicolons where the decimal mark is a comma, so only then can it be one."""
    if ";" not in delimiters:
        return {"."}
    numeric = [column.counts for column in columns if set(column.counts) <= _NUMBERS]
    shown = {mark for kind, mark in (("point", "."), ("comma", ",")) if any(kind in counts for counts in numeric)}
    return shown or {".", ","}


def converter_for(name: str, given: Any, nulls: tuple[str, ...], decimal: str | None) -> Converter:
    """From an entry of `types`."""
    if isinstance(given, str) and "%" in given:
        zone = "UTC" if "%z" in given else None
        has_time = any(f"%{letter}" in given for letter in "HIMSXcz")
        return Converter(pa.timestamp("us", zone) if has_time else pa.date32(), nulls, None, given)
    type = _arrow_type(given)
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    if type is not None and (pa.types.is_string(type) or type == TEXT):
        return Converter(TEXT, nulls)
    if type is not None and any(is_kind(type) for is_kind in (*kinds, pa.types.is_date32, pa.types.is_timestamp)):
        return Converter(type, nulls, decimal)
    raise ValueError(
        f'types[{name!r}] must be a type such as "int32", "float32", "bool", "string", "date32" or "timestamp[us]", '
        f'or a date format such as "%d/%m/%Y"; got {given!r}.'
    )


def _arrow_type(given: Any) -> pa.DataType | None:
    if isinstance(given, pa.DataType):
        return given
    name = str(given).removeprefix("torch.")
    try:
        return pa.from_numpy_dtype(np.dtype(given if isinstance(given, type) else name))
    except (TypeError, ValueError, NotImplementedError):
        try:
            return pa.type_for_alias(name)
        except ValueError:
            return None


def _few(words: pa.Array) -> list[str]:
    """Their beginnings are enough to tell them apart, and whole texts are not to be kept."""
    distinct = pc.unique(words[:64] if len(words[:64].unique()) > _FEW_WORDS else words, memory_pool=POOL)
    return [f"{word[:40]}:{len(word)}" for word in distinct[: _FEW_WORDS + 1].to_pylist()]


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def _nulled(cells: pa.Array, nulls: tuple[str, ...]) -> pa.Array:
    missing = pc.is_in(cells, pa.array(nulls, TEXT))
    return pc.if_else(missing, pa.scalar(None, TEXT), cells, memory_pool=POOL) if missing.true_count else cells


def _only(cells: pa.Array, mask: Any) -> pa.Array:
    return pc.filter(cells, mask, memory_pool=POOL)


def _longest(cells: pa.Array) -> int:
    return pc.max(pc.binary_length(cells)).as_py() or 0


def _extremes(values: pa.Array) -> list[int]:
    known = pa.types.is_integer(values.type) and values.null_count < len(values)
    return list(pc.min_max(values).as_py().values()) if known else []
