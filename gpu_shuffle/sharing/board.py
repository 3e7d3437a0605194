"""Numbered tasks that processes share out by locking bytes of one small file.

A process claims a task by locking its byte, and finishes it by appending the result and then writing where that is. A
lock goes with its process, so a task that a dead one left is simply claimed again. A task must therefore be safe to
do twice.
"""

import fcntl
import json
import os
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from gpu_shuffle.common.threads import Stop
from gpu_shuffle.sharing import rendezvous
from gpu_shuffle.sharing.raw_files import RawFile

# Locks of an open file, not of a process, so that two loaders in one process exclude each other too.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_LOCK = struct.Struct("hhqqi4x")
COUNTERS = 4
_END = COUNTERS
"""The board's own counter: where the next result goes."""
_COUNTS, _SPAN = struct.Struct(f"{COUNTERS + 1}q"), struct.Struct("qq")
_TERMS = -1
_FIRST_SPAN = 4 * _SPAN.size  # After the counts and the terms' span. Being aligned, none lies across two pages.
_COUNTING = 1 << 40  # The byte that is locked while a counter changes.
_FIRST_WAIT, _LONGEST_WAIT = 0.0005, 0.02


class Board:
    """One thread of a process works on it at a time."""

    def __init__(self, file: RawFile, *, shared: bool) -> None:
        self.file, self.is_shared, self._claimed = file, shared, set[int]()
        self._locks = RawFile(rendezvous.reopen("self", file.descriptor)) if shared else None

    @classmethod
    def new(cls, label: str, tasks: int, terms: Any) -> "Board":
        """`terms` are JSON values on which all who work on it must agree. It is private until made `shared`."""
        board, end = cls(RawFile.in_memory(label), shared=False), _FIRST_SPAN + tasks * _SPAN.size
        os.ftruncate(board.file.descriptor, end)
        board._reserve(end)
        board.finish(_TERMS, terms)
        return board

    @property
    def terms(self) -> Any:
        return self.result(_TERMS)

    def close(self) -> None:
        self.file.close()
        if self._locks:
            self._locks.close()

    def complete(self, tasks: range, work: Callable[[Iterator[int]], None], stop: Stop) -> None:
        """Return when all the tasks are finished. `work` must `finish` each that it takes, which claims it."""
        pending, wait = dict.fromkeys(tasks), _FIRST_WAIT

        def claims() -> Iterator[int]:
            for task in list(pending):
                stop.check()
                if self.claim(task):
                    del pending[task]
                    if self._span(task)[1]:
                        self.release(task)
                    else:
                        yield task

        try:
            while pending:
                if (first := next(ours := claims(), None)) is not None:
                    work(chain([first], ours))
                elif pending:
                    time.sleep(wait)
                    wait = min(_LONGEST_WAIT, 2 * wait)
        finally:
            for task in self._claimed.intersection(tasks):
                self.release(task)

    def once(self, task: int, make: Callable[[], Any], stop: Stop) -> Any:
        """What `make` gave to whichever process got there first."""
        self.complete(range(task, task + 1), lambda ours: self.finish(next(ours), make()), stop)
        return self.result(task)

    def finish(self, task: int, result: Any = None) -> None:
        text = json.dumps(result).encode()
        start = self._reserve(len(text))
        self._write(text, start)
        self._write(_SPAN.pack(start, len(text)), _FIRST_SPAN + task * _SPAN.size)
        if task in self._claimed:
            self.release(task)

    def result(self, task: int) -> Any:
        """Of a finished task."""
        start, size = self._span(task)
        return json.loads(os.pread(self.file.descriptor, size, start))

    def claim(self, task: int) -> bool:
        if locked := self._lock(task):
            self._claimed.add(task)
        return locked

    def release(self, task: int) -> None:
        self._claimed.discard(task)
        self._fcntl(_F_OFD_SETLK, fcntl.F_UNLCK, task)

    def claimed_elsewhere(self, task: int) -> bool:
        return self._fcntl(_F_OFD_GETLK, fcntl.F_WRLCK, task) != fcntl.F_UNLCK

    def counts(self) -> list[int]:
        return list(_COUNTS.unpack(os.pread(self.file.descriptor, _COUNTS.size, 0)))

    @contextmanager
    def counting(self) -> Iterator[list[int]]:
        """The counts, to be changed while no other process can. The first `COUNTERS` are the caller's."""
        while not self.claim(_COUNTING):
            time.sleep(_FIRST_WAIT)
        try:
            yield (counts := self.counts())
            self._write(_COUNTS.pack(*counts), 0)
        finally:
            self.release(_COUNTING)

    def _reserve(self, nbytes: int) -> int:
        with self.counting() as counts:
            counts[_END] += nbytes
        return counts[_END] - nbytes

    def _span(self, task: int) -> tuple[int, int]:
        return _SPAN.unpack(os.pread(self.file.descriptor, _SPAN.size, _FIRST_SPAN + task * _SPAN.size))

    def _write(self, data: bytes, offset: int) -> None:
        if os.pwritev(self.file.descriptor, [data], offset) != len(data):
            raise MemoryError("There is no memory left in which to note the loader's progress.")

    def _lock(self, byte: int) -> bool:
        try:
            self._fcntl(_F_OFD_SETLK, fcntl.F_WRLCK, byte)
        except BlockingIOError:
            return False
        return True

    def _fcntl(self, command: int, kind: int, byte: int) -> int:
        if self._locks is None:
            return fcntl.F_UNLCK
        return int(_LOCK.unpack(fcntl.fcntl(self._locks.descriptor, command, _LOCK.pack(kind, 0, byte, 1, 0)))[0])
