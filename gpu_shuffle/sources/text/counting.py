"""The pass over a CSV file that counts its rows, and the kinds of cell in each column."""

import math
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.common import caching, callers, host
from gpu_shuffle.common.threads import ordered_map
from gpu_shuffle.sources.files.base import File
from gpu_shuffle.sources.text.decoding import COUNT_BYTES, RowRange, TextFile
from gpu_shuffle.sources.text.headers import RARE_DELIMITER, Header, column_names, find_header
from gpu_shuffle.sources.text.inference import TEXT, ColumnCounts, Converter, count_kinds, count_typed
from gpu_shuffle.sources.text.options import Options
from gpu_shuffle.sources.text.records import Chunk, Dialect, QuoteError, RecordError, count_lines

_FRAGMENT_BYTES = 8 << 20
_MOST_THREADS = 4
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class CsvFile:
    """A file that has been counted."""

    text: TextFile
    dialect: Dialect
    names: Sequence[str]
    unnamed: Sequence[str]
    columns: Sequence[ColumnCounts]
    ranges: Sequence[RowRange]
    rows: int
    may_have_blanks: bool
    """False if each line is a row."""
    blank_rows: int
    """Those with the table's number of fields, all blank."""

    @classmethod
    def of(cls, file: File, found: Mapping[str, Any]) -> "CsvFile":
        """From what `count_file` gave, whose keys are fixed by the caches that hold them."""
        return cls(
            TextFile(file, *found["file"]),
            Dialect(**found["dialect"]),
            found["names"],
            found["unnamed"],
            [ColumnCounts(**own) for own in found["tallies"]],
            [RowRange(*own) for own in found["stretches"]],
            found["rows"],
            found["may_have_blanks"],
            found.get("blank_rows", 0),
        )

    def has(self, name: str) -> bool:
        return name in self._indices

    def column(self, name: str) -> ColumnCounts:
        return self.columns[self._indices[name]]

    def cells(self, names: Sequence[str], rows: RowRange, size: int) -> Iterator[list[pa.Array]]:
        indices, width, where = [self._indices[name] for name in names], len(self.names), self.text.name
        # Where each line is a row, no quote need be matched to find its end.
        cutting = self.dialect if self.may_have_blanks else Dialect(self.dialect.delimiter, quoting=False)
        for chunk in cutting.chunks(self.text.read(size, rows.start, rows.stop), 1, where):
            if self.may_have_blanks:  # Only all of a row's cells can show that it is blank.
                columns = self.dialect.without_blank_rows(self.dialect.parse(chunk, width, where))
                yield [columns[index] for index in indices]
            else:
                yield self.dialect.parse(chunk, width, where, indices)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}


class _Counted(NamedTuple):
    chunk: Chunk
    columns: list[pa.Array]
    counts: list[tuple[ColumnCounts, dict[str, int]]]
    lines: int
    blank_rows: int


def count_file(file: File, options: Options) -> dict[str, Any] | None:
    """JSON values, or None if the file is blank."""
    text = TextFile.examine(file, options.encoding)
    header = find_header(text, options, options.quoting is not False)
    if header is None:
        return None
    if header.warning:
        callers.warn(header.warning)
    if options.quoting is not None or header.dialect.delimiter != "\t":
        return _count(text, header, options)

    # Spreadsheets and pandas quote the fields of a TSV, and corpora do not. Only the file can tell which it is.
    def literally() -> dict[str, Any] | None:
        return _count(text, find_header(text, replace(options, delimiter="\t"), quoting=False), options)

    try:
        quoted = _count(text, header, options)
    except RecordError as error:
        if "escape=" in str(error):
            _refuse_if_escaped(text, options)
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


