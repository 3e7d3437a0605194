"""A file behind fsspec, read by byte range."""

import io
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import IO, Any

from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.threads import ordered_map
from gpu_shuffle.sources.files.base import File, Span
from gpu_shuffle.sources.files.client import Client

_REQUEST_BYTES = 4 << 20
_REQUESTS = 8  # At once, for each row group being read.
_GAP_BYTES = 4096  # Cheaper to fetch than to ask for twice.


@dataclass(frozen=True)
class RemoteFile(File):
    name: str
    size: int
    version: str
    client: Client = field(repr=False)
    path: str = field(repr=False)
    stamp: tuple[str, str] | None = field(repr=False)
    """The entry of its listing that changes with its contents."""
    stable: str | None = None
    """Its stable version, if that is not `version`."""
    archive: File | None = None
    """What it is a member of."""
    immutable: bool = False
    read_options: Mapping[str, Any] = field(default_factory=dict)

    def read(self, span: Span) -> bytes:
        wanted = span[1] - span[0]

        def request(system: Any) -> bytes:
            data: bytes = system.cat_file(self.path, start=span[0], end=span[1], **self.read_options)
            if len(data) not in (wanted, self.size):
                raise OSError(f"{len(data):,} bytes came where {wanted:,} were asked for")
            return data

        try:
            data = self.client.call(self.name, request) if wanted > 0 else b""
        except OSError as error:
            if not isinstance(error, PermissionError):
                self.check_unchanged(error)
            raise
        if data and len(data) != wanted:
            raise no_ranges(self.name)
        return data

    @contextmanager
    def local_path(self, spans: Sequence[Span] | None = None) -> Iterator[str]:
        # Decoders get a path: Python file objects can hang Arrow's exit, and cuDF would fetch everything.
        # The file is sparse and has no name, so it takes only the fetched bytes and cannot be left behind.
        with tempfile.TemporaryFile(prefix="gpu_shuffle-") as copy:

            def fetch(span: Span) -> None:
                data, done = memoryview(self.read(span)), 0
                while done < len(data):
                    done += os.pwrite(copy.fileno(), data[done:], span[0] + done)

            copy.truncate(self.size)
            requests = _requests([(0, self.size)] if spans is None else spans)
            with closing(ordered_map(fetch, requests, threads=_REQUESTS, ahead=2 * _REQUESTS, name="fetch")) as done:
                list(done)
            self.check_unchanged()
            yield f"/dev/fd/{copy.fileno()}"

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        with io.BufferedReader(_RangeReader(self), _REQUEST_BYTES) as stream:
            yield stream

    def stable_version(self) -> str:
        return self.stable or (digest(self.path, self.archive.stable_version()) if self.archive else self.version)

    def check_unchanged(self, failure: OSError | None = None) -> None:
        """`failure` is an error that a change would explain, and that stands if the store is out of reach."""
        if self.archive:  # Its index was read once, so the member's own entry never changes.
            self.archive.check_unchanged()
        if self.archive or self.immutable:
            return
        try:
            now = self.client.info(self.name, self.path)
        except OSError as error:
            raise failure or error from None
        if now is None:
            raise self.changed("removed") from None
        key, listed = self.stamp or ("", "")
        if now["size"] != self.size or plain_stamp(now.get(key, listed)) != listed:
            raise self.changed() from None


def no_ranges(name: str) -> OSError:
    return io.UnsupportedOperation(
        f"The server of {name} ignores requests for a range of bytes, and sends the whole file. Put simplecache:: "
        "before the URL to read it from one download, or download it yourself."
    )


class _RangeReader(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._offset = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._file.size)[whence]
        return self._offset

    def readinto(self, buffer: Any) -> int:
        data = self._file.read((self._offset, min(self._offset + len(buffer), self._file.size)))
        if data:
            self._file.check_unchanged()
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


def _requests(spans: Sequence[Span]) -> Iterator[Span]:
    joined: list[list[int]] = []
    for first, stop in sorted(spans):
        if joined and first - joined[-1][1] <= _GAP_BYTES:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([first, stop])
    for first, stop in joined:
        yield from ((start, min(start + _REQUEST_BYTES, stop)) for start in range(first, stop, _REQUEST_BYTES))


def plain_stamp(stamp: object) -> str:
    """One form, since a listing and a look-up may give a stamp differently."""
    return str(stamp.timestamp() if isinstance(stamp, datetime) else stamp).strip('"')
