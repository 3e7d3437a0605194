"""Dropping the statistics of a column chunk whose minimum or maximum has fewer bytes than its type.

pyarrow aborts the process when it decodes one, and cannot show it undecoded. So this walks the footer, which is in
Thrift's compact protocol: https://github.com/apache/thrift/blob/master/doc/specs/thrift-compact-protocol.md
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import pyarrow.parquet as pq

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_FIXED_BYTES = {_TRUE: 0, _FALSE: 0, _BYTE: 1, _DOUBLE: 8}
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 12, "BYTE_ARRAY": 0}

# Fields of parquet.thrift, as their number and type.
_ROW_GROUPS, _COLUMNS, _META_DATA, _STATISTICS = (4, _LIST), (1, _LIST), (3, _STRUCT), (12, _STRUCT)


def without_short_bounds(footer: bytes, metadata: pq.FileMetaData) -> bytes | None:
    """None if it has none. `metadata` is what Arrow made of `footer`."""
    columns = map(metadata.schema.column, range(metadata.num_columns))
    walk = _Walk(footer, [_WIDTHS.get(column.physical_type, column.length) for column in columns])
    try:
        groups = walk.row_groups()
    except (IndexError, RecursionError):
        groups = None
    if groups != [metadata.row_group(index).num_columns for index in range(metadata.num_row_groups)]:
        raise ValueError("its fields are not of the types that they claim")
    if not walk.unsound:
        return None
    edges = [0, *(edge for span in walk.unsound for edge in span), len(footer)]
    # A zero byte is an empty struct.
    return b"\0".join(footer[first:stop] for first, stop in zip(edges[::2], edges[1::2], strict=True))


class _Walk:
    def __init__(self, data: bytes, widths: Sequence[int]) -> None:
        self._data, self._widths, self._at = data, widths, 0
        self.unsound: list[tuple[int, int]] = []
        """Where the statistics to drop lie."""

    def row_groups(self) -> list[int]:
        """Walk it all. Each row group's number of chunks shows whether Arrow read it in the same way."""
        counts = []
        for _ in self._each(_ROW_GROUPS):
            counts = [sum(self._chunks() for _ in self._each(_COLUMNS)) for _ in range(self._list_header()[0])]
        return counts

    def _chunks(self) -> int:
        count, data, start = self._list_header()[0], self._data, _chunk_start().match
        for index in range(count):
            width = self._widths[index] if index < len(self._widths) else 0
            if (found := start(data, self._at)) and (found := _chunk_end(width).match(data, found.end())):
                self._at = found.end()
                continue
            for _ in self._each(_META_DATA):
                for _ in self._each(_STATISTICS):
                    self._statistics(width)
        return count

    def _statistics(self, width: int) -> None:
        first, short = self._at, False
        for _, type in self._fields():
            if type == _BINARY:
                length = self._integer()
                self._at += length
                short |= length < width
            else:
                self._skip(type)
        if short:
            self.unsound.append((first, self._at))

    def _each(self, wanted: tuple[int, int] | None) -> Iterator[None]:
        """Go through a struct, and stop before each value of the field `wanted`, for the caller to read."""
        for field in self._fields():
            if field == wanted:
                yield
            else:
                self._skip(field[1])

    def _fields(self) -> Iterator[tuple[int, int]]:
        number = 0
        while (header := self._byte()) & 15:
            if header >> 4:
                number += header >> 4
            else:
                zigzag = self._integer() & 0xFFFFFFFF
                number = (zigzag >> 1) ^ -(zigzag & 1)
            yield number & 0xFFFF, header & 15

    def _skip(self, type: int) -> None:
        if _I16 <= type <= _I64:
            self._integer()
        elif type == _BINARY:
            length = self._integer()
            self._at += length
        elif type == _STRUCT:
            if found := _flat_struct().match(self._data, self._at):
                self._at = found.end()
            else:
                for _, inner in self._fields():
                    self._skip(inner)
        elif type in (_LIST, _SET):
            count, item = self._list_header()
            self._skip_items(count, [item])
        elif type == _MAP:
            if count := self._integer():
                self._skip_items(count, divmod(self._byte(), 16))
        else:
            self._at += _FIXED_BYTES.get(type, 16)  # The last type is a UUID.

    def _skip_items(self, count: int, types: Sequence[int]) -> None:
        if count > len(self._data):
            raise IndexError
        # In a field, a boolean is part of the header. Here it takes a byte.
        for type in [_BYTE if type in (_TRUE, _FALSE) else type for type in types] * count:
            self._skip(type)

    def _list_header(self) -> tuple[int, int]:
        count, type = divmod(self._byte(), 16)
        return self._integer() if count == 15 else count, type

    def _byte(self) -> int:
        self._at += 1
        return self._data[self._at - 1]

    def _integer(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self._byte()) & 127) << shift
            if byte < 128:
                return value
        raise IndexError


# The walk takes several times as long as Arrow takes to read the footer. These patterns pass over what ordinary
# writers produce in one step. They match only what the walk would accept, and leave it all the rest.

_INTEGER = rb"[\x80-\xff]*[\x00-\x7f]"
_LONGEST_TEXT = 64


def _field(*types: int) -> bytes:
    return b"[%s]" % re.escape(bytes(step << 4 | type for step in range(1, 16) for type in types))


def _binary(lengths: Iterable[int]) -> bytes:
    return b"(?:%s)" % b"|".join(b"%s.{%d}" % (re.escape(bytes([length])), length) for length in lengths)


def _list(type: int, item: bytes, counts: Iterable[int]) -> bytes:
    return b"(?:%s)" % b"|".join(b"%s(?:%s){%d}" % (re.escape(bytes([n << 4 | type])), item, n) for n in counts)


_NUMBER = _field(_I16, _I32, _I64) + _INTEGER
_TEXT = _binary(range(_LONGEST_TEXT + 1))


@cache
def _flat_struct() -> re.Pattern[bytes]:
    """A column of the schema, or its sort order."""
    return re.compile(rb"(?:%s|%s%s|%s\0)*\0" % (_NUMBER, _field(_BINARY), _TEXT, _field(_STRUCT)), re.DOTALL)


@cache
def _chunk_start() -> re.Pattern[bytes]:
    """A chunk's offset, and then its metadata as far as the statistics: type, encodings, path, sizes and offsets."""
    encodings, path = _list(_I32, rb"[\x00-\x7f]", range(1, 6)), _list(_BINARY, _TEXT, (1, 3))
    return re.compile(
        rb"\x26%s\x1c\x15[\x00-\x7f]\x19%s\x19%s(?:%s)*" % (_INTEGER, encodings, path, _NUMBER), re.DOTALL
    )


@cache
def _chunk_end(width: int) -> re.Pattern[bytes]:
    """The rest of a chunk, if every bound in it has `width` bytes."""
    bound = _TEXT if width <= 0 else _binary([width]) if width < 128 else rb"(?!)"
    histogram = _field(_LIST) + _list(_I64, _INTEGER, range(5))
    statistics = rb"(?:%s%s|%s|%s|%s)*\0" % (_field(_BINARY), bound, _NUMBER, _field(_TRUE, _FALSE), histogram)
    page_counts = _field(_LIST) + _list(_STRUCT, rb"\x15[\x00-\x7f]\x15[\x00-\x7f]\x15%s\0" % _INTEGER, range(1, 4))
    return re.compile(
        rb"(?:%s%s|%s|%s)*\0(?:%s)*\0" % (_field(_STRUCT), statistics, page_counts, _NUMBER, _NUMBER), re.DOTALL
    )
