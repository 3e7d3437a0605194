"""What sources need of a file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, ClassVar, TypeAlias

Span: TypeAlias = tuple[int, int]
"""The first byte, and the one after the last."""


class File(ABC):
    """One version of a file. It is picklable."""

    name: str
    """Its path or URL, without any secret."""
    size: int
    version: str
    """Changes when the contents do, and differs between two files of one name."""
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

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise if the file is no longer the version that was listed."""

    def stable_version(self) -> str:
        """Like `version`, but without the parts that can change while the contents stay. It may read the file."""
        return self.version

    def changed(self, how: str = "changed") -> OSError:
        kind = FileNotFoundError if how == "removed" else OSError
        return kind(f"{self.name} was {how} after the loader was made. Restore it, or make a new loader.")
