"""The first records of a CSV file under each delimiter, and which of those makes the best table."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile, islice, takewhile
from typing import NamedTuple

from gpu_shuffle.sources.text.decoding import TextFile
from gpu_shuffle.sources.text.records import Chunk, Dialect, count_lines

_HEAD_BYTES = (64 << 10, 1 << 20, 16 << 20)
_FEWEST_LINES, _SAMPLE_RECORDS = 20, 200
_VALUE = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?|\d{4}-\d\d-\d\d([T ].*)?", re.ASCII)
_YEAR = re.compile(r"(1[89]|2[01])\d\d")


class Sample(NamedTuple):
    """The first records under one delimiter."""

    dialect: Dialect
    records: list[Chunk]
    rows: list[list[str]]
    top: int
    """Which of them is the table's first."""
    width: int
    """The fields that a row should have."""

    @property
    def first_cells(self) -> tuple[str, ...]:
        return tuple(cell.strip() for cell in self.rows[self.top])

    @property
    def misfits(self) -> int:
        return sum(len(row) != self.width for row in self.rows[self.top :] if filled(row))

    @property
    def fit(self) -> float:
        return 1 - self.misfits / max(1, sum(bool(filled(row)) for row in self.rows[self.top + 1 :]))


def head_of(text: TextFile) -> bytes:
    for size in _HEAD_BYTES:
        head = text.head(size)
        if len(head) < size:
            return head
        if count_lines(head) > _FEWEST_LINES:
            break
    return head[: max(head.rfind(b"\n"), head.rfind(b"\r", 0, -1)) + 1] or head


def sample_of(head: bytes, dialect: Dialect, names: Sequence[str] | None) -> Sample:
    sample = _split(head, dialect, names)
    # Only a header shows padding for certain: values may all begin with a space.
    header = sample.rows[sample.top][1:] if names is None and sample.top < len(sample.rows) else []
    may_pad = len(dialect.delimiter) == 1 and dialect.delimiter != " "
    if may_pad and any(map(str.strip, header)) and all(cell.startswith(" ") for cell in header if cell):
        return _split(head, dialect._replace(padded=True), names)
    return sample


def _split(head: bytes, dialect: Dialect, names: Sequence[str] | None) -> Sample:
    records = list(islice(dialect.records(Chunk(head, 1)), _SAMPLE_RECORDS))
    rows = [dialect.fields(record) for record in records]
    top = next((index for index, row in enumerate(rows) if filled(row)), len(rows))
    if names is None and top < len(rows):
        top = _header_index(rows, top)
    return Sample(dialect, records, rows, top, len(names or (rows[top] if top < len(rows) else ())))


def _header_index(rows: list[list[str]], first: int) -> int:
    """The first row that is no title, comment or line of group names."""
    table = [row for row in rows if filled(row)]
    table = list(dropwhile(lambda row: row[0].startswith("# "), table)) or table
    width = Counter(len(row) for row in table[len(table) // 2 :]).most_common(1)[0][0]
    fullest = max(filled(row) for row in table if len(row) == width)
    index = next(index for index, row in enumerate(rows) if len(row) == width and filled(row))
    for later in range(index, len(rows)):
        row = rows[later]
        sparse = 2 * filled(row) <= fullest + 1 and filled(row) < fullest and not all(map(str.strip, row[1:]))
        if len(row) == width and not sparse:
            index = index if first_value(row) else later
            break
    set_apart = max((above for above in range(index) if not filled(rows[above])), default=0)
    for row in rows[set_apart:index]:
        if len(row) != width and filled(row) > max(1, width // 2) and not row[0].startswith("#"):
            return first  # More likely a header that the rows do not fit.
    return first if index > first and first_value(rows[index]) else index


def choose(samples: list[Sample], default: str, where: str) -> Sample:
    def unexplained(sample: Sample) -> tuple[int, int]:
        """The lines that it does not explain. A blank line explains those above it."""
        title = len(list(takewhile(filled, reversed(sample.rows[: sample.top]))))
        return title + sample.misfits, sample.misfits

    def is_prose(sample: Sample) -> bool:
        """Whether these are sentences with commas, under a header of one name."""
        above = [record.data for record in sample.records[: sample.top]]
        bare = len(above) == 1 and len(sample.rows[0]) == 1 and above[0].strip() and not above[0].startswith(b"#")
        return bool(bare and (sample.dialect.padded or sample.fit < 0.75))

    samples = [from_top(sample) if is_prose(sample) else sample for sample in samples]
    tables = [r for r in samples if r.fit >= 0.5 and r.width > 1]
    if not tables:
        return max(map(from_top, samples), key=lambda r: (r.width, r.dialect.delimiter == default))
    least = min(map(unexplained, tables))
    tables = [sample for sample in tables if unexplained(sample) == least]
    tables = [sample for sample in tables if sample.dialect.delimiter == "\t"] or tables
    if len(tables) > 1:
        marks = " or ".join(repr(sample.dialect.delimiter) for sample in tables)
        raise ValueError(f"The fields of {where} could be separated by {marks}. Say which with Csv(..., delimiter=).")
    return tables[0]


def from_top(sample: Sample) -> Sample:
    """With nothing taken for a title."""
    top = next((index for index, row in enumerate(sample.rows) if filled(row)), sample.top)
    if top == sample.top:
        return sample
    return sample._replace(top=top, width=len(sample.rows[top]), dialect=sample.dialect._replace(padded=False))


def filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def first_value(row: Sequence[str]) -> str | None:
    """A number or date that shows the row to be no header. Years, and columns numbered in order, do not."""
    cells = [cell.strip() for cell in row if cell.strip()]
    values = [cell for cell in cells if _VALUE.fullmatch(cell)]
    first = int(values[:1] == ["1"])
    numbered = values == [str(first + i) for i in range(len(values))] and (len(values) > 2 or values == cells)
    years = len(values) > 1 and all(map(_YEAR.fullmatch, values))
    return None if not values or years or (numbered and (not first or len(values) > 2)) else values[0]
