"""Files on this machine."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from gpu_shuffle.common import checks
from gpu_shuffle.common.digests import digest_bytes
from gpu_shuffle.sources.files.base import File, Span
from gpu_shuffle.sources.files.storage import Entry, Storage

_SAMPLE_BYTES = 64 << 10


@dataclass(frozen=True)
class LocalFile(File):
    name: str
    size: int
    version: str
    _modified_ns: int
    _status_changed_ns: int
    is_local: ClassVar[bool] = True

    @classmethod
    def at(cls, path: str) -> "LocalFile":
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is not a regular file. Write its contents to one first.")
        version = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"
        return cls(path, status.st_size, version, status.st_mtime_ns, status.st_ctime_ns)

    def stable_version(self) -> str:
        # In place of the inode, ctime shows a file that was replaced by one of equal size and mtime, since no
        # program can set it. Some mounts only copy it from mtime, so both ends of the contents are compared too.
        head = min(self.size, _SAMPLE_BYTES)
        ends = self.read((0, head)), self.read((max(head, self.size - _SAMPLE_BYTES), self.size))
        return f"{self.size}:{self._modified_ns}:{self._status_changed_ns}:{digest_bytes(*ends)}"

    def read(self, span: Span) -> bytes:
        try:
            with open(self.name, "rb") as stream:
                stream.seek(span[0])
                return stream.read(span[1] - span[0])
        except FileNotFoundError:
            raise self.changed("removed") from None

    @contextmanager
    def local_path(self, spans: Sequence[Span] | None = None) -> Iterator[str]:
        self.check_unchanged()
        try:
            yield self.name
        except Exception:
            self.check_unchanged()  # A change explains a decoder's complaint better than the complaint does.
            raise
        self.check_unchanged()

    def check_unchanged(self) -> None:
        try:
            now = self.at(self.name)
        except FileNotFoundError:
            raise self.changed("removed") from None
        # The inode is left out: a FUSE mount gives each machine of a cluster another one.
        if (now.size, now._modified_ns) != (self.size, self._modified_ns):
            raise self.changed()


class LocalStorage(Storage):
    def file(self, path: str) -> File | None:
        if os.path.exists(path):
            return None if os.path.isdir(path) else LocalFile.at(path)
        if os.path.islink(path):
            raise self.broken_link(path)
        return None

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path or "/")

    def enclosing(self, folder: str) -> list[str]:
        return list(dict.fromkeys(super().enclosing(folder) + super().enclosing(os.path.realpath(folder or "/"))))

    def missing(self, path: str) -> str:
        parent, name = os.path.split(path)
        siblings = [entry.name for entry in self.children(parent) if not entry.name.startswith(".")]
        return checks.suggestion(name, sorted(siblings)) if siblings else super().missing(path)

    def _list(self, folder: str) -> list[Entry]:
        try:
            with os.scandir(folder or "/") as found:
                return list(map(_entry, found))
        except (FileNotFoundError, NotADirectoryError):
            return []


def locate(given: str) -> tuple[str, int]:
    """The absolute path, and how many of its last steps were typed. The working and home folders were not."""
    path = given.removeprefix("file://")
    expanded = os.path.expanduser(path)
    typed = os.path.normpath(path if expanded == path else path.partition("/")[2])
    return os.path.abspath(expanded), sum(step not in ("", ".", "..") for step in typed.split("/"))


def _entry(found: os.DirEntry[str]) -> Entry:
    if found.is_symlink() and not os.path.exists(found.path):
        return Entry(found.path, "broken link")
    return Entry(found.path, "folder" if found.is_dir() else "file")
