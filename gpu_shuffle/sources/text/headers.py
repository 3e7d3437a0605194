"""Finding a CSV file's delimiter and header from its first lines."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile, islice, takewhile
from typing import NamedTuple

from gpu_shuffle.sources.text.decoding import TextFile
from gpu_shuffle.sources.text.records import Dialect, count_lines

log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_HEAD_BYTES = (64 << 10, 1 << 20, 16 << 20)
_FEWEST_LINES, _SAMPLE_RECORDS = 20, 200
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n])"?(\r\n|\n|\r)')
_VALUE = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?|\d{4}-\d\d-\d\d([T ].*)?", re.ASCII)
_YEAR = re.compile(r"(1[89]|2[01])\d\d")


class Header(NamedTuple):
    dialect: Dialect
    names: tuple[str, ...]
    """Empty where the file has none."""
    start: int
    line: int
    """The offset and the line at which the rows begin."""


class _Reading(NamedTuple):
    """The first records under one delimiter."""

    dialect: Dialect
    records: list[bytes]
    rows: list[list[str]]
    top: int
    """Which of them is the table's first."""
    width: int
    """The fields that a row should have."""

    @property
    def misfits(self) -> int:
        return sum(len(row) != self.width for row in self.rows[self.top :] if _filled(row))

    @property
    def fit(self) -> float:
        return 1 - self.misfits / max(1, sum(bool(_filled(row)) for row in self.rows[self.top + 1 :]))


def find_header(text: TextFile, names: Sequence[str] | None, delimiter: str | None, quoting: bool) -> Header | None:
    """None if the file is blank."""
    head = _head(text)
    hint = _EXCEL_HINT.match(head)
    skipped = hint[0] if hint else b""
    head, delimiter = head[len(skipped) :], delimiter or (hint[1].decode() if hint else None)
    if not head.strip():
        return None
    default = "\t" if re.search(r"\.(tsv|tab)(\.\w+)?$", text.name, re.IGNORECASE) else ","
    candidates = delimiter or [mark for mark in _DELIMITERS if mark == default or mark.encode() in head]
    reading = _choose([_read(head, mark, quoting, names) for mark in candidates], default, names, text.name)
    if reading.top == len(reading.rows):
        return None
    cells = tuple(cell.strip() for cell in reading.rows[reading.top])
    body = reading.top + (names is None or cells == tuple(names))
    before = skipped + b"".join(reading.records[:body])
    if names is None:
        cells = (cells[0].removeprefix("# "), *cells[1:])  # As numpy.savetxt writes it.
        line = 1 + count_lines(skipped + b"".join(reading.records[: reading.top]))
        if value := _first_value(cells):
            raise ValueError(
                f"Line {line} of {text.name} should be the header but holds the value {value!r}. If the file has no "
                "header, name its columns with Csv(..., names=[...]); if those are the names, pass them as names=."
            )
        if reading.top:
            log.info("The header of %s is on line %d; what is above it is left out.", text.name, line)
    return Header(reading.dialect, tuple(names or cells), len(before), 1 + count_lines(before))


def _head(text: TextFile) -> bytes:
    for size in _HEAD_BYTES:
        head = text.head(size)
        if len(head) < size:
            return head
        if count_lines(head) > _FEWEST_LINES:
            break
    return head[: max(head.rfind(b"\n"), head.rfind(b"\r", 0, -1)) + 1] or head


def _read(head: bytes, delimiter: str, quoting: bool, names: Sequence[str] | None) -> _Reading:
    reading = _read_as(head, Dialect(delimiter, quoting), names)
    # Only a header shows padding for certain: values may all begin with a space.
    header = reading.rows[reading.top][1:] if names is None and reading.top < len(reading.rows) else []
    if delimiter != " " and any(map(str.strip, header)) and all(cell.startswith(" ") for cell in header if cell):
        return _read_as(head, Dialect(delimiter, quoting, padded=True), names)
    return reading


