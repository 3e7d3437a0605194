"""What the sources of text share: a pass that counts their rows, made once."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_shuffle.common import caching
from gpu_shuffle.sources.files.listing import FileSource

VERSION = 1
"""Raising it orphans every cache. If only some files would be read differently, `verify` their counts instead."""


class TextSource(FileSource):
    reads_rows_to_open = True
    _latest: tuple[str, Any] | None = None

    def _counted(
        self, identity: str, cache_dir: Path | None, count: Callable[[], Any], verify: Callable[[Any], None]
    ) -> Any:
        """The JSON values that `count` gives: the latest are kept in memory, and all in `cache_dir`."""

        def recall() -> Any:
            if self._latest is None or self._latest[0] != identity:
                self._latest = identity, json.loads(json.dumps(count()))
            return self._latest[1]

        return kept(identity, cache_dir, recall, verify)


def kept(
    key: str, cache_dir: Path | None, make: Callable[[], Any], verify: Callable[[Any], None] = lambda _: None
) -> Any:
    """`verify` raises ValueError for stored values that must be made again."""
    return make() if cache_dir is None else caching.keep_json(cache_dir / f"{key}.survey.json", make, verify)
