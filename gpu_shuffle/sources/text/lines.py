"""The Text source: a line is a row."""

from bisect import bisect_left
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpu_shuffle.common import checks
from gpu_shuffle.common.digests import digest
from gpu_shuffle.sources import findings
from gpu_shuffle.sources.files import File, Paths, check_paths, list_files
from gpu_shuffle.sources.remote import public
from gpu_shuffle.sources.scan import Scan, Segment, Source, Statistics, whole_parts
from gpu_shuffle.sources.text.decoding import SURVEY_BYTES, Stretch, TextFile, check_encoding, chunk_bytes

# Cutting by lines, not bytes, puts the cuts of line-aligned files at the same rows.
_STRETCH_LINES = 1 << 16
_LONGEST_LINE = 1 << 30


class Text(Source):
    """Text files, local or remote, compressed or not. Each line is a row, blank ones too.

    Parameters
    ----------
    paths
        A file, folder, glob or fsspec URL, or a list of them, whose lines become the column `text`; or a
        mapping of column name to such paths, whose lines are paired by number.
    encoding
        UTF-8 by default. A byte-order mark wins over it.
    storage_options
        Passed to the fsspec file system.
    """

    def __init__(
        self,
        paths: Paths | Mapping[str, Paths],
        *,
        encoding: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        columns = paths if isinstance(paths, Mapping) else {"text": paths}
        if not columns:
            raise ValueError('Text needs at least one column, as in Text({"source": "a.txt", "target": "b.txt"}).')
        self._paths = {checks.column_name("A key of Text", name): check_paths(given) for name, given in columns.items()}
        self._encoding = check_encoding(encoding)
        self._storage_options = dict(storage_options or {})
        self._findings = findings.Findings()

    def __repr__(self) -> str:
        return f"Text({self._description()!r})"

    def open(self, cache_dir: Path | None = None) -> Scan:
        files = {
            name: [listed.file for listed in list_files(paths, self._storage_options)]
            for name, paths in self._paths.items()
        }
        versions = {name: [(file.name, file.version) for file in column] for name, column in files.items()}
        identity = digest("Text", findings.VERSION, versions, self._encoding)
        found = self._findings.get(
            identity, cache_dir, lambda: {name: [self._survey(file) for file in files[name]] for name in files}
        )
        _check_alignment(
            files, {name: [sum(rows for rows, _, _ in f["stretches"]) for f in found[name]] for name in files}
        )
        runs = {
            name: [
                _Run(TextFile(file, *survey["file"]), survey["newline"].encode(), Stretch(*stretch))
                for file, survey in zip(files[name], found[name], strict=True)
                for stretch in survey["stretches"]
            ]
            for name in files
        }
        schema = pa.schema(dict.fromkeys(files, pa.large_string()))
        description = self._description()
        return Scan(description, tuple(files), [(description, schema)], whole_parts(_segments(runs)), identity)

    def _survey(self, file: File) -> dict[str, Any]:
        text = TextFile.examine(file, self._encoding)
        # A lone CR ends lines only in a file with no LF. Elsewhere it is a stray, which would misalign pairs.
        head = text.head()
        newline = b"\r" if b"\r" in head[:-1] and b"\n" not in head else b"\n"
        cuts, lines, size = [(0, 0)], 0, 0
        for block in _whole_lines(text.chunks(SURVEY_BYTES), newline, text.name):
            ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord(newline)) + 1
            if newline == b"\r" and b"\n" in block:
                raise ValueError(f"{text.name} ends its first lines with CR and later ones with LF. Save it with one.")
            for index in range(-(lines + 1) % _STRETCH_LINES, len(ends), _STRETCH_LINES) if text.seekable else ():
                cuts.append((lines + index + 1, size + int(ends[index])))
            lines, size = lines + len(ends) + (not block.endswith(newline)), size + len(block)
        stretches = [Stretch(b[0] - a[0], a[1], b[1]) for a, b in pairwise([*cuts, (lines, size)]) if b[0] > a[0]]
        return {"file": text.settings(), "newline": newline.decode(), "stretches": stretches}

    def _description(self) -> str:
        paths = [path for column in self._paths.values() for path in column]
        more = f" and {public(paths[1])}" if len(paths) == 2 else f" and {len(paths) - 1} more"
        return public(paths[0]) + more * (len(paths) > 1)


