"""The pass over a CSV file that counts its rows and tallies its columns."""

import logging
import math
import re
import reprlib
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.common import host
from gpu_shuffle.common.threads import ordered_map
from gpu_shuffle.sources.files import File
from gpu_shuffle.sources.text.decoding import SURVEY_BYTES, Stretch, TextFile
from gpu_shuffle.sources.text.headers import Header, find_header
from gpu_shuffle.sources.text.records import Block, QuoteError, RecordError, count_lines
from gpu_shuffle.sources.text.values import TEXT, Reader, Tally, tally_known, tally_unknown

log = logging.getLogger(__name__)

_STRETCH_BYTES = 8 << 20
_MOST_THREADS = 4
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)


@dataclass(frozen=True)
class Options:
    """The arguments of `Csv` that decide what is read."""

    names: tuple[str, ...] | None
    delimiter: str | None
    encoding: str | None
    quoting: bool | None
    decimal: str | None
    nulls: tuple[str, ...]
    readers: Mapping[str, Reader]
    """For the columns whose types were given."""

    @property
    def untyped(self) -> Reader:
        return Reader(TEXT, self.nulls, self.decimal)


class _Counted(NamedTuple):
    block: Block
    columns: list[pa.Array]
    tallies: list[tuple[Tally, dict[str, int]]]


def survey_file(file: File, options: Options) -> dict[str, Any] | None:
    """JSON values, or None if the file is blank."""
    text = TextFile.examine(file, options.encoding)
    header = find_header(text, options.names, options.delimiter, options.quoting is not False)
    if header is None or options.quoting is not None or header.dialect.delimiter != "\t":
        return _survey(text, header, options)

    # Spreadsheets and pandas quote the fields of a TSV, and corpora do not. Only the file can tell which it is.
    def literally() -> dict[str, Any] | None:
        return _survey(text, find_header(text, options.names, "\t", quoting=False), options)

    try:
        quoted = _survey(text, header, options)
    except RecordError as error:
        try:
            return literally()
        except RecordError as other:
            raise (other if isinstance(error, QuoteError) else error) from None
    try:
        literal = literally() if quoted and quoted["irregular"] else quoted
    except ValueError:
        return quoted
    if quoted and literal and literal["rows"] != quoted["rows"]:
        raise ValueError(
            f"{text.name} has {quoted['rows']:,} rows if its quotes enclose fields, from line {quoted['irregular']:,} "
            f"on, and {literal['rows']:,} if they are plain text. Say which with Csv(..., quoting=True) or "
            "quoting=False."
        )
    return quoted


def _survey(text: TextFile, header: Header | None, options: Options) -> dict[str, Any] | None:
    if header is None:
        return None
    dialect, width = header.dialect, len(header.names)
    names = [name or f"column_{index + 1}" for index, name in enumerate(header.names)]
    tallies = [Tally() for _ in names]
    stretches: list[Stretch] = []
    rows, at, irregular, has_blanks, last = 0, header.start, 0, False, None

    def place(block: Block, cells: pa.Array, row: int) -> str:
        return f"line {dialect.line_of(block, row, width):,} of {text.name} has {reprlib.repr(cells[row].as_py())}"

    def tally(block: Block, name: str, cells: pa.Array) -> tuple[Tally, dict[str, int]]:
        if (reader := options.readers.get(name)) is None:
            return tally_unknown(cells, options.untyped)
        try:
            return tally_known(reader.read(cells), cells), {}
        except ValueError:
            raise ValueError(
                f"Column {name!r} cannot be read as {reader.date_format or reader.type}: "
                f"{place(block, cells, reader.first_unreadable(cells))}. Correct it, list it in nulls= if it stands "
                "for a missing value, or change types= or decimal=."
            ) from None

    def count(block: Block) -> _Counted:
        columns = dialect.parse(block, width, text.name)
        return _Counted(block, columns, [tally(block, *column) for column in zip(names, columns, strict=True)])

    size = SURVEY_BYTES * min(1 + width // 6, 32)  # Each column of a block has a fixed cost too.
    threads = min(_MOST_THREADS, host.cores()) if text.file.size > size else 0
    blocks = dialect.blocks(text.chunks(size, header.start), header.line, text.name)
    with closing(ordered_map(count, blocks, threads=threads, ahead=threads, name="survey")) as results:
        for block, columns, counted in results:
            for total, cells, (found, firsts) in zip(tallies, columns, counted, strict=True):
                found.examples = {k: place(block, cells, row) for k, row in firsts.items() if k not in total.examples}
                total.add(found)
            own = len(columns[0])
            if count_lines(block.data) + (block.data[-1:] not in b"\r\n") != own:
                has_blanks, irregular = True, irregular or _first_break(header, block)
            if not stretches or (text.seekable and at - stretches[-1].start >= _STRETCH_BYTES):
                stretches.append(Stretch(0, at, at))
            at, rows, last = at + len(block.data), rows + own, (block, columns) if own else last
            stretches[-1] = Stretch(stretches[-1].rows + own, stretches[-1].start, at)
    if last and rows > 2:
        _refuse_totals(text, header, options, *last)
    return {
        "file": text.settings(),
        "dialect": asdict(dialect),
        "names": names,
        "unnamed": [name for name, given in zip(names, header.names, strict=True) if not given],
        "tallies": [asdict(tally) for tally in tallies],
        "stretches": stretches,
        "rows": rows,
        "may_have_blanks": has_blanks,
        "irregular": irregular,
    }


def _first_break(header: Header, block: Block) -> int:
    """The line of the first record of a TSV that has a quoted line break, or 0."""
    line = block.line
    for record in header.dialect.records(block.data) if header.dialect.delimiter == "\t" and b'"' in block.data else ():
        if count_lines(record.rstrip(b"\r\n")):
            return line
        line += 1
    return 0


def _refuse_totals(text: TextFile, header: Header, options: Options, block: Block, columns: list[pa.Array]) -> None:
    """A last row that is labelled as a total, and holds the sum of a column, is no example to train on."""
    cells = [column[-1].as_py().strip() for column in columns]
    if not _TOTAL.fullmatch(next(filter(None, cells), "")):
        return
    dialect, width = header.dialect, len(columns)
    reader = Reader(pa.float64(), options.nulls, options.decimal or ("," if dialect.delimiter == ";" else None))
    sums = dict.fromkeys(range(width), 0.0)
    for each in dialect.blocks(text.chunks(SURVEY_BYTES, header.start), header.line, text.name):
        parsed = dialect.parse(each, width, text.name)
        for index in list(sums):
            try:
                sums[index] += pc.sum(reader.read(parsed[index])).as_py() or 0
            except ValueError:
                del sums[index]
    for index, total in sums.items():
        if total and math.isclose(total, 2 * (reader.read(columns[index][-1:])[0].as_py() or 0), rel_tol=1e-6):
            raise ValueError(
                f"Line {dialect.line_of(block, len(columns[0]) - 1, width):,} of {text.name} is a row of totals: its "
                f"{cells[index]!r} is the sum of column {header.names[index]!r}. Delete the line."
            )
