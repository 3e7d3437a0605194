"""Cutting CSV into chunks of whole records, and parsing each chunk into columns of strings.

pyarrow's streaming reader is not used. It reads ahead on threads of its own, loses the LF of a quoted CRLF at the
edge of a chunk, and accepts an unclosed quote, which swallows the rows after it. Python's `csv` is slower than `re`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpu_shuffle.sources.text.decoding import POOL, count_feeds

LONGEST_RECORD = 64 << 20

_END = rb"(?:\r\n|\n|\r)"
_STAND_INS = [bytes([code]) for code in (*range(14, 32), *range(1, 9))]


class RecordError(ValueError):
    """A record that the dialect does not fit."""


class QuoteError(RecordError):
    pass


class Chunk(NamedTuple):
    """One or more whole records, and the number of their first line."""

    data: bytes
    line: int


class Dialect(NamedTuple):
    delimiter: str
    quoting: bool
    padded: bool = False
    """Whether a space follows each delimiter."""
    escape: str | None = None
    keeps_blanks: bool = False
    """Whether a blank line is a row, as it may be in a file of one column."""

    def stored(self) -> dict[str, Any]:
        """Stored counts have the first three fields, and the others only if they are set."""
        return {name: value for index, (name, value) in enumerate(self._asdict().items()) if index < 3 or value}

    def records(self, chunk: Chunk) -> Iterator[Chunk]:
        """Each record with its line end. Unlike `chunks`, this takes a bad quote for a letter, as in a title."""
        quoted, bare, separator = self._grammar()
        field, line = rb"(?>%s(?=%s|[\r\n]|\Z)|%s)" % (quoted, separator, bare), chunk.line
        plain = rb'[^"%s\r\n]*+' % re.escape((self.escape or "").encode())  # The usual record, matched sooner.
        record = rb"(?!\Z)(?:%s|(?:%s%s)*+%s)(?:%s|\Z)" % (plain, field, separator, field, _END)
        for match in re.finditer(record, chunk.data):
            yield Chunk(match[0], line)
            line += count_lines(match[0])

    def fields(self, record: Chunk) -> list[str]:
        data, delimiter = record.data.removesuffix(b"\n").removesuffix(b"\r"), self.delimiter.encode()
        if self._is_plain(data):
            fields = data.replace(delimiter + b" " * self.padded, delimiter).split(delimiter)
        else:
            fields = []
            for quoted, bare, separator in re.findall(rb"(?:(%s)|(%s))(%s|\Z)" % self._grammar(), data):
                fields.append(self._unescaped(quoted[1:-1], b'"') if quoted else self._unescaped(bare))
                if not separator:
                    break
        return [field.decode(errors="replace") for field in fields]

    def chunks(self, pieces: Iterable[bytes], line: int, where: str) -> Iterator[Chunk]:
        held, wanted = b"", 0
        for piece in pieces:
            held += piece
            if len(held) < wanted:
                continue
            if cut := self._last_end(held.removesuffix(b"\r"), line, where):  # A last CR may be half of a CRLF.
                yield Chunk(whole := held[:cut], line)
                held, line = held[cut:], line + count_lines(whole)
            if len(held) > LONGEST_RECORD:
                raise self._unfinished(held, line, where, f"within {LONGEST_RECORD >> 20} MiB")
            wanted = min(2 * len(held), LONGEST_RECORD)  # A long record is not searched again for each piece.
        if held:
            if (cut := self._last_end(held + b"\n", line, where)) <= len(held):
                raise self._unfinished(held[cut:], line + count_lines(held[:cut]), where, "before the file does")
            yield Chunk(held, line)

    def parse(self, chunk: Chunk, width: int, where: str, wanted: Sequence[int] = ()) -> list[pa.Array]:
        """The `wanted` columns, or by default all. A blank line is left out, but not a row of blank cells."""
        try:
            return self._read_csv(chunk.data, width, wanted)
        except pa.ArrowInvalid:
            kept = []
            for record in self.records(chunk):
                fields = self.fields(record)
                if len(fields) == width:
                    kept.append(record.data)
                elif any(map(str.strip, fields)):
                    raise self._wrong_width(record, len(fields), width, where) from None
            return self._read_csv(b"".join(kept), width, wanted)

    def without_blank_rows(self, columns: list[pa.Array]) -> list[pa.Array]:
        if self.keeps_blanks:
            return columns
        # A lone column has an empty cell only where it was written as "", which is how a null is told from a gap.
        blank = pc.utf8_is_space(columns[0]) if len(columns) == 1 else None
        for column in columns if blank is None else ():
            empty = pc.or_(pc.equal(pc.binary_length(column), 0), pc.utf8_is_space(column))
            blank = empty if blank is None else pc.and_(blank, empty)
            if not pc.any(blank).as_py():
                return columns
        return [column.filter(pc.invert(blank)) for column in columns]

    def line_of(self, chunk: Chunk, row: int, width: int) -> int:
        """The line on which one of the rows that `without_blank_rows` left begins."""
        for record in self.records(chunk):
            is_null = width == 1 and (self.keeps_blanks or record.data.rstrip(b"\r\n") == b'""')
            row -= is_null or any(map(str.strip, self.fields(record)))
            if row < 0:
                return record.line
        return chunk.line

    def _grammar(self) -> tuple[bytes, bytes, bytes]:
        """Patterns for a quoted field, for any other field, and for what separates two fields."""
        delimiter, first = re.escape(self.delimiter.encode()), re.escape(self.delimiter.encode()[:1])
        escape = re.escape(self.escape.encode()) if self.escape else b""
        escaped = rb"|%s(?s:.)?" % escape if escape else b""
        quoted = rb'"(?:[^"%s]++|""%s)*+"' % (escape, escaped) if self.quoting else b"(?!)"
        bare = rb"[^%s\r\n]*+" % delimiter
        if escape or first != delimiter:
            bare = rb"(?:[^%s%s\r\n]++%s|(?!%s)%s)*+" % (first, escape, escaped, delimiter, first)
        return quoted, bare, delimiter + b" ?+" * self.padded

    def _is_plain(self, data: bytes) -> bool:
        """Whether each delimiter ends a field, and each line a record."""
        return not (self.quoting and b'"' in data) and not (self.escape and self.escape.encode() in data)

    def _escaped(self) -> bytes:
        """A pattern for what an escape stands before. Elsewhere, as in \\N and C:\\data, it is a letter."""
        return rb'["\r\n%s]' % re.escape(self.delimiter.encode()[:1] + (self.escape or "").encode())

    def _unescaped(self, field: bytes, quote: bytes = b"") -> bytes:
        if not self.escape:
            return field.replace(b'""', quote) if quote else field
        return re.sub(rb"%s(%s)|(%s)\2" % (re.escape(self.escape.encode()), self._escaped(), quote), rb"\1\2", field)

    def _last_end(self, data: bytes, line: int, where: str) -> int:
        """Where the last whole record ends."""
        if self._is_plain(data):
            return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        quoted, bare, separator = self._grammar()
        # Only at its start does a quote open a field: 5" nail is bare.
        field = rb'(?>%s|(?!")%s)' % (quoted, bare) if self.quoting else bare
        leading = rb"(?:%s%s)*+" % (field, separator)
        match = re.match(rb"((?:%s%s%s)*+)%s(?:(%s)(.{1,10}))?" % (leading, field, _END, leading, quoted), data)
        assert match  # It can match nothing.
        if match[2] and not self.delimiter.encode().startswith(data[match.end(2) :]):  # Its rest may yet come.
            value, after = (match[2][-40:] + match[3]).decode(errors="replace"), match[3][:1].decode(errors="replace")
            remedy = f"If {after!r} separates the fields, pass delimiter={after!r} to Csv. " * (after in " \t,;|")
            raise QuoteError(
                f"Line {line + count_lines(data[: match.start(2)]):,} of {where} has a field that goes on after its "
                f"closing quote: {value!r}. {self.escape_advice(match[2]) or remedy}Double each quote inside a "
                "quoted field or, if the file's quotes are plain text, pass quoting=False to Csv."
            )
        return match.end(1)

    def _read_csv(self, data: bytes, width: int, wanted: Sequence[int]) -> list[pa.Array]:
        data, delimiter = self._for_arrow(data)
        # Arrow's threads may be the last to drop the buffer, so it must not be Python's. The line that is skipped
        # keeps Arrow from taking a first U+FEFF for a byte-order mark.
        buffer = pa.BufferOutputStream(POOL)
        buffer.write(b"-\n" + data)
        names = [str(index) for index in range(width)]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(buffer.getvalue()),
            pyarrow.csv.ReadOptions(column_names=names, skip_rows=1, use_threads=False, block_size=len(data) + 3),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char=self.quoting and '"',
                escape_char=self.escape or False,
                newlines_in_values=self.quoting or bool(self.escape),
                ignore_empty_lines=not self.keeps_blanks,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                include_columns=[names[index] for index in wanted],
            ),
            memory_pool=POOL,
        )
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]

    def _for_arrow(self, data: bytes) -> tuple[bytes, str]:
        """The same fields and their delimiter, as Arrow needs: one byte, no padding, and no escape as a letter."""
        given = single = self.delimiter.encode()
        if len(given) > 1:
            single = next((mark for mark in _STAND_INS if mark not in data), b"")
            if not single:
                raise ValueError(
                    f"A file with delimiter={self.delimiter!r} holds binary data. Save it with one character."
                )
        if self.padded or single != given:
            if self._is_plain(data):
                data = data.replace(given + b" " * self.padded, single)
            else:
                between = rb"((?:(?>%s|%s)[\r\n]*+)*+)(?:%s|\Z)" % self._grammar()
                data = single.join(re.findall(between, data + b"\n")[:-1])[:-1]
        if self.escape:
            escape = re.escape(self.escape.encode())
            data = re.sub(rb"(%s%s)|(%s)" % (escape, self._escaped(), escape), rb"\1\2\2", data)
        return data, single.decode()

    def escape_advice(self, data: bytes) -> str:
        """A sentence, if a backslash stands before a quote, a delimiter or a line end."""
        if self.escape or not re.search(rb"\\%s" % self._escaped(), data):
            return ""
        return 'If a backslash escapes what follows it, as from Spark or MySQL, pass escape="\\\\" to Csv. '

    def _unfinished(self, data: bytes, line: int, where: str, limit: str) -> RecordError:
        start = data[:40].decode(errors="replace")
        if not self.quoting or b'"' not in data:
            return RecordError(
                f"Line {line:,} of {where} does not end {limit}: {start!r}. If it is no CSV, read it with Text."
            )
        return QuoteError(
            f"The row on line {line:,} of {where} has a quoted field that does not end {limit}: {start!r}. "
            f"{self.escape_advice(data)}Close the quote or, if the file's quotes are plain text, pass quoting=False "
            "to Csv."
        )

    def _wrong_width(self, record: Chunk, count: int, width: int, where: str) -> RecordError:
        start = record.data.rstrip(b"\r\n")[:60].decode(errors="replace")
        remedy = "Quote each value that holds the delimiter" if count > width else "Complete or delete the line"
        return RecordError(
            f"Line {record.line:,} of {where} has {count} field{'s' * (count > 1)} where the table has {width}: "
            f"{start!r}. {self.escape_advice(record.data)}{remedy}, or pass delimiter= to Csv if {self.delimiter!r} "
            "is not the file's."
        )


def count_lines(data: bytes) -> int:
    return count_feeds(data) + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)
