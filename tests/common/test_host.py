"""Cores and memory under container limits, and the engine that they lead to."""

import os

import pytest

import gpu_shuffle as gs
from gpu_shuffle.common import checks, host
from tests.support import data


@pytest.fixture
def system_files(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    monkeypatch.setattr(host, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path / "cgroup")
    write({"proc/meminfo": "MemTotal: 9000000 kB\nMemAvailable: 1000000 kB\n", "proc/self/cgroup": "0::/job/step\n"})
    return write


def test_a_parent_cgroup_bounds_memory_and_its_page_cache_counts_as_free(system_files):
    system_files(
        {"cgroup/job/step/memory.max": "max", "cgroup/job/memory.max": 8000, "cgroup/job/memory.current": 6000}
    )
    system_files({"cgroup/job/memory.stat": "anon 5000\ninactive_file 600\nactive_file 400\n"})
    assert host.memory() == (3000, 8000)
    assert host.memory(local_ranks=2) == (1500, 4000)


def test_version_1_cgroups_count_too(system_files):
    system_files({"proc/self/cgroup": "4:memory:/a\n3:cpu,cpuacct:/a\n"})
    system_files({"cgroup/memory/a/memory.limit_in_bytes": 900, "cgroup/memory/a/memory.usage_in_bytes": 100})
    system_files({"cgroup/cpu,cpuacct/a/cpu.cfs_quota_us": 50, "cgroup/cpu,cpuacct/a/cpu.cfs_period_us": 100})
    assert host.memory() == (800, 900)
    assert host.cores() == 1


@pytest.mark.parametrize(
    ("allowed", "quota", "ranks", "share"),
    [(64, "max", 1, 64), (64, "max", 8, 8), (8, "max", 8, 8), (4, "max", 1, 4), (64, 1200, 4, 3), (64, "max", 100, 1)],
)
def test_cores_are_shared_among_ranks_unless_already_pinned(system_files, monkeypatch, allowed, quota, ranks, share):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
    system_files({"cgroup/job/cpu.max": f"{quota} 100"})
    assert host.cores(ranks) == share


def test_the_engine_follows_the_memory_that_all_loaders_and_ranks_take(system_files, tmp_path, monkeypatch):
    source = data.keys(tmp_path / "data", 100_000)  # 800 kB, packed.
    system_files({"cgroup/job/memory.max": 4_000_000, "cgroup/job/memory.current": 0})
    with gs.Loader(source, 100, device="cpu") as first, gs.Loader(source, 100, device="cpu") as second:
        first.start()
        assert "Engine: Resident, because" in first.explain()
        assert "Engine: Buckets, because the packed rows (about 800 kB) and other loaders'" in second.explain()
        assert data.batches(first) == data.batches(second)
    assert "Engine: Resident" in gs.Loader(source, 100, device="cpu").explain()
    system_files({"cgroup/job/memory.current": 3_500_000})
    assert "do not fit in what is free" in gs.Loader(source, 100, device="cpu").explain()
    system_files({"cgroup/job/memory.current": 0})
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "over a third of this rank's share of RAM (2 MB)" in gs.Loader(source, 100, device="cpu").explain()


@pytest.mark.parametrize(
    ("given", "count"), [(5, 5), (4e9, 4 * 10**9), ("4GB", 4 * 10**9), ("1.5 kb", 1500), ("512MiB", 2**29), ("7", 7)]
)
def test_sizes(given, count):
    assert checks.byte_count("limit", given) == count


@pytest.mark.parametrize("given", ["lots", "", "-1GB", "0GB", 0, 0.5, True, "4 parsecs"])
def test_bad_sizes(given):
    with pytest.raises((TypeError, ValueError), match="memory_limit"):
        gs.Buckets(memory_limit=given)
