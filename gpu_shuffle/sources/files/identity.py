"""The key under which a source's files are cached."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpu_shuffle.common.digests import digest
from gpu_shuffle.sources.files.base import File


def identify(cache_dir: Path | None, *values: object) -> str:
    """`digest(*values)`, where a `File` stands for its version.

    A version can change while the contents stay, as when a mount gives out new inode numbers. So `cache_dir`
    remembers the first key that these files had, under an alias that is made of their stable versions.
    """

    def key(version: Callable[[File], str]) -> str:
        return digest(*json.loads(json.dumps(values, default=version)))

    current = key(lambda file: file.version)
    if cache_dir is None or (alias := key(lambda file: file.stable_version())) == current:
        return current
    return _first_key(cache_dir / f"{alias}.alias", current)  # Deleting it costs a rebuild at most.


def _first_key(path: Path, key: str) -> str:
    """The key that `path` holds, which is `key` if it held none."""

    def record(key: str) -> str:
        return f"{key} {digest(path.name, key)}"

    with suppress(OSError), path.open("x") as stream:  # It fails for all but the first, and in a read-only cache.
        stream.write(record(key))
    with suppress(OSError):
        stored = path.read_text(errors="replace")
        if stored == record(first := stored.partition(" ")[0]):
            return first
        path.write_text(record(key))
    return key
