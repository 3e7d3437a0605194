"""Cores and memory under container limits, and the engine that they lead to."""

import os

import numpy as np
import pytest

import gpu_shuffle as gs
from gpu_shuffle.common import checks, host
from gpu_shuffle.engines import choice
from gpu_shuffle.sources.parquet.row_groups import RowGroup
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
        assert "Engine: Buckets, because the packed rows (about 800 kB) and those of joined" in second.explain()
        assert data.batches(first) == data.batches(second)
    assert "Engine: Resident" in gs.Loader(source, 100, device="cpu").explain()
    system_files({"cgroup/job/memory.current": 3_500_000})
    assert "do not fit in what is free" in gs.Loader(source, 100, device="cpu").explain()
    system_files({"cgroup/job/memory.current": 0})
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    alone = gs.Loader(source, 100, device="cpu", world_size=1).explain()
    assert "Buckets, because the packed rows (about 800 kB) would take over a third of this rank's share" in alone


def engine_of(source, **options):
    return gs.Loader(source, 100, **options).explain().partition("Engine: ")[2]


def test_several_cpu_ranks_share_a_table_that_fits_in_half_of_the_machine(system_files, tmp_path, monkeypatch):
    source = data.keys(tmp_path / "data", 100_000)
    system_files({"cgroup/job/memory.max": 2_000_000, "cgroup/job/memory.current": 0})
    ranks = {"device": "cpu", "rank": 1, "world_size": 8}
    assert engine_of(source, **ranks).startswith("Shared, because this machine may have 8 ranks")
    assert engine_of({"key": np.arange(100)}, **ranks).startswith("Resident")
    with gs.Loader(source, 100, **ranks) as early:
        next(iter(early))
        system_files({"cgroup/job/memory.current": 1_900_000})
        monkeypatch.setattr(choice, "held_bytes", lambda _: (0, 0))  # As if in another process.
        assert engine_of(source, **ranks).startswith("Shared")
    assert engine_of(source, **ranks).startswith("Buckets, because the packed rows (about 800 kB) do not fit")
    system_files({"cgroup/job/memory.max": 1_500_000, "cgroup/job/memory.current": 0})
    assert "over half of the machine's RAM" in engine_of(source, **ranks)
    system_files({"cgroup/job/memory.max": 4_000_000})
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    assert engine_of(source, device="cpu").startswith("Resident")


def test_rows_that_fit_only_in_ram_stay_there_for_a_gpu(system_files, tmp_path, machine):
    source, machine.memory = data.keys(tmp_path / "data", 100_000), 2_000_000
    for ram, chosen in ((4_000_000, "Shared"), (1_000_000, "Buckets")):
        system_files({"cgroup/job/memory.max": ram, "cgroup/job/memory.current": 0})
        assert engine_of(source, device="cuda").startswith(chosen)


def test_wide_rows_larger_than_ram_are_read_from_the_cache(system_files, tmp_path, device):
    vectors = np.random.default_rng(0).random((300, 1024), np.float32)
    source = data.write(tmp_path / "data", {"vector": list(vectors), "list": [[k] * (k % 3) for k in range(300)]})
    options = {"columns": {"vector": "vector", "list": gs.Ragged("list")}, "batch_size": 7}
    expected = data.exact(list(gs.Loader(source, device="cpu", **options)))
    system_files({"cgroup/job/memory.max": 1_000_000, "cgroup/job/memory.current": 0})
    assert engine_of(source, device="cpu", columns=["vector"]).startswith("Buckets")
    engine = None if device == "cpu" else gs.Shared()
    for _ in range(2):
        with gs.Loader(source, device=device, engine=engine, cache_dir=tmp_path / "cache", **options) as loader:
            assert "each is read from the disk as it comes due" in loader.explain()
            assert data.exact(list(loader)) == expected
            assert loader.stats()["bytes_spilled"] == loader.stats()["bytes_held"] == 0


def test_ranks_that_may_be_elsewhere_lend_buckets_no_memory(system_files, tmp_path):
    source = data.keys(tmp_path / "data", 100_000)
    system_files({"cgroup/job/memory.max": 600_000, "cgroup/job/memory.current": 0})
    with gs.Loader(source, 10, device="cpu", rank=0, world_size=64) as loader:
        list(loader)
        assert loader.stats()["bytes_held"] <= 200_000 < loader.stats()["bytes_spilled"]


def test_a_shared_table_that_cannot_fit_is_refused_before_it_is_decoded(system_files, tmp_path, monkeypatch):
    source = data.keys(tmp_path / "data", 100_000)
    system_files({"cgroup/job/memory.max": 500_000, "cgroup/job/memory.current": 0})
    monkeypatch.setattr(RowGroup, "read_stored", None)
    with pytest.raises(MemoryError, match=r"at least 800 kB, and 500 kB of RAM is free.*Buckets"):
        list(gs.Loader(source, 100, device="cpu", engine=gs.Shared()))


@pytest.mark.parametrize(
    ("given", "count"), [(5, 5), (4e9, 4 * 10**9), ("4GB", 4 * 10**9), ("1.5 kb", 1500), ("512MiB", 2**29), ("7", 7)]
)
def test_sizes(given, count):
    assert checks.byte_count("limit", given) == count


@pytest.mark.parametrize("given", ["lots", "", "-1GB", "0GB", 0, 0.5, True, "4 parsecs"])
def test_bad_sizes(given):
    with pytest.raises((TypeError, ValueError), match="memory_limit"):
        gs.Buckets(memory_limit=given)
