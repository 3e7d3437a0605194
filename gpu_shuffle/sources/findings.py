"""What a pass over a source found, kept so that the pass is made once."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from gpu_shuffle.common.digests import digest

log = logging.getLogger(__name__)

VERSION = 1
"""Raise it when a file would be read differently, or findings are laid out differently."""


class Findings:
    """JSON values by the identity of what they describe: the latest in memory, and all in `cache_dir`."""

    def __init__(self) -> None:
        self._latest: tuple[str, Any] | None = None

    def get(self, identity: str, cache_dir: Path | None, find: Callable[[], Any]) -> Any:
        def recall() -> Any:
            if self._latest is None or self._latest[0] != identity:
                self._latest = identity, json.loads(json.dumps(find()))
            return self._latest[1]

        return recall() if cache_dir is None else kept(cache_dir / f"{identity}.survey.json", recall)


def kept(path: Path, find: Callable[[], Any], usable: Callable[[Any], bool] = lambda found: True) -> Any:
    """What `path` holds or, if that is missing or damaged, what `find` gives, which is then stored there."""
    if (found := _load(path)) is not None and usable(found):
        return found
    try:
        with FileLock(path.with_suffix(".lock")):  # Of several ranks, one makes the pass.
            if (found := _load(path)) is None or not usable(found):
                found = find()
                with replacing(path) as stream:
                    stream.write(
                        json.dumps({"version": VERSION, "check": _check(path, found), "found": found}).encode()
                    )
    except OSError as error:
        if error.errno and not os.access(path.parent, os.W_OK):
            raise type(error)(f"cache_dir {path.parent} cannot be written to. Choose another folder.") from error
        raise
    return found


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that becomes `path` once it is complete. The caller holds the lock."""
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)  # A process that was killed leaves one.
    try:
        with open(partial, "xb") as stream:
            yield stream
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _load(path: Path) -> Any:
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] == VERSION and stored["check"] == _check(path, stored["found"]):
            return stored["found"]
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        pass
    log.info("%s is damaged or from another version, and is made again.", path)
    return None


def _check(path: Path, found: Any) -> str:
    return digest(path.name, found)
