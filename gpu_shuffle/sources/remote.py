"""Files behind fsspec: listed once, then read by byte range, with bounded retries and no secret shown."""

import io
import logging
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import IO, Any, TypeVar
from urllib.parse import parse_qsl, unquote

from gpu_shuffle.common.threads import ordered_map
from gpu_shuffle.sources.files import File, Span, Storage, refuse_table_formats

log = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_PAUSES = (0.1, 0.5, 2.0)
_REQUEST_BYTES = 4 << 20
_REQUESTS = 8  # At once, for each row group being read.
_GAP_BYTES = 4096  # Cheaper to fetch than to ask for twice.
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "Last-Modified", "created")
_PUBLIC_OPTIONS = re.compile(r"endpoint(_url)?|region(_name)?|host|project|addressing_style|mode")
_USER = re.compile(r"(?<=://)([^/]*:[^@]*|[^/@]*)@")
_QUERY = re.compile(r"\?(?=[^?/\s]*=)([^\s'\"]*)")


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def public(path: str) -> str:
    """`path` without the user, password or signed query of a URL."""
    return _QUERY.sub("", _USER.sub("", path)) if "://" in path else path


def open_storage(url: str, options: Mapping[str, Any]) -> tuple[Storage, str]:
    """The URL's file system, and its path there."""
    import fsspec  # noqa: PLC0415 - Only remote files need it.

    secrets = tuple(sorted(filter(None, _secrets(url, options)), key=len, reverse=True))
    try:
        system, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        remedy = "Install the s3 extra, or run: pip install s3fs" if url.startswith("s3") else str(error)
        raise ImportError(f"Reading {public(url)} needs another package. {remedy}") from None
    except Exception as error:
        raise ValueError(
            f"{public(url)} cannot be opened: {_scrub(error, secrets)}. Check the URL and storage_options."
        ) from None
    return _RemoteStorage(_Client(system, secrets)), path


@dataclass(frozen=True, repr=False)
class _Client:
    system: Any
    secrets: tuple[str, ...]

    def name(self, path: str) -> str:
        return public(self.system.unstrip_protocol(path))

    def call(self, path: str, request: Callable[[], T]) -> T:
        pauses = iter(RETRY_PAUSES)
        while True:
            try:
                return request()
            except CancelledError:
                raise
            except Exception as error:
                pause = None if _is_permanent(error) else next(pauses, None)
                kind = next((k for k in (FileNotFoundError, PermissionError) if isinstance(error, k)), OSError)
                cause = _scrub(error, self.secrets)
            # Outside the handler, so that the original error, which may quote a secret, is not attached.
            if pause is None:
                raise kind(
                    f"Could not read {self.name(path)}: {cause}. Check the URL, the network and storage_options."
                )
            log.info("Reading %s failed (%s); trying again.", self.name(path), cause)
            time.sleep(pause)

    def info(self, path: str) -> dict[str, Any] | None:
        self.system.invalidate_cache(path)
        try:
            return dict(self.call(path, lambda: self.system.info(path)))
        except FileNotFoundError:
            return None


@dataclass(frozen=True)
class RemoteFile(File):
    name: str
    size: int
    version: str
    _client: _Client = field(repr=False)
    _path: str = field(repr=False)
    _stamp: tuple[str, str] | None = field(repr=False)
    """The entry of its listing that changes with its contents."""

    def read(self, span: Span) -> bytes:
        def request() -> bytes:
            data: bytes = self._client.system.cat_file(self._path, start=span[0], end=span[1])
            if len(data) != span[1] - span[0]:
                raise OSError(f"{len(data):,} bytes came where {span[1] - span[0]:,} were asked for")
            return data

        try:
            return self._client.call(self._path, request) if span[1] > span[0] else b""
        except OSError as error:
            if not isinstance(error, PermissionError):
                self.check_unchanged(error)
            raise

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

    def check_unchanged(self, failure: OSError | None = None) -> None:
        """`failure` is an error that a change would explain, and that stands if the store is out of reach."""
        try:
            now = self._client.info(self._path)
        except OSError as error:
            raise failure or error from None
        if now is None:
            raise self.changed("removed") from None
        key, listed = self._stamp or ("", "")
        if now["size"] != self.size or _plain_stamp(now.get(key, listed)) != listed:
            raise self.changed() from None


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


