"""From whatever was given as a source to a `Scan`."""

import os
from pathlib import Path
from typing import Any

from gpu_shuffle.sources.dask_frames import scan_dask_frame
from gpu_shuffle.sources.files import check_paths
from gpu_shuffle.sources.frames import scan_frame
from gpu_shuffle.sources.scan import Scan, Source
from gpu_shuffle.sources.suffixes import source_for_paths


def open_source(source: Any, cache_dir: Path | None = None) -> Scan:
    scan = _open(source, cache_dir)
    if not scan.parts:
        raise ValueError(f"There are no rows in {scan.description}. Check the path and any filters.")
    return scan


def _open(source: Any, cache_dir: Path | None) -> Scan:
    if isinstance(source, str | os.PathLike | list | tuple):
        source = source_for_paths(check_paths(source))
    if isinstance(source, Source):
        return source.open(cache_dir)
    # Frames are told apart by name, so that none of their libraries is imported for nothing.
    library = type(source).__module__.partition(".")[0]
    if library == "pyspark":
        raise TypeError(
            "A Spark DataFrame cannot be read directly. Write it with df.write.parquet(folder), and pass the folder."
        )
    if hasattr(source, "__dask_graph__") and hasattr(source, "columns"):
        return scan_dask_frame(source)
    if (hasattr(source, "__arrow_c_stream__") or library == "cudf") and hasattr(source, "columns"):
        return scan_frame(source)
    raise TypeError(
        "source must be a path, folder, glob or URL, a list of them, a pyarrow, pandas, Polars, cuDF or Dask "
        f"frame, or Parquet(...), Csv(...), Text(...) or Windows(...); got a {type(source).__name__}."
    )
