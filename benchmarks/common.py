"""What the benchmarks share: their data, and how figures are summed up."""

import os
import statistics
from collections.abc import Sequence
from pathlib import Path

from gpu_shuffle.cli.workloads import WORKLOADS, generate
from gpu_shuffle.common import host

BUILD = Path(__file__).parents[1] / "build"


def workload(name: str, rows: int | None = None) -> Path:
    """The workload's folder under build/, written on first use."""
    rows = rows or WORKLOADS[name].rows
    folder = BUILD / "data" / f"{name}-{rows}"
    if not (folder / "_SUCCESS").exists():
        generate(name, folder, rows)
        (folder / "_SUCCESS").touch()
        os.sync()  # Or the kernel would write it out during the measurements.
    return folder


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "an unknown CPU")
    return f"{host.cores()} cores of {model}"