class _RemoteStorage(Storage):
    def __init__(self, client: _Client) -> None:
        self._client = client
        self._matched: dict[str, dict[str, Any]] = {}

    def file(self, path: str) -> File | None:
        info = self._matched.get(path) or self._client.info(path)
        return self._file(path, info) if info and info["type"] == "file" else None

    def walk(self, folder: str) -> list[tuple[str, File]] | None:
        found = self._list(self._client.system.find, folder)
        refuse_table_formats(self._client.name(folder), [step for path in found for step in path.split("/")[-2:-1]])
        files = {path: info for path, info in found.items() if info["type"] == "file" and not path.endswith("/")}
        return [(path, self._file(path, info)) for path, info in files.items() if path != folder] or None

    def glob(self, pattern: str) -> list[str]:
        self._matched = self._list(self._client.system.glob, pattern)
        return [path for path in self._matched if not path.endswith("/")]

    def missing(self, path: str) -> str:
        return "Check the URL and storage_options."

    def _list(self, method: Callable[..., Any], path: str) -> dict[str, dict[str, Any]]:
        self._client.system.invalidate_cache()
        try:
            return dict(self._client.call(path, lambda: method(path, detail=True)))
        except FileNotFoundError:
            return {}

    def _file(self, path: str, info: Mapping[str, Any]) -> File:
        name = self._client.name(path)
        if info.get("size") is None:  # As in the listing of an HTTP folder.
            info = self._client.info(path) or info
        if info.get("size") is None:
            raise ValueError(
                f"The server does not give the size of {name}, so it cannot be read in parts. Download it."
            )
        stamp = next(((key, _plain_stamp(info[key])) for key in _VERSION_KEYS if info.get(key)), None)
        # With nothing to show a change, no earlier run's cache can be trusted.
        version = f"{info['size']}:{stamp[1] if stamp else uuid.uuid4()}"
        return RemoteFile(name, info["size"], version, self._client, path, stamp)


def _requests(spans: Sequence[Span]) -> Iterator[Span]:
    joined: list[list[int]] = []
    for first, stop in sorted(spans):
        if joined and first - joined[-1][1] <= _GAP_BYTES:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([first, stop])
    for first, stop in joined:
        yield from ((start, min(start + _REQUEST_BYTES, stop)) for start in range(first, stop, _REQUEST_BYTES))


def _plain_stamp(stamp: object) -> str:
    """One form, since a listing and a look-up may give a stamp differently."""
    return str(stamp.timestamp() if isinstance(stamp, datetime) else stamp).strip('"')


def _is_permanent(error: Exception) -> bool:
    lasting = FileNotFoundError | PermissionError | ValueError | TypeError | NotImplementedError
    return isinstance(error, lasting) or "Credentials" in type(error).__name__


def _secrets(url: str, options: Mapping[str, Any]) -> Iterator[str]:
    for user in _USER.findall(url):
        yield from (user.partition(":")[2], unquote(user.partition(":")[2]))
    for query in _QUERY.findall(url):
        yield from (query, *(value for _, value in parse_qsl(query) if len(value) >= 8))
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets("", value)
        elif isinstance(value, str):
            yield from _secrets(value, {}) if _PUBLIC_OPTIONS.fullmatch(str(key)) else [value]


def _scrub(error: Exception, secrets: Sequence[str]) -> str:
    text = str(error)
    for secret in secrets:
        text = re.sub(rf"\b{re.escape(secret)}\b" if len(secret) < 4 else re.escape(secret), "***", text)
    return f"{type(error).__name__}: {' '.join(map(public, text.split())).rstrip('.')}"