class _Run(NamedTuple):
    """Consecutive lines of one file."""

    text: TextFile
    newline: bytes
    stretch: Stretch

    def lines(self, size: int) -> Iterator[pa.Array]:
        count = 0
        for block in _whole_lines(self.text.read(self.stretch, size), self.newline, self.text.name):
            body = (block.replace(b"\r\n", b"\n") if b"\r" in block else block).removesuffix(self.newline)
            whole = pa.array([body], pa.large_binary())
            lines = pc.split_pattern(whole, self.newline).flatten()
            count += len(lines)
            if count > self.stretch.rows:
                break
            yield lines.cast(pa.large_string())
        if count != self.stretch.rows:
            raise self.text.file.changed()


@dataclass(frozen=True)
class _Lines(Segment):
    """The same lines of every column."""

    runs: Mapping[str, Sequence[_Run]]
    num_rows: int
    where: str

    def read(self, names: Sequence[str], max_rows: int) -> Iterator[Mapping[str, pa.Array]]:
        with ExitStack() as stack:
            readers = {name: stack.enter_context(closing(self._column(name, max_rows))) for name in names}
            held = {name: pa.array([], pa.large_string()) for name in names}
            while True:
                held = {name: lines if len(lines) else next(readers[name], lines) for name, lines in held.items()}
                count = min(max_rows, *map(len, held.values()))
                if not count:
                    return
                yield {name: lines[:count] for name, lines in held.items()}
                held = {name: lines[count:] for name, lines in held.items()}

    def decoded_bytes(self, name: str) -> int:
        return sum(run.stretch.stop - run.stretch.start for run in self.runs[name]) + 8 * self.num_rows

    def statistics(self, name: str) -> Statistics:
        return Statistics(has_nulls=False)

    def _column(self, name: str, max_rows: int) -> Generator[pa.Array, None, None]:
        size = chunk_bytes(max_rows * (self.decoded_bytes(name) / self.num_rows - 8))
        for run in self.runs[name]:
            yield from run.lines(size)


def _whole_lines(chunks: Iterable[bytes], newline: bytes, where: str) -> Iterator[bytes]:
    """Blocks that end where a line does; the last one may lack its `newline`."""
    held: list[bytes] = []
    size = 0
    for chunk in chunks:
        if cut := chunk.rfind(newline) + 1:
            yield b"".join([*held, chunk[:cut]])
            held, size = [], 0
        held.append(chunk[cut:])
        size += len(chunk) - cut
        if size > _LONGEST_LINE:
            raise ValueError(f"{where} has a line of more than 1 GiB, and a line is a row. Break it into lines.")
    if size:
        yield b"".join(held)


def _check_alignment(files: Mapping[str, Sequence[File]], counts: Mapping[str, list[int]]) -> None:
    first, *others = files
    for other in others:
        pairs = [(f"Column {first!r}", sum(counts[first]), f"column {other!r}", sum(counts[other]))]
        if len(files[first]) == len(files[other]):  # Equal totals could hide two faults that cancel.
            names = ([file.name for file in files[name]] for name in (first, other))
            pairs = list(zip(next(names), counts[first], next(names), counts[other], strict=True))
        for one, count, another, other_count in pairs:
            if count != other_count:
                raise ValueError(
                    f"{one} has {count:,} lines but {another} has {other_count:,}, so columns {first!r} and "
                    f"{other!r} cannot be paired line by line. Blank lines count, also at the end: find the "
                    "line that only one has, and add it to the other or remove it."
                )


def _segments(runs: Mapping[str, Sequence[_Run]]) -> list[_Lines]:
    """Cut at each row where every column starts a run."""
    starts = {name: [0, *accumulate(run.stretch.rows for run in column)] for name, column in runs.items()}
    segments = []
    for first, stop in pairwise(sorted(set.intersection(*map(set, starts.values())))):
        own = {name: runs[name][bisect_left(at, first) : bisect_left(at, stop)] for name, at in starts.items()}
        segments.append(_Lines(own, stop - first, " and ".join(column[0].text.name for column in own.values())))
    return segments
