"""The Csv source."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from gpu_shuffle.common import checks
from gpu_shuffle.common.digests import digest
from gpu_shuffle.sources import findings
from gpu_shuffle.sources.files import File, Paths, check_paths, list_files
from gpu_shuffle.sources.remote import public
from gpu_shuffle.sources.scan import ROW, Scan, Segment, Source, Statistics, whole_parts
from gpu_shuffle.sources.text.decoding import Stretch, TextFile, check_encoding, chunk_bytes
from gpu_shuffle.sources.text.records import Dialect
from gpu_shuffle.sources.text.survey import Options, survey_file
from gpu_shuffle.sources.text.values import TEXT, Reader, Tally, decimal_marks, reader_for, settle


class Csv(Source):
    """CSV or TSV files, local or remote, compressed or not.

    Making a loader reads them through once, to count the rows and to settle each column's type.

    Parameters
    ----------
    paths
        A file, folder, glob or fsspec URL, or a list of them.
    names
        The columns' names, for files with no header.
    delimiter
        By default whichever of comma, semicolon, tab and `|` fits the first lines.
    encoding
        UTF-8 by default. A byte-order mark wins over it.
    types
        For some columns, a type such as "float32" or "string", or a date format such as "%d/%m/%Y".
    nulls
        Cells that are nulls in every column. Empty cells, `NA`, `null` and the like always are, except in text.
    decimal
        "." or ",". Once it is given, thousands separators are read too.
    quoting
        Whether a quote at the start of a field encloses it. True by default, but found from the file for tabs.
    storage_options
        Passed to the fsspec file system.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        names: Sequence[str] | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        types: Mapping[str, Any] | None = None,
        nulls: Sequence[str] | None = None,
        decimal: str | None = None,
        quoting: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._paths = check_paths(paths)
        if delimiter is not None and not (
            isinstance(delimiter, str) and len(delimiter.encode()) == 1 and delimiter not in '"\r\n\0'
        ):
            raise ValueError(f'delimiter must be one ASCII character, such as ";" or "\\t", got {delimiter!r}.')
        if decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", got {decimal!r}.')
        if types is not None and not isinstance(types, Mapping):
            raise TypeError(f'types must map names to types, as in {{"price": "float32"}}, got {types!r}.')
        columns = None if names is None else _strings("names", names)
        if columns is not None and (not columns or not all(columns) or len(set(columns)) < len(columns)):
            raise ValueError(f"names must give each column a name of its own, got {names!r}.")
        missing = () if nulls is None else _strings("nulls", nulls)
        self._options = Options(
            columns,
            delimiter,
            check_encoding(encoding),
            None if quoting is None else checks.boolean("quoting", quoting),
            decimal,
            missing,
            {
                checks.column_name("A key of types", name): reader_for(name, type, missing, decimal)
                for name, type in (types or {}).items()
            },
        )
        self._storage_options = dict(storage_options or {})
        self._findings = findings.Findings()

    def __repr__(self) -> str:
        return f"Csv({self._description()!r})"

    def open(self, cache_dir: Path | None = None) -> Scan:
        files = [listed.file for listed in list_files(self._paths, self._storage_options)]
        identity = digest("Csv", findings.VERSION, [(file.name, file.version) for file in files], self._options)
        found = self._findings.get(identity, cache_dir, lambda: [survey_file(file, self._options) for file in files])
        # A file with no rows may have any header, or none.
        surveys = [(file, survey) for file, survey in zip(files, found, strict=True) if survey and survey["rows"]]
        tallies: dict[str, Tally] = defaultdict(Tally)
        for _, survey in surveys:
            for name, tally in zip(survey["names"], survey["tallies"], strict=True):
                tallies[name].add(Tally(**tally))
        for name in self._options.readers.keys() - tallies.keys() if surveys else ():
            raise ValueError(
                f"types names {name!r}, which is no column of {self._description()}. {checks.suggestion(name, tallies)}"
            )
        readers, doubts = self._settle(tallies, {survey["dialect"]["delimiter"] for _, survey in surveys})
        schemas: dict[pa.Schema, str] = {}
        hidden = {ROW}
        for file, survey in surveys:
            schemas.setdefault(pa.schema([(name, readers[name].type) for name in survey["names"]]), file.name)
            # A pandas index comes first, and a delimiter at the end of each line makes an empty column.
            unnamed = [name for name in survey["unnamed"] if name not in self._options.readers]
            hidden |= {name for name in unnamed if name == survey["names"][0] or not tallies[name].counts}
        return _CsvScan(
            description=self._description(),
            names=tuple(name for name in tallies if name not in hidden),
            schemas=[(where, schema) for schema, where in schemas.items()],
            parts=whole_parts([segment for file, survey in surveys for segment in _segments(file, survey, readers)]),
            identity=identity,
            doubts=doubts,
        )

    def _settle(self, tallies: Mapping[str, Tally], delimiters: set[str]) -> tuple[dict[str, Reader], dict[str, str]]:
        options, doubts = self._options, {}
        marks = {"."} if options.decimal else decimal_marks(tallies.values(), delimiters)
        readers = dict(options.readers)
        for name in tallies.keys() - readers.keys():
            try:
                type, decimal = settle(name, tallies[name], marks)
            except ValueError as error:
                type, decimal, doubts[name] = TEXT, None, str(error)
            readers[name] = Reader(type, options.nulls, decimal or options.decimal)
        return readers, doubts

    def _description(self) -> str:
        more = f" and {len(self._paths) - 1} more" if len(self._paths) > 1 else ""
        return public(self._paths[0]) + more


