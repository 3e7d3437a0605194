"""This process's memory, as Linux counts it."""

from pathlib import Path


def status_bytes(field: str) -> int:
    """`VmRSS` is what is resident now, and `VmHWM` its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
