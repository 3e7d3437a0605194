"""The key under which a source's files are cached."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpu_shuffle.common import caching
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
    with suppress(OSError):  # The cache may be read-only. Without an alias it costs a rebuild at most.
        return str(caching.keep_json(cache_dir / f"{alias}.alias", lambda: current))
    return current
