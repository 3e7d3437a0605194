"""Dask DataFrames as sources."""

from typing import Any

from gpu_shuffle.sources.scan import Scan


def scan_dask_frame(frame: Any) -> Scan:
    raise TypeError("A Dask DataFrame cannot be read directly. Write it with to_parquet, and pass the folder.")
