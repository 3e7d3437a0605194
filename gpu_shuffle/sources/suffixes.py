"""Which kind of source bare paths stand for."""

from collections.abc import Sequence

from gpu_shuffle.sources.parquet import Parquet
from gpu_shuffle.sources.scan import Source


def source_for_paths(paths: Sequence[str]) -> Source:
    return Parquet(paths)