def _read_as(head: bytes, dialect: Dialect, names: Sequence[str] | None) -> _Reading:
    records = list(islice(dialect.records(head), _SAMPLE_RECORDS))
    rows = [dialect.fields(record) for record in records]
    top = next((index for index, row in enumerate(rows) if _filled(row)), len(rows))
    if names is None and top < len(rows):
        top = _header_index(rows, top)
    return _Reading(dialect, records, rows, top, len(names or (rows[top] if top < len(rows) else ())))


def _header_index(rows: list[list[str]], first: int) -> int:
    """The first row that is no title, comment or line of group names."""
    filled = [row for row in rows if _filled(row)]
    filled = list(dropwhile(lambda row: row[0].startswith("# "), filled)) or filled
    width = Counter(len(row) for row in filled[len(filled) // 2 :]).most_common(1)[0][0]
    fullest = max(_filled(row) for row in filled if len(row) == width)
    index = next(index for index, row in enumerate(rows) if len(row) == width and _filled(row))
    for later in range(index, len(rows)):
        row = rows[later]
        sparse = 2 * _filled(row) <= fullest + 1 and _filled(row) < fullest and not all(map(str.strip, row[1:]))
        if len(row) == width and not sparse:
            index = index if _first_value(row) else later
            break
    set_apart = max((above for above in range(index) if not _filled(rows[above])), default=0)
    for row in rows[set_apart:index]:
        if len(row) != width and _filled(row) > max(1, width // 2) and not row[0].startswith("#"):
            return first  # More likely a header that the rows do not fit.
    return first if index > first and _first_value(rows[index]) else index


def _choose(readings: list[_Reading], default: str, names: Sequence[str] | None, where: str) -> _Reading:
    def doubt(reading: _Reading) -> tuple[int, int]:
        """The lines that it does not explain. A blank line explains those above it."""
        title = len(list(takewhile(_filled, reversed(reading.rows[: reading.top]))))
        return title + reading.misfits, reading.misfits

    def is_prose(reading: _Reading) -> bool:
        """Whether these are sentences with commas, under a header of one name."""
        above = reading.records[: reading.top]
        bare = len(above) == 1 and len(reading.rows[0]) == 1 and above[0].strip() and not above[0].startswith(b"#")
        return bool(bare and (reading.dialect.padded or reading.fit < 0.75))

    readings = [_from_top(reading) if is_prose(reading) else reading for reading in readings]
    tables = [r for r in readings if r.fit >= 0.5 and r.width > 1]
    if not tables:
        return max(map(_from_top, readings), key=lambda r: (r.width, r.dialect.delimiter == default))
    least = min(map(doubt, tables))
    tables = [reading for reading in tables if doubt(reading) == least]
    tables = [reading for reading in tables if reading.dialect.delimiter == "\t"] or tables
    if len(tables) > 1:
        marks = " or ".join(repr(reading.dialect.delimiter) for reading in tables)
        raise ValueError(f"The fields of {where} could be separated by {marks}. Say which with Csv(..., delimiter=).")
    return tables[0]


def _from_top(reading: _Reading) -> _Reading:
    """With nothing taken for a title."""
    top = next((index for index, row in enumerate(reading.rows) if _filled(row)), reading.top)
    if top == reading.top:
        return reading
    return reading._replace(top=top, width=len(reading.rows[top]), dialect=replace(reading.dialect, padded=False))


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _first_value(row: Sequence[str]) -> str | None:
    """A number or date that shows the row to be no header. Years, and columns numbered in order, do not."""
    cells = [cell.strip() for cell in row if cell.strip()]
    values = [cell for cell in cells if _VALUE.fullmatch(cell)]
    first = int(values[:1] == ["1"])
    numbered = values == [str(first + i) for i in range(len(values))] and (len(values) > 2 or values == cells)
    years = len(values) > 1 and all(map(_YEAR.fullmatch, values))
    return None if not values or years or (numbered and (not first or len(values) > 2)) else values[0]