def verify_count(file: File, found: Mapping[str, Any] | None, options: Options) -> None:
    """Raises ValueError unless stored counts, perhaps of an older release, start from the header that is found now."""
    if not found or _is_plain(found, options):
        return
    text = TextFile.examine(file, options.encoding)
    header = find_header(text, options, options.quoting is not False)
    if header and header.warning:
        callers.warn(header.warning)
    if options.quoting is None and not found["dialect"]["quoting"]:
        if not options.escape and b'\\"' in text.head():
            _refuse_if_escaped(text, options)
        header = find_header(text, replace(options, delimiter="\t"), quoting=False)
    caching.expect("its header", found["names"], header and column_names(header.cells))
    if header and _may_keep_blanks(header, options) and found["stretches"]:
        caching.expect("where its rows start", found["stretches"][0][1], header.start)
        caching.expect("a count of blank rows", "blank_rows" in found or not found["may_have_blanks"], True)


def _refuse_if_escaped(text: TextFile, options: Options) -> None:
    """A TSV whose quotes fit once backslashes escape them is no corpus, in which both would be plain text."""
    escaped = replace(options, delimiter="\t", escape="\\")
    try:
        _count(text, find_header(text, escaped, quoting=True), escaped)
    except ValueError:
        return
    raise ValueError(
        f'The quotes of {text.name} may be escaped, as Spark writes them. Pass escape="\\\\" to Csv if they are, or '
        "quoting=False if they are plain text."
    )


def _is_plain(found: Mapping[str, Any], options: Options) -> bool:
    """Whether the first line is a header of several distinct names, which no release misread. That spares a read."""
    names = found["names"]
    line = found["dialect"]["delimiter"].join("" if name in found["unnamed"] else name for name in names)
    is_first = bool(found["rows"]) and found["stretches"][0][1] <= len(f"{line}\r\n".encode())
    is_clear = 1 < len(names) == len(set(names)) and not RARE_DELIMITER.search(line)
    is_literal_tsv = options.quoting is None and not found["dialect"]["quoting"]
    return is_first and is_clear and not (is_literal_tsv or options.names or options.encoding)


def _may_keep_blanks(header: Header, options: Options) -> bool:
    """Polars and DuckDB write a null in a lone column as a blank line."""
    return len(header.cells) == 1 and "" in options.nulls


