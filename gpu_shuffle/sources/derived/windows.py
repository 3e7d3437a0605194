"""The Windows source: a stream of tokens, cut into rows for a language model."""

import logging
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpu_shuffle.common import arrow_types, caching, checks
from gpu_shuffle.common.digests import digest, digest_bytes
from gpu_shuffle.common.folders import writing_to
from gpu_shuffle.common.threads import NEVER, Stop
from gpu_shuffle.common.tokenizing import Tokenizer
from gpu_shuffle.sources.fragments import DecodeRequest, Fragment, Piece, Types, numbered
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.sources.scan import Scan, Source
from gpu_shuffle.sources.statistics import Statistics

log = logging.getLogger(__name__)

_PIECE_BYTES = 1 << 20
_FRAGMENT_TOKENS = 1 << 21
_SHIFTS = {"input": 0, "target": 1}


class Windows(Source):
    """A column's tokens joined into one stream, and cut into rows of `input` and `target`.

    Row i has tokens `[i * length, (i + 1) * length)` as `input`, and those one later as `target`, both
    int64. Tokens after the last whole window, fewer than `length`, are left out.

    Parameters
    ----------
    source
        Any source.
    column
        Strings, with `tokenizer`; or else integers, or lists of them.
    length
        Tokens in a row.
    tokenizer
        A Hugging Face tokenizer, or a function from a string to ids. It runs when a loader is made.
    separator
        A token id to put after each of the source's rows.
    """

    reads_rows_to_open = True

    def __init__(
        self, source: Any, column: str, length: int, *, tokenizer: Any = None, separator: int | None = None
    ) -> None:
        self._source, self._column = source, checks.column_name("Windows' column", column)
        self._length = checks.integer("length", length, 1, 2**31 - 1)
        self._tokenizer = None if tokenizer is None else Tokenizer(tokenizer, whole=True)
        if isinstance(separator, str):
            raise TypeError(f"separator must be a token's id, got {separator!r}. Look the id up in the tokenizer.")
        self._separator = checks.optional_integer("separator", separator)
        self._latest: tuple[object, _TokenFile, dict[str, Any]] | None = None

    def __repr__(self) -> str:
        return f"Windows(column={self._column!r}, length={self._length})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def open(self, cache_dir: Path | None = None) -> Scan:
        scan, length = open_source(self._source, cache_dir), self._length
        dtype = self._token_dtype(scan)
        ids = self._tokenizer.fingerprint() if self._tokenizer else "stored"
        key = scan.identity and ids and digest("tokens", scan.identity, self._column, ids, self._separator, dtype.str)
        if key and self._latest and self._latest[0] == (key, cache_dir):
            _, tokens, found = self._latest
        else:
            tokens, found = self._token_file(scan, dtype, key, cache_dir)
            self._latest = ((key, cache_dir), tokens, found) if key else None
        rows, description = max(0, found["count"] - 1) // length, f"windows over {scan.description}"
        if not rows:
            raise ValueError(
                f"Column {self._column!r} of {scan.description} has {found['count']:,} tokens, and one window of "
                f"length {length:,} needs {length + 1:,}. Use a shorter length, or more text."
            )
        log.info(
            "%d tokens make %d windows; the last %d are left out.", found["count"], rows, (found["count"] - 1) % length
        )
        step, extremes = max(1, _FRAGMENT_TOKENS // length), Statistics(found["low"], found["high"], False)
        fragments = [
            _Windows(tokens, dtype, first * length, length, extremes, min(step, rows - first), description)
            for first in range(0, rows, step)
        ]
        schema = pa.schema(dict.fromkeys(_SHIFTS, pa.list_(pa.int64(), length)))
        identity = key and digest("Windows", key, length)
        schemas = [(description, schema)]
        return Scan(description, tuple(_SHIFTS), schemas, numbered(fragments), identity, splits=scan.splits)

    def _token_dtype(self, scan: Scan) -> np.dtype[Any]:
        type = scan.type_of(self._column)
        item = type.value_type if isinstance(type, pa.LargeListType | pa.FixedSizeListType) else type
        if self._tokenizer and pa.types.is_large_string(type):
            dtype = np.dtype(self._tokenizer.id_dtype)
        elif not self._tokenizer and pa.types.is_integer(item):
            dtype = np.dtype(arrow_types.stored_dtype(item)[0])
        else:
            remedy = "Leave tokenizer= out" if pa.types.is_integer(item) else "Name another column"
            raise ValueError(
                f"Windows takes strings with a tokenizer, or token ids without one, but column {self._column!r} of "
                f"{scan.description} holds {type}. {'Pass tokenizer=' if pa.types.is_large_string(type) else remedy}."
            )
        holds_all = dtype != np.uint64 and (self._separator or 0) <= np.iinfo(dtype).max
        return dtype if holds_all else np.dtype(np.int64)

    def _token_file(
        self, scan: Scan, dtype: np.dtype[Any], key: str | None, cache_dir: Path | None
    ) -> tuple["_TokenFile", dict[str, Any]]:
        if not key or cache_dir is None:
            with tempfile.TemporaryFile(dir=cache_dir) as stream:
                found = self._write(scan, dtype, stream, cache_dir or Path(tempfile.gettempdir()))
                return _TokenFile(os.dup(stream.fileno())), found
        path, entry = cache_dir / f"{key}.tokens", cache_dir / f"{key}.tokens.json"

        written = False

        def write() -> dict[str, Any]:
            nonlocal written
            written = True
            with caching.drafted(path) as draft:
                with writing_to(cache_dir, "cache_dir"):
                    stream = draft.open("xb")
                with stream:
                    found = self._write(scan, dtype, stream, cache_dir)
                return found | {"checksum": caching.checksum(draft)}

        def has_size(found: dict[str, Any]) -> None:
            caching.expect(f"the size of {path.name}", path.stat().st_size, found["count"] * dtype.itemsize)

        def verified(stop: Stop) -> int:
            def has_checksum(found: dict[str, Any]) -> None:
                caching.expect(f"the checksum of {path.name}", caching.checksum(path, stop), found["checksum"])

            caching.keep_json(entry, write, has_checksum, stop)
            return os.open(path, os.O_RDONLY)

        found = caching.keep_json(entry, write, has_size)
        return _TokenFile(os.open(path, os.O_RDONLY), None if written else verified), found

    def _write(self, scan: Scan, dtype: np.dtype[Any], stream: IO[bytes], folder: Path) -> dict[str, Any]:
        count, extremes = 0, []
        for tokens in self._tokens(scan):
            with writing_to(folder, "cache_dir"):
                stream.write(tokens.astype(dtype).data)
                stream.flush()
            count += len(tokens)
            extremes += [int(tokens.min()), int(tokens.max())] if len(tokens) else []
        return {"count": count, "low": min(extremes, default=0), "high": max(extremes, default=0)}

    def _tokens(self, scan: Scan) -> Iterator[NDArray[np.int64]]:
        for piece in scan.read(self._column, _PIECE_BYTES):
            rows = self._tokenizer.encode(piece) if self._tokenizer else piece
            listed = arrow_types.is_list(rows.type)
            items = rows.flatten() if listed else rows
            if items.null_count or (pc.max(items).as_py() or 0) >= 2**63:
                raise ValueError(
                    f"Column {self._column!r} of {scan.description} has a token that is null or too large for int64. "
                    "Replace it with an id."
                )
            tokens = items.to_numpy().astype(np.int64, copy=False)
            if self._separator is not None:
                lengths = rows.value_lengths().fill_null(0).to_numpy() if listed else np.ones(len(rows), np.int64)
                tokens = np.insert(tokens, np.cumsum(lengths), self._separator)
            yield tokens


class _TokenFile:
    """An open file of tokens, which threads and forks can read at once. It closes when dropped."""

    def __init__(self, descriptor: int, open_verified: Callable[[Stop], int] | None = None) -> None:
        self._descriptor, self._open_verified, self._lock = descriptor, open_verified, threading.Lock()
        weakref.finalize(self, os.close, descriptor).atexit = False  # Threads may still read it at exit.

    def verify(self, stop: Stop) -> None:
        """It is put off until windows are read, since they may all come from the cache of packed rows."""
        with self._lock:
            if self._open_verified:
                verified = self._open_verified(stop)
                os.dup2(verified, self._descriptor, inheritable=False)
                os.close(verified)
                self._open_verified = None

    def __getitem__(self, span: slice) -> bytes:
        return os.pread(self._descriptor, span.stop - span.start, span.start)


@dataclass(frozen=True, eq=False)
class _Windows(Fragment):
    tokens: _TokenFile | bytes
    dtype: np.dtype[Any]
    first_token: int
    length: int
    extremes: Statistics
    stored_rows: int
    where: str

    def __getstate__(self) -> dict[str, Any]:
        # The file has no name, or none on another machine, so a copy carries its own tokens.
        self._verify()
        return vars(self) | {"tokens": self._bytes(0, self.stored_rows), "first_token": 0}

    def decode(self, request: DecodeRequest) -> Iterator[Piece]:
        self._verify(request.stop)
        yield from super().decode(request)

    def read_stored(self, names: Sequence[str], max_rows: int) -> Iterator[Mapping[str, pa.Array]]:
        self._verify()
        for first in range(0, self.stored_rows, max_rows):
            stored = self._bytes(first, min(max_rows, self.stored_rows - first))
            tokens = np.frombuffer(stored, self.dtype).astype(np.int64)
            shifted = {name: tokens[_SHIFTS[name] :][: len(tokens) - 1] for name in names}
            yield {name: pa.FixedSizeListArray.from_arrays(items, self.length) for name, items in shifted.items()}

    def decoded_bytes(self, name: str) -> int:
        return 8 * self.length * self.stored_rows

    def stored_statistics(self, name: str) -> Statistics:
        return self.extremes

    def fingerprint(self, types: Types) -> object:
        return digest_bytes(self._bytes(0, 1))

    def _verify(self, stop: Stop = NEVER) -> None:
        if isinstance(self.tokens, _TokenFile):
            self.tokens.verify(stop)

    def _bytes(self, first: int, rows: int) -> bytes:
        start = (self.first_token + first * self.length) * self.dtype.itemsize
        size = (rows * self.length + 1) * self.dtype.itemsize
        found = self.tokens[start : start + size]
        if len(found) != size:
            raise OSError(f"The tokens of the {self.where} were cut short in cache_dir. Make a new loader.")
        return found