@dataclass(frozen=True, eq=False)
class _CsvScan(Scan):
    doubts: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """Why a column has no type. That matters only if it is selected."""

    def stored_types(self, name: str) -> list[tuple[str, pa.DataType]]:
        if name in self.doubts:
            raise ValueError(self.doubts[name])
        return super().stored_types(name)


@dataclass(frozen=True)
class _Column:
    index: int
    reader: Reader
    row_bytes: float
    """As text."""
    statistics: Statistics


@dataclass(frozen=True)
class _Rows(Segment):
    text: TextFile
    dialect: Dialect
    width: int
    may_have_blanks: bool
    columns: Mapping[str, _Column]
    stretch: Stretch
    num_rows: int
    where: str

    def read(self, names: Sequence[str], max_rows: int) -> Iterator[Mapping[str, pa.Array]]:
        indices = [self.columns[name].index for name in names]
        size = chunk_bytes(max_rows * sum(map(self.decoded_bytes, names)) / self.num_rows)
        try:
            for block in self.dialect.blocks(self.text.read(self.stretch, size), 1, self.where):
                if self.may_have_blanks:  # Only all of a row's cells can show that it is blank.
                    parsed = self.dialect.parse(block, self.width, self.where)
                    cells = [parsed[index] for index in indices]
                else:
                    cells = self.dialect.parse(block, self.width, self.where, indices)
                piece = {name: self.columns[name].reader.read(own) for name, own in zip(names, cells, strict=True)}
                for first in range(0, len(cells[0]), max_rows):
                    yield {name: values.slice(first, max_rows) for name, values in piece.items()}
        except ValueError as error:  # The survey read these very bytes without one.
            raise self.text.file.changed() from error

    def decoded_bytes(self, name: str) -> int:
        column = self.columns[name]
        type = column.reader.type
        return int(self.num_rows * (column.row_bytes if type == TEXT else max(1, type.bit_width // 8)))

    def statistics(self, name: str) -> Statistics:
        return self.columns[name].statistics


def _segments(file: File, survey: Mapping[str, Any], readers: Mapping[str, Reader]) -> Iterator[Segment]:
    columns = {}
    for index, (name, found) in enumerate(zip(survey["names"], survey["tallies"], strict=True)):
        reader, tally = readers[name], Tally(**found)
        low, high = tally.extremes if tally.extremes and pa.types.is_integer(reader.type) else (None, None)
        has_nulls = (None if reader.nulls else False) if reader.type == TEXT else tally.has_nulls
        columns[name] = _Column(index, reader, tally.text_bytes / survey["rows"], Statistics(low, high, has_nulls))
    text, dialect, width = TextFile(file, *survey["file"]), Dialect(**survey["dialect"]), len(survey["names"])
    for stretch in map(Stretch._make, survey["stretches"]):
        yield _Rows(text, dialect, width, survey["may_have_blanks"], columns, stretch, stretch.rows, file.name)


def _strings(name: str, values: object) -> tuple[str, ...]:
    items = tuple(values) if isinstance(values, Iterable) and not isinstance(values, str) else (None,)
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{name} must be a list of strings, got {values!r}.")
    return tuple(map(str, items))
