"""What is learnt from a source's rows before training."""

from functools import cache, partial
from typing import Any

from gpu_shuffle.backends.choice import default_gpu
from gpu_shuffle.columns import vocabularies
from gpu_shuffle.common import checks
from gpu_shuffle.sources.frames.dask_frames import default_client
from gpu_shuffle.sources.opening import open_source


def vocabulary(source: Any, column: str, *, min_count: int = 1, max_size: int | None = None) -> list[Any]:
    """A column's distinct values, or its lists' items: the most frequent first, ties by value.

    Nulls are left out, as are values seen fewer than `min_count` times and those past `max_size`. With a default Dask
    client, its workers count files and Dask frames.
    """
    min_count, max_size = checks.integer("min_count", min_count, 1), checks.optional_integer("max_size", max_size, 1)
    gpu = cache(default_gpu)
    scan = open_source(source, None, gpu).as_whole([checks.column_name("column", column)])
    count = partial(vocabularies.count_values, vocabularies.counted_projection(scan, column))
    if client := default_client():
        from gpu_shuffle.engines.cluster.columns import try_on_workers  # noqa: PLC0415 - It imports Dask.

        if parts := try_on_workers(client, scan, column, count):
            return vocabularies.ranked(vocabularies.add_up(parts), min_count, max_size)
    return vocabularies.ranked(count(scan, gpu(), min_count, max_size), min_count, max_size)
