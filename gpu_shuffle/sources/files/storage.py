"""A file system, as much of it as listing needs, and the walks and globs that are built on that.

`glob.glob` and fsspec's `glob` and `walk` will not do: they pass over broken links and folders that they fail to list.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import ClassVar, Literal, NamedTuple, TypeVar

from gpu_shuffle.common import callers
from gpu_shuffle.common.threads import ordered_map
from gpu_shuffle.sources.files.base import File
from gpu_shuffle.sources.files.names import is_hidden, is_not_data

T = TypeVar("T")
R = TypeVar("R")

WILDCARD = re.compile(r"[*?[]")


class Entry(NamedTuple):
    path: str
    kind: Literal["file", "folder", "broken link"]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Storage(ABC):
    """It serves one listing, and remembers what it has seen. No path ends in "/", so the root is ""."""

    threads: ClassVar[int] = 0

    def __init__(self) -> None:
        self._listed: dict[str, list[Entry]] = {}

    @abstractmethod
    def file(self, path: str) -> File | None:
        """The file at exactly `path`, if there is one."""

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def _list(self, folder: str) -> list[Entry]:
        """Empty if there is no such folder."""

    def name(self, path: str) -> str:
        """How messages show `path`."""
        return path or "/"

    def missing(self, path: str) -> str:
        """Advice for a path that names nothing."""
        return "Check the path."

    def is_pattern(self, path: str) -> bool:
        return bool(WILDCARD.search(path))

    def matches(self, name: str, pattern: str) -> bool:
        return fnmatchcase(name, pattern)

    def enclosing(self, folder: str) -> list[str]:
        """`folder`, and those that it lies in."""
        steps = folder.split("/")
        return ["/".join(steps[:count]) for count in range(len(steps), 0, -1)]

    def children(self, folder: str) -> list[Entry]:
        if folder not in self._listed:
            self._listed[folder] = self._list(folder)
        return self._listed[folder]

    def has_folder(self, parent: str, name: str) -> bool:
        if parent in self._listed:
            return any(entry.kind == "folder" and entry.name == name for entry in self._listed[parent])
        return self.is_folder(f"{parent}/{name}")

    def walk(self, folder: str) -> Iterator[Entry]:
        """Everything below `folder` that is not hidden."""
        for entry in self.children(folder):
            if not is_hidden(entry.name):
                yield entry
                if entry.kind == "folder":
                    yield from self.walk(entry.path)

    def glob(self, root: str, steps: Sequence[str]) -> list[Entry]:
        """What matches below `root` and is not hidden, and the broken links that could have led to more."""
        found, broken = [Entry(root, "folder")], []
        for step in steps:
            broken += [one for one in found if one.kind == "broken link" and not is_not_data(one.name, tables=True)]
            folders = [entry for entry in dict.fromkeys(found) if entry.kind == "folder"]
            if step == "**":
                found = [entry for folder in folders for entry in (folder, *self._descend(folder.path, root))]
            else:
                found = self._matching([folder.path for folder in folders], step, root)
        return found + broken

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        threads = self.threads if len(items) > 1 else 0
        return list(ordered_map(function, items, threads=threads, ahead=4 * threads, name="list"))

    def _candidates(self, folder: str, pattern: str) -> list[Entry]:
        """At least the children that match."""
        return self.children(folder)

    def _descend(self, folder: str, root: str) -> Iterator[Entry]:
        for entry in self._matching([folder], "*", root):
            yield entry
            if entry.kind == "folder":
                yield from self._descend(entry.path, root)

    def _matching(self, folders: Sequence[str], pattern: str, root: str) -> list[Entry]:
        def candidates(folder: str) -> list[Entry] | None:
            try:
                return self._candidates(folder, pattern)
            except PermissionError:
                if folder == root:
                    raise
                return None

        found = []
        for folder, entries in zip(folders, self.map(candidates, folders), strict=True):
            if entries is None:
                self._listed[folder] = []
                callers.warn(
                    f"{self.name(folder)} may not be listed, so any files in it are left out. Get permission to "
                    "read it, or give a glob that does not match it."
                )
            found += [one for one in entries or () if not is_hidden(one.name) and self.matches(one.name, pattern)]
        return found

    def broken_link(self, path: str) -> FileNotFoundError:
        return FileNotFoundError(
            f"{self.name(path)} is a link to something that is missing or out of reach. Restore that, or delete "
            "the link."
        )