def _count(text: TextFile, header: Header | None, options: Options) -> dict[str, Any] | None:
    if header is None:
        return None
    dialect, width = header.dialect, len(header.cells)
    names = column_names(header.cells)
    if options.cell_counts:
        options.cell_counts.begin(text.name)
    totals = [ColumnCounts() for _ in names]
    ranges: list[RowRange] = []
    at, first_break, has_blanks, blank_rows, last = header.start, 0, False, 0, None

    def place(chunk: Chunk, cells: pa.Array, row: int) -> str:
        return f"line {dialect.line_of(chunk, row, width):,} of {text.name} has {reprlib.repr(cells[row].as_py())}"

    def count_column(chunk: Chunk, name: str, cells: pa.Array) -> tuple[ColumnCounts, dict[str, int]]:
        if (converter := options.converters.get(name)) is None:
            return count_kinds(cells, Converter(TEXT, options.nulls, options.decimal))
        try:
            return count_typed(converter.read(cells), cells), {}
        except ValueError:
            raise ValueError(
                f"Column {name!r} cannot be read as {converter.date_format or converter.type}: "
                f"{place(chunk, cells, converter.first_unreadable(cells))}. Correct it, list it in nulls= if it stands "
                "for a missing value, or change types= or decimal=."
            ) from None

    def count_chunk(chunk: Chunk) -> _Counted:
        parsed = dialect.parse(chunk, width, text.name)
        lines = count_lines(chunk.data) + (chunk.data[-1:] not in b"\r\n")
        columns = dialect.without_blank_rows(parsed)
        if width == 1 and len(parsed[0]) != lines:
            parsed = dialect._replace(keeps_blanks=True).parse(chunk, width, text.name)
        counts = [count_column(chunk, *column) for column in zip(names, columns, strict=True)]
        if options.cell_counts:
            options.cell_counts.add(names, columns)
        return _Counted(chunk, columns, counts, lines, len(parsed[0]) - len(columns[0]))

    size = COUNT_BYTES * min(1 + width // 6, 32)  # Each column of a chunk has a fixed cost too.
    threads = min(_MOST_THREADS, host.cores()) if text.file.size > size else 0
    chunks = dialect.chunks(text.read(size, header.start), header.line, text.name)
    with closing(ordered_map(count_chunk, chunks, threads=threads, ahead=threads, name="count")) as results:
        for chunk, columns, counted, lines, blanks in results:
            for total, cells, (found, firsts) in zip(totals, columns, counted, strict=True):
                found.examples = {k: place(chunk, cells, row) for k, row in firsts.items() if k not in total.examples}
                total.add(found)
            rows, blank_rows = len(columns[0]), blank_rows + blanks
            if lines != rows:
                has_blanks, first_break = True, first_break or _first_break(dialect, chunk)
            if not ranges or (text.seekable and at - ranges[-1].start >= _FRAGMENT_BYTES):
                ranges.append(RowRange(0, at, at))
            at, last = at + len(chunk.data), (chunk, columns) if rows else last
            ranges[-1] = RowRange(ranges[-1].rows + rows, ranges[-1].start, at)
    if blank_rows and _may_keep_blanks(header, options):
        again = _count(text, header._replace(dialect=dialect._replace(keeps_blanks=True)), options)
        return again and again | {"blank_rows": blank_rows}
    if header.trailing and totals[-1].counts:
        raise RecordError(
            f"The rows of {text.name} have a field more than its header, and {totals[-1].example(totals[-1].counts)} "
            f"in it. Name every column with Csv(..., names={names}), or with a first name for the rows' own names."
        )
    rows = sum(own.rows for own in ranges)
    if last and rows > 2:
        _refuse_totals(text, header, options, *last)
    return {
        "file": text[1:],
        "dialect": dialect.stored(),
        "names": names,
        "unnamed": [name for name, given in zip(names, header.cells, strict=True) if not given],
        "tallies": [asdict(total) for total in totals],
        "stretches": ranges,
        "rows": rows,
        "may_have_blanks": has_blanks,
        "irregular": first_break,
        **({"blank_rows": blank_rows} if blank_rows or (width == 1 and has_blanks) else {}),
    }


def _first_break(dialect: Dialect, chunk: Chunk) -> int:
    """The line of the first record of a TSV that has a quoted line break, or 0."""
    records = dialect.records(chunk) if dialect.delimiter == "\t" and b'"' in chunk.data else ()
    return next((record.line for record in records if count_lines(record.data.rstrip(b"\r\n"))), 0)


def _refuse_totals(text: TextFile, header: Header, options: Options, last: Chunk, columns: list[pa.Array]) -> None:
    """A last row that is labelled as a total, and holds the sum of a column, is no example to train on."""
    cells = [column[-1].as_py().strip() for column in columns]
    if not _TOTAL.fullmatch(next(filter(None, cells), "")):
        return
    dialect, width = header.dialect, len(columns)
    floats = Converter(pa.float64(), options.nulls, options.decimal or ("," if dialect.delimiter == ";" else None))
    sums = dict.fromkeys(range(width), 0.0)
    for chunk in dialect.chunks(text.read(COUNT_BYTES, header.start), header.line, text.name):
        parsed = dialect.parse(chunk, width, text.name)
        for index in list(sums):
            try:
                sums[index] += pc.sum(floats.read(parsed[index])).as_py() or 0
            except ValueError:
                del sums[index]
    for index, total in sums.items():
        if total and math.isclose(total, 2 * (floats.read(columns[index][-1:])[0].as_py() or 0), rel_tol=1e-6):
            raise ValueError(
                f"Line {dialect.line_of(last, len(columns[0]) - 1, width):,} of {text.name} is a row of totals: its "
                f"{cells[index]!r} is the sum of column {header.cells[index]!r}. Delete the line."
            )
