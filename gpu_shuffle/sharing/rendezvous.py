"""Finding the other processes of this machine that hold something, and opening their files.

A holder binds a socket in Linux's abstract namespace, whose name says what it holds. The name is in no folder and goes
with the process, and nothing is ever sent. Any user can read or forge a name, so it is only a hint: files are opened
through /proc, which the kernel allows to the holder's own user alone.
"""

import errno
import os
import re
import socket
import stat
import sys
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from gpu_shuffle.common.threads import Stop

_SOCKETS = Path("/proc/net/unix")
_TURN_SECONDS = 2.0
_POLL_SECONDS = 0.001

_names: "weakref.WeakSet[Name]" = weakref.WeakSet()


class Name:
    """It is bound until it is closed or dropped, or its process ends."""

    def __init__(self, text: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)  # It never listens, so nothing can connect.
        self.close = weakref.finalize(self, self._socket.close)
        _names.add(self)
        self._socket.bind(f"\0{text}")


def announce(key: str, *numbers: int) -> Name | None:
    """Tell whoever asks for `key` these numbers. None where processes cannot find each other."""
    with suppress(OSError):
        if sys.platform == "linux":
            return Name(f"{_prefix(key)}-{'.'.join(map(str, numbers))}-{uuid.uuid4().hex[:8]}")
    return None


def announced(key: str) -> list[list[int]]:
    try:
        listed = _SOCKETS.read_bytes()
    except OSError:
        return []
    found = re.findall(rf"@{_prefix(key)}-(\d+(?:\.\d+)*)-".encode(), listed)
    return [list(map(int, numbers.split(b"."))) for numbers in found]


@contextmanager
def turn(key: str, stop: Stop) -> Iterator[None]:
    """One process at a time looks for `key` and makes it. After a while it goes ahead, and at worst makes a second."""
    deadline = time.monotonic() + _TURN_SECONDS
    while sys.platform == "linux" and time.monotonic() < deadline:
        try:
            name = Name(_prefix(key))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                break
            stop.check()
            time.sleep(_POLL_SECONDS)
        else:
            with closing(name):
                yield
            return
    yield


def reopen(process: int | str, descriptor: int) -> int:
    """A descriptor of our own for a process's file, which must be a private one of this user's."""
    # Only a path at first: the number may have gone to a device or a pipe since, which opening would disturb.
    path = os.open(f"/proc/{process}/fd/{descriptor}", os.O_PATH)
    try:
        status = os.fstat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid() or status.st_nlink:
            raise PermissionError(f"Descriptor {descriptor} of process {process} is no unnamed file of this user's.")
        return os.open(f"/proc/self/fd/{path}", os.O_RDWR)
    finally:
        os.close(path)


def _prefix(key: str) -> str:
    return f"gpu_shuffle-{os.geteuid()}-{key}"


def _close_inherited() -> None:
    for name in list(_names):
        name.close()


os.register_at_fork(after_in_child=_close_inherited)
