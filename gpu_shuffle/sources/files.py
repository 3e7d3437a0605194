"""From paths, folders, globs and URLs to an ordered list of files."""

import glob
import os
import re
import stat
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, ClassVar, NamedTuple, TypeAlias

from gpu_shuffle.common import checks

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Sequence[PathLike]
Span: TypeAlias = tuple[int, int]
"""The first byte, and the one after the last."""

_GLOB = re.compile(r"[*?[]")
_TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


class File(ABC):
    """One version of a file. It is picklable."""

    name: str
    """Its path or URL, without any secret."""
    size: int
    version: str
    """Changes when the contents do."""
    is_local: ClassVar[bool] = False
    """Whether `local_path` costs nothing."""

    @abstractmethod
    def read(self, span: Span) -> bytes: ...

    @abstractmethod
    @contextmanager
    def local_path(self, spans: Sequence[Span] | None = None) -> Iterator[str]:
        """A local file with at least `spans` (None: everything) at their offsets.

        It raises if the file is no longer the version that was listed.
        """

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        """The contents, for reading from start to end."""
        with self.local_path() as path, open(path, "rb") as stream:
            yield stream

    def changed(self, how: str = "changed") -> OSError:
        kind = FileNotFoundError if how == "removed" else OSError
        return kind(f"{self.name} was {how} after the loader was made. Restore it, or make a new loader.")


@dataclass(frozen=True)
class LocalFile(File):
    name: str
    size: int
    version: str
    is_local: ClassVar[bool] = True

    @classmethod
    def at(cls, path: str) -> "LocalFile":
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is not a regular file. Write its contents to one first.")
        return cls(path, status.st_size, f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}")

    def read(self, span: Span) -> bytes:
        try:
            with open(self.name, "rb") as stream:
                stream.seek(span[0])
                return stream.read(span[1] - span[0])
        except FileNotFoundError:
            raise self.changed("removed") from None

    @contextmanager
    def local_path(self, spans: Sequence[Span] | None = None) -> Iterator[str]:
        self._check()
        try:
            yield self.name
        except Exception:
            self._check()  # A change explains a decoder's complaint better than the complaint does.
            raise
        self._check()

    def _check(self) -> None:
        try:
            # The inode is left out: a FUSE mount gives each machine of a cluster another one.
            if self.at(self.name).version.rpartition(":")[0] != self.version.rpartition(":")[0]:
                raise self.changed()
        except FileNotFoundError:
            raise self.changed("removed") from None


class Listed(NamedTuple):
    file: File
    folders: tuple[str, ...]
    """The folders between the root that was given and the file."""


class Storage(ABC):
    """A file system, as much of it as listing needs."""

    @abstractmethod
    def file(self, path: str) -> File | None:
        """The file at exactly `path`, if there is one."""

    @abstractmethod
    def walk(self, folder: str) -> list[tuple[str, File]] | None:
        """The path of each file below `folder`, and the file; None if there is no such folder."""

    @abstractmethod
    def glob(self, pattern: str) -> list[str]: ...

    def missing(self, path: str) -> str:
        """Advice for a path that names nothing."""
        return "Check the path."


class _LocalStorage(Storage):
    def file(self, path: str) -> File | None:
        return LocalFile.at(path) if os.path.exists(path) and not os.path.isdir(path) else None

    def walk(self, folder: str) -> list[tuple[str, File]] | None:
        if not os.path.isdir(folder):
            return None
        found: list[tuple[str, File]] = []
        for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
            refuse_table_formats(parent, folders)
            folders[:] = [name for name in folders if not _hidden(name)]
            paths = [os.path.join(parent, name) for name in names if not _hidden(name)]
            found += [(path, LocalFile.at(path)) for path in paths]
        return found

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)

    def missing(self, path: str) -> str:
        parent, name = os.path.split(path)
        siblings = os.listdir(parent) if os.path.isdir(parent) and not _GLOB.search(name) else []
        siblings = [other for other in siblings if not other.startswith(".")]
        return checks.suggestion(name, sorted(siblings)) if siblings else super().missing(path)


def check_paths(paths: object) -> tuple[str, ...]:
    items: Sequence[Any] = paths if isinstance(paths, list | tuple) else [paths]
    if not items:
        raise ValueError("The list of paths is empty. Give at least one file, folder or glob.")
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise TypeError(f"A path must be a str or os.PathLike, got a {type(item).__name__}.")
        if not os.fspath(item):
            raise ValueError('A path is empty. For the current folder, give ".".')
    return tuple(map(os.fspath, items))


def list_files(paths: Sequence[str], storage_options: Mapping[str, Any] | None = None) -> list[Listed]:
    """`paths` as given; within a folder or glob, natural order, less hidden and marker files."""
    from gpu_shuffle.sources import remote  # noqa: PLC0415 - It builds on this module's classes.

    listed = []
    for given in paths:
        storage: Storage
        if remote.is_url(given):
            storage, path = remote.open_storage(given, storage_options or {})
        else:
            storage, path = _LocalStorage(), os.path.abspath(os.path.expanduser(given.removeprefix("file://")))
        listed += _expand(storage, path.rstrip("/") or "/", remote.public(given))
    return listed


def natural_key(path: str) -> list[tuple[list[str | int], str]]:
    """Sorts day_2 before day_10."""
    return [
        ([int(run) if i % 2 else run for i, run in enumerate(re.split(r"([0-9]+)", step))], step)
        for step in path.split("/")
    ]


def refuse_table_formats(folder: str, children: Sequence[str]) -> None:
    for log in _TABLE_LOGS.keys() & children:
        raise ValueError(
            f"{folder} is a {_TABLE_LOGS[log]} table, whose folder also holds deleted and replaced rows. "
            "Pass the list of its current files."
        )


def _expand(storage: Storage, path: str, shown: str) -> list[Listed]:
    if file := storage.file(path):
        return [Listed(file, ())]
    root, found = path, storage.walk(path)
    if found is None and (magic := _GLOB.search(path)):
        root, found = path[: path.rfind("/", 0, magic.start()) + 1].rstrip("/"), []
        for match in storage.glob(path):
            if not any(map(_hidden, match[len(root) :].split("/"))):
                file = storage.file(match)
                found += [(match, file)] if file else storage.walk(match) or []
    if found is None:
        raise FileNotFoundError(f"There is no file or folder {shown}. {storage.missing(path)}")
    listed = []
    for below, file in sorted(dict(found).items(), key=lambda item: natural_key(item[0])):
        steps = below[len(root) :].strip("/").split("/")
        if any(map(_hidden, steps)):
            continue
        if file.size:
            listed.append(Listed(file, tuple(steps[:-1])))
        else:
            warnings.warn(f"{file.name} has no bytes and is left out. Delete it, or write it again.", stacklevel=2)
    if not listed:
        raise FileNotFoundError(
            f"{shown} matches no data files (names that start with _ or . are left out). Check the path."
        )
    return listed


def _hidden(name: str) -> bool:
    # As in Spark, a partition folder may start with an underscore.
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("_$folder$")


def _raise(error: OSError) -> None:
    raise error
