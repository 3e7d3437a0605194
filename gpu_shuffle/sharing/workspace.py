"""Room for rows, in memory and then on a disk, which the processes of a machine find by a key and fill together."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias

from gpu_shuffle.common.checks import readable_bytes
from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.sharing import rendezvous
from gpu_shuffle.sharing.board import COUNTERS, Board
from gpu_shuffle.sharing.raw_files import HUGE_PAGE, OUT_OF_MEMORY, PAGE, Extent, Folder, RawFile, round_up

Address: TypeAlias = Sequence[int]
"""An extent as JSON values, which mean the same in every process: its file's number, its start and its size."""

_PROTOCOL = 1  # Raise it when anything in a workspace changes its meaning, so that releases do not share one.
_PRIVATE = "gpu_shuffle"
# The board's counters. The first two are the files' ends.
_MEMORY, _DISK, _HELD, _HELD_BRIEFLY = range(COUNTERS)

_open: "weakref.WeakSet[Workspace]" = weakref.WeakSet()


class Room(NamedTuple):
    memory_bytes: int
    folder: Folder | None = None
    """For what goes beyond them."""


class Terms(NamedTuple):
    """What the process that makes a workspace settles for all."""

    tasks: int = 0
    values: Any = None


class Workspace:
    """Its files have no name, so they go when the last process that has them does, however that ends."""

    def __init__(self, board: Board, files: Sequence[RawFile]) -> None:
        self.board, self.files = board, files
        self._memory_bytes, _, self.terms = board.terms
        self._name: rendezvous.Name | None = None
        _open.add(self)

    @classmethod
    def private(cls, room: Room, terms: Terms, label: str = _PRIVATE) -> "Workspace":
        files = [RawFile.in_memory("gpu_shuffle rows"), *([RawFile.unnamed(room.folder)] if room.folder else [])]
        return cls(_new_board(label, room.memory_bytes, files, terms), files)

    @classmethod
    def join(
        cls,
        key: str | None,
        room: Room,
        terms: Callable[[], Terms],
        stop: Stop,
        suits: Callable[[Any], bool] = lambda _: True,
    ) -> "Workspace":
        """The machine's workspace for `key` whose terms suit, or else a new one. With no key it is private."""
        if key is None:
            return cls.private(room, terms())
        with rendezvous.turn(_versioned(key, room), stop):
            if found := cls.find(key, room, suits):
                return found
            made = cls.private(room, terms(), _versioned(key, room))
            with suppress(OSError):  # With no /proc it stays private.
                made.board = Board(made.board.file, shared=True)
                made._announce(_versioned(key, room))
            return made

    @classmethod
    def find(cls, key: str, room: Room, suits: Callable[[Any], bool] = lambda _: True) -> "Workspace | None":
        key = _versioned(key, room)
        for process, *descriptors in rendezvous.announced(key):
            # Its holder may close it, or end, at any moment.
            with suppress(OSError, ValueError), ExitStack() as opened:
                board_file, *files = (
                    opened.enter_context(closing(RawFile(rendezvous.reopen(process, descriptor), folder)))
                    for descriptor, folder in zip(descriptors, (None, None, room.folder), strict=False)
                )
                if os.readlink(f"/proc/self/fd/{board_file.descriptor}") != f"/memfd:{key} (deleted)":
                    continue
                board = opened.enter_context(closing(Board(board_file, shared=True)))
                _, inodes, terms = board.terms
                if inodes == [file.inode for file in files] and suits(terms):
                    found = cls(board, files)
                    found._announce(key)
                    opened.pop_all()
                    return found
        return None

    @property
    def is_private(self) -> bool:
        return not self.board.is_shared

    @property
    def held(self) -> int:
        """The bytes that have been given out in memory, to any process."""
        with suppress(OSError):  # Another thread may have closed it.
            return self.board.counts()[_HELD]
        return 0

    def allocate(self, nbytes: int, *, briefly: bool = False) -> Address:
        """Whole pages. Those needed only `briefly` are discarded as others are filled, so the two are counted apart."""
        held = _HELD_BRIEFLY if briefly else _HELD
        with self.board.counting() as counts:
            if (needed := counts[held] + nbytes) <= self._memory_bytes:
                counts[held], number, unit = needed, _MEMORY, HUGE_PAGE if nbytes >= HUGE_PAGE else PAGE
            elif len(self.files) > _DISK:
                number, unit = _DISK, PAGE
            else:
                raise MemoryError(
                    f"The packed rows take at least {readable_bytes(needed)}, and "
                    f"{readable_bytes(self._memory_bytes)} of RAM is free. {OUT_OF_MEMORY}"
                )
            start = round_up(counts[number], unit)
            counts[number] = start + round_up(nbytes, PAGE)
            self.files[number].grow_to(counts[number])
        return number, start, nbytes

    def write_off(self, extent: Extent) -> None:
        """It is about to be discarded."""
        if extent.file is self.files[_MEMORY]:
            with self.board.counting() as counts:
                counts[_HELD] -= extent.size

    def count_spills(self, count: Callable[[int], None]) -> None:
        """Report the bytes that this process writes to the disk."""
        for file in self.files[_DISK:]:
            file.on_write = count

    def extent(self, address: Address) -> Extent:
        number, start, size = address
        return Extent(self.files[number], start, size)

    def rewind(self, terms: Terms) -> None:
        """Start a private one again. Writing over cached pages costs less than making new ones."""
        self.board, self.terms = _new_board(_PRIVATE, self._memory_bytes, self.files, terms), terms.values

    def close(self) -> None:
        if self._name:
            self._name.close()
        self.board.close()
        for file in self.files:
            file.close()

    @contextmanager
    def closed_on_failure(self) -> Iterator["Workspace"]:
        """A traceback can keep a workspace alive, and must not keep its space too."""
        try:
            yield self
        except BaseException:
            self.close()
            raise

    def _announce(self, key: str) -> None:
        self._name = rendezvous.announce(
            key, os.getpid(), *(file.descriptor for file in (self.board.file, *self.files))
        )


def _new_board(label: str, memory_bytes: int, files: Sequence[RawFile], terms: Terms) -> Board:
    return Board.new(label, terms.tasks, [memory_bytes, [file.inode for file in files], terms.values])


def _versioned(key: str, room: Room) -> str:
    return digest(_PROTOCOL, key, room.folder and str(room.folder.path))


def _close_inherited() -> None:
    """A forked worker would otherwise keep its parent's claims after the parent died, and every epoch's space."""
    for workspace in list(_open):
        workspace.close()


os.register_at_fork(after_in_child=_close_inherited)
