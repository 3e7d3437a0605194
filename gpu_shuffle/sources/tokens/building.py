"""Tokenizing a source once: on every core, with the machine's other ranks, and for later runs if there is a cache."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_shuffle.common import caching, host, ranks
from gpu_shuffle.common.digests import digest, digest_bytes
from gpu_shuffle.common.folders import writing_to
from gpu_shuffle.common.threads import NEVER, Pool, Stop
from gpu_shuffle.sharing.raw_files import Bytes, Folder, RawFile
from gpu_shuffle.sharing.workspace import Room, Terms, Workspace
from gpu_shuffle.sources.tokens.documents import Documents
from gpu_shuffle.sources.tokens.store import Segment, TokenFile, TokenStore

VERSION = 2

# A task's text. There are enough of them to go round, and few enough to list.
_LEAST_BYTES, _USUAL_BYTES, _MOST_BYTES = 16 << 10, 1 << 20, 16 << 20
_FEW_TASKS, _MANY_TASKS = 256, 1 << 14
_MAX_THREADS = 16


def open_tokens(documents: Documents, cache_dir: Path | None, stop: Stop = NEVER) -> TokenStore:
    if cache_dir is None or documents.key is None:
        file, workspace = _tokenize(documents, cache_dir, stop)
        return TokenStore(file, held=workspace)  # A rank that comes late then finds the work done.
    entry = _Entry(documents, cache_dir)
    with suppress(*caching.DAMAGE):
        return TokenStore(file := entry.read(), partial(entry.verify, file))
    return TokenStore(entry.keep(stop))


def is_cached(documents: Documents, cache_dir: Path) -> bool:
    return _Entry(documents, cache_dir).index.exists()


def other_tokens(path: Path) -> OSError:
    return OSError(
        f"The source had to be tokenized again, and gave other tokens than {path} had: the tokenizer is random, or "
        "was changed. Make the source and the loader again."
    )


class _Entry:
    """The segments end to end, and an index of them."""

    def __init__(self, documents: Documents, cache_dir: Path) -> None:
        self._documents, self._folder = documents, Folder(cache_dir, "cache_dir")
        self._path = cache_dir / f"tokens-v{VERSION}-{documents.key}"
        self.index = self._path.with_suffix(".index.json")

    def read(self, *, whole: bool = False, stop: Stop = NEVER) -> TokenFile:
        return self._open(caching.read_json(self.index), whole, stop)

    def keep(self, stop: Stop) -> TokenFile:
        """A file that is whole. All who miss it tokenize together, and one of them then writes it."""
        with suppress(*caching.DAMAGE):
            return self.read(whole=True, stop=stop)
        file, workspace = _tokenize(self._documents, self._folder.path, stop)
        with closing(workspace):
            verify = partial(self._open, whole=True, stop=stop)
            return self._open(caching.keep_json(self.index, partial(self._write, file), verify, stop), False, stop)

    def verify(self, opened: TokenFile, stop: Stop) -> TokenFile:
        """Rows have been counted and planned by the one that was `opened`."""
        file = self.keep(stop)
        is_the_same = file.segments == opened.segments and _lengths_hash(file) == _lengths_hash(opened)
        if not (is_the_same or (file.stream == opened.stream and np.array_equal(file.offsets(), opened.offsets()))):
            raise other_tokens(self._path)
        return file

    def _open(self, found: dict[str, Any], whole: bool, stop: Stop) -> TokenFile:
        segments = [Segment.from_json(*segment) for segment in found["segments"]]
        size = sum(segment.nbytes for segment in segments)
        caching.expect(f"the size of {self._path.name}", self._path.stat().st_size, size)
        file = TokenFile(RawFile(os.open(self._path, os.O_RDONLY), self._folder), segments)
        caching.expect(f"the hash of the lengths in {self._path.name}", _lengths_hash(file), found["lengths"])
        if whole:
            caching.expect(f"the checksum of {self._path.name}", caching.checksum(self._path, stop), found["checksum"])
        return file

    def _write(self, file: TokenFile) -> dict[str, Any]:
        with caching.drafted(self._path) as draft:
            with writing_to(*self._folder), draft.open("xb") as stream:
                stream.writelines(data.data for data in file.contents())
            checksum = caching.checksum(draft)
        return {"segments": file.end_to_end(), "lengths": _lengths_hash(file), "checksum": checksum}


def _lengths_hash(file: TokenFile) -> str:
    return digest([digest_bytes(file.stored_lengths(segment)) for segment in file.segments])


class _Task(NamedTuple):
    fragment: int
    first: int
    stop: int


def _tokenize(documents: Documents, cache_dir: Path | None, stop: Stop) -> tuple[TokenFile, Workspace]:
    folder = Folder(cache_dir, "cache_dir") if cache_dir else Folder(Path(tempfile.gettempdir()), "cache_dir or TMPDIR")
    tasks = _cut(documents)
    key = documents.key and digest(documents.key, VERSION, tasks)
    with Workspace.join(key, Room(0, folder), partial(Terms, len(tasks)), stop).closed_on_failure() as workspace:
        board = workspace.board
        board.complete(range(len(tasks)), partial(_work, documents, tasks, workspace), stop)
        segments = [Segment.from_json(*board.result(task)) for task in range(len(tasks))]
        # A descriptor of its own, since a fork closes the workspace's.
        return TokenFile(RawFile(os.dup(workspace.files[-1].descriptor), folder), segments), workspace


def _cut(documents: Documents) -> list[_Task]:
    """Runs of rows. They may be parts of a fragment, since tokenizing one takes far longer than reading it."""
    fragments = documents.scan.fragments
    row_bytes = [fragment.row_bytes(documents.recipe.columns) for fragment in fragments]
    total = sum(fragment.num_rows * size for fragment, size in zip(fragments, row_bytes, strict=True))
    nbytes = max(_LEAST_BYTES, min(_USUAL_BYTES, total / _FEW_TASKS), min(_MOST_BYTES, total / _MANY_TASKS))
    return [
        _Task(number, first, min(first + step, fragment.num_rows))
        for number, (fragment, size) in enumerate(zip(fragments, row_bytes, strict=True))
        for step in [max(1, int(nbytes / size))]
        for first in range(0, fragment.num_rows, step)
    ]


def _work(documents: Documents, tasks: Sequence[_Task], workspace: Workspace, claimed: Iterator[int]) -> None:
    threads, ended = min(host.cores(ranks.local_size()), _MAX_THREADS), Stop()

    def encode(read: tuple[int, dict[str, pa.Array]]) -> tuple[int, Segment, Bytes]:
        number, piece = read
        where = documents.scan.fragments[tasks[number].fragment].where
        return number, *Segment.encode(*documents.tokenize(piece, where, ended))

    with closing(Pool("tokenize", threads, ended)) as pool:
        try:
            for number, segment, data in pool.map(encode, _read(documents, tasks, claimed), ahead=threads):
                extent = workspace.extent(workspace.allocate(len(data)))
                extent.write(data)
                workspace.board.finish(number, segment._replace(start=extent.start))
        finally:
            ended.set()  # Or an error or a Ctrl-C would wait for whole tasks.


def _read(
    documents: Documents, tasks: Sequence[_Task], claimed: Iterator[int]
) -> Iterator[tuple[int, dict[str, pa.Array]]]:
    """Claims ascend, so a fragment is read once, past the rows that other ranks took."""
    fragment, start = None, 0
    pieces: Iterator[pa.Table]
    held: pa.Table
    for number in claimed:
        task = tasks[number]
        if task.fragment != fragment:
            fragment, start = task.fragment, 0
            pieces = map(pa.table, documents.scan.fragments[fragment].read(documents.types, _USUAL_BYTES))
            held = next(pieces)
        while start + len(held) < task.stop:
            passed = min(len(held), max(0, task.first - start))
            held, start = pa.concat_tables([held.slice(passed), next(pieces)]), start + passed
        rows = held.slice(task.first - start, task.stop - task.first)
        if task.stop == documents.scan.fragments[fragment].num_rows:
            next(pieces, None)  # A fragment is checked at its end.
        yield number, {name: rows[name].combine_chunks() for name in rows.column_names}
