"""Cutting CSV into blocks of whole records, and parsing each block into columns of strings.

pyarrow's streaming reader is not used. It reads ahead on threads of its own, loses the LF of a quoted CRLF
at the edge of a block, and accepts an unclosed quote, which swallows the rows after it.
"""

import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpu_shuffle.sources.text.decoding import POOL

LONGEST_RECORD = 64 << 20

_QUOTED = rb'"(?:[^"]++|"")*+"'
_END = rb"(?:\r\n|\n|\r)"


class RecordError(ValueError):
    """A record that the dialect does not fit."""


class QuoteError(RecordError):
    pass


class Block(NamedTuple):
    """Whole records, and the number of their first line."""

    data: bytes
    line: int


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: bool
    padded: bool = False
    """Whether a space follows each delimiter."""

    def records(self, data: bytes) -> Iterator[bytes]:
        """Each record with its line end. Unlike `blocks`, this takes a bad quote for a letter."""
        return (match[0] for match in self._record.finditer(data) if match[0])

    def fields(self, record: bytes) -> list[str]:
        record, delimiter = self._unpadded(record.rstrip(b"\r\n")), self.delimiter.encode()
        if not self.quoting or b'"' not in record:
            return record.decode(errors="replace").split(self.delimiter)
        found = re.findall(rb"(?:(%s)|([^%s]*))%s" % (_QUOTED, self._delimiter, self._delimiter), record + delimiter)
        return [(quoted[1:-1].replace(b'""', b'"') or bare).decode(errors="replace") for quoted, bare in found]

    def blocks(self, chunks: Iterable[bytes], line: int, where: str) -> Iterator[Block]:
        held, wanted = b"", 0
        for chunk in chunks:
            held += chunk
            if len(held) < wanted:
                continue
            # A last CR may be half of a CRLF.
            cut = self._whole(held, len(held) - held.endswith(b"\r"), line, where)
            if cut:
                yield Block(held[:cut], line)
                held, line = held[cut:], line + count_lines(held[:cut])
            if len(held) > LONGEST_RECORD:
                raise self._unfinished(held, line, where, f"within {LONGEST_RECORD >> 20} MiB")
            wanted = min(2 * len(held), LONGEST_RECORD)  # A long record is not searched again for each chunk.
        if held:
            cut = self._whole(held + b"\n", len(held) + 1, line, where)
            if cut <= len(held):
                raise self._unfinished(held[cut:], line + count_lines(held[:cut]), where, "before the file does")
            yield Block(held, line)

    def parse(self, block: Block, width: int, where: str, wanted: Sequence[int] | None = None) -> list[pa.Array]:
        """The `wanted` columns. With None, all of them, less the rows that are blank."""
        try:
            columns = self._parse(block.data, width, wanted)
        except pa.ArrowInvalid:
            kept = []
            for line, record in self._numbered(block):
                fields = self.fields(record)
                if len(fields) == width:
                    kept.append(record)
                elif any(map(str.strip, fields)):
                    raise self._wrong_width(record, line, width, where) from None
            columns = self._parse(b"".join(kept), width, wanted)
        return columns if wanted is not None else _without_blank_rows(columns)

    def line_of(self, block: Block, row: int, width: int) -> int:
        """The line on which one of the rows that `parse` gave begins."""
        for line, record in self._numbered(block):
            fields = self.fields(record)
            row -= any(map(str.strip, fields)) or (width == 1 and record.rstrip(b"\r\n") == b'""')
            if row < 0:
                return line
        return block.line

    def _numbered(self, block: Block) -> Iterator[tuple[int, bytes]]:
        line = block.line
        for record in self.records(block.data):
            yield line, record
            line += count_lines(record)

    def _parse(self, data: bytes, width: int, wanted: Sequence[int] | None) -> list[pa.Array]:
        # Arrow's threads may be the last to drop the buffer, so it must not be Python's. The line end before
        # it keeps Arrow from taking a first U+FEFF for a byte-order mark.
        buffer = pa.BufferOutputStream(POOL)
        buffer.write(b"\n" + self._unpadded(data))
        names = [str(index) for index in range(width)]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(buffer.getvalue()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 2),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter, quote_char=self.quoting and '"', newlines_in_values=self.quoting
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                include_columns=[names[index] for index in wanted or ()],
            ),
            memory_pool=POOL,
        )
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]

    def _whole(self, data: bytes, size: int, line: int, where: str) -> int:
        """Where the last whole record within `size` ends."""
        if not self.quoting or b'"' not in data:
            return max(data.rfind(b"\n", 0, size), data.rfind(b"\r", 0, size)) + 1
        match = self._sound_records.match(data, 0, size)
        assert match  # It can match nothing.
        cut, stopped = match.end(1), match.end()
        closed = re.compile(_QUOTED).match(data, stopped, size)
        if closed and closed.end() < size:
            value = data[stopped : closed.end() + 10].decode(errors="replace")
            raise QuoteError(
                f"Line {line + count_lines(data[:stopped]):,} of {where} has a field that goes on after its closing "
                f"quote: {reprlib.repr(value)}. Double each quote inside a quoted field or, if the file's quotes are "
                "plain text, pass quoting=False to Csv."
            )
        return cut

    def _unfinished(self, data: bytes, line: int, where: str, limit: str) -> RecordError:
        start = data[:40].decode(errors="replace")
        if not self.quoting or b'"' not in data:
            return RecordError(f"Line {line:,} of {where} does not end {limit}: {start!r}. Check that it is CSV.")
        return QuoteError(
            f"The row on line {line:,} of {where} has a quoted field that does not end {limit}: {start!r}. Close "
            "the quote or, if the file's quotes are plain text, pass quoting=False to Csv."
        )

    def _wrong_width(self, record: bytes, line: int, width: int, where: str) -> RecordError:
        count, start = len(self.fields(record)), record.rstrip(b"\r\n")[:60].decode(errors="replace")
        remedy = "Quote each value that holds the delimiter" if count > width else "Complete or delete the line"
        return RecordError(
            f"Line {line:,} of {where} has {count} field{'s' * (count > 1)} where the table has {width}: {start!r}. "
            f"{remedy}, or pass delimiter= to Csv if {self.delimiter!r} is not the file's."
        )

    def _unpadded(self, data: bytes) -> bytes:
        if not self.padded:
            return data
        if not self.quoting or b'"' not in data:
            return data.replace(self.delimiter.encode() + b" ", self.delimiter.encode())
        return re.sub(rb"(%s%s)|(?<=%s) " % (self._field_start, _QUOTED, self._delimiter), rb"\1", data)

    @property
    def _delimiter(self) -> bytes:
        return re.escape(self.delimiter.encode())

    @property
    def _field_start(self) -> bytes:
        """A quote opens a field only here. Anywhere else, as in 5" nail, it is a letter."""
        return rb"(?:(?<![^%s\r\n])%s)" % (self._delimiter, rb"|(?<=%s )" % self._delimiter if self.padded else b"")

    @property
    def _quoted_field(self) -> bytes:
        return rb"%s%s(?![^%s\r\n])" % (self._field_start, _QUOTED, self._delimiter)

    @cached_property
    def _record(self) -> re.Pattern[bytes]:
        body = rb'(?:[^"\r\n]++|%s|")*+' % self._quoted_field if self.quoting else rb"[^\r\n]*+"
        return re.compile(body + _END + b"?")

    @cached_property
    def _sound_records(self) -> re.Pattern[bytes]:
        """Whole records, and then as much of another as is sound."""
        body = rb'(?:[^"\r\n]++|%s|(?!%s)")*+' % (self._quoted_field, self._field_start)
        return re.compile(rb"((?:%s%s)*+)%s" % (body, _END, body))


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def _without_blank_rows(columns: list[pa.Array]) -> list[pa.Array]:
    # A lone column has an empty cell only where it was written as "", which is how a null is told from a gap.
    blank = pc.utf8_is_space(columns[0]) if len(columns) == 1 else None
    for column in columns if blank is None else ():
        empty = pc.or_(pc.equal(pc.binary_length(column), 0), pc.utf8_is_space(column))
        blank = empty if blank is None else pc.and_(blank, empty)
        if not pc.any(blank).as_py():
            return columns
    return [column.filter(pc.invert(blank)) for column in columns]
