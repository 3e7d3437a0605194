"""The cores and memory that this process may use, container limits counted."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROC = Path("/proc")


class Memory(NamedTuple):
    free: int
    total: int


def cores(local_ranks: int = 1) -> int:
    """This rank's share of the cores."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    # A launcher that pins each rank to a few cores has already shared them out.
    pinned_per_rank = allowed * local_ranks <= machine
    share = allowed if pinned_per_rank else allowed // local_ranks
    for folder in _cgroups("cpu"):
        quota = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            share = min(share, math.ceil(quota[0] / quota[1] / local_ranks))
    return max(1, share)


def memory(local_ranks: int = 1) -> Memory:
    """This rank's share of RAM."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = _table(_PROC / "meminfo").get("MemAvailable:", total // 1024) * 1024
    for folder in _cgroups("memory"):
        limit = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
        if limit and limit[0] < total:
            used = sum(_numbers(folder / "memory.current") or _numbers(folder / "memory.usage_in_bytes"))
            stat = _table(folder / "memory.stat")
            page_cache = stat.get("inactive_file", 0) + stat.get("active_file", 0)
            total, free = limit[0], min(free, max(0, limit[0] - used + page_cache))
    return Memory(free // local_ranks, total // local_ranks)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, in version 1 or 2."""
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield _CGROUP_ROOT / controllers / folder


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """The file's non-negative integers: "max" and -1 mean no limit, and are left out."""
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _text(path).splitlines())}
