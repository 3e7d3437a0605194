"""Rows that wait in host memory: what crosses the bus, and on which stream."""

import threading

import numpy as np
import pytest

import gpu_shuffle as gs
from gpu_shuffle.backends.cuda import host_rows
from gpu_shuffle.backends.cuda.backend import CudaBackend
from gpu_shuffle.engines import shared
from tests.support import data

ROWS, ROW_BYTES = 12_000, 40


@pytest.fixture
def source(tmp_path):
    return data.write(tmp_path / "data", {f"x{i}": np.random.default_rng(i).random(ROWS) for i in range(5)}, files=2)


def epochs(source, count=2, **options):
    with gs.Loader(source, 500, **options) as loader:
        return [data.exact(list(loader)) for _ in range(count)]


def test_the_gpu_reads_the_table_in_place(source, gpu, monkeypatch):
    """On a real GPU this fails if the driver will not register the table, which otherwise only costs speed."""
    taken, take = [], host_rows.PinnedRows.take
    monkeypatch.setattr(shared, "_BUCKET_BYTES", 100_000)
    monkeypatch.setattr(host_rows.PinnedRows, "take", lambda own, rows: taken.append(len(rows)) or take(own, rows))
    assert epochs(source, device=gpu, engine=gs.Shared()) == epochs(source, device="cpu")
    assert sum(taken) >= 2 * ROWS


@pytest.mark.parametrize(("kind", "extra"), [("shared", 0), ("unpinned", 0), ("buckets", 4)])
def test_a_row_crosses_the_bus_once_an_epoch(source, machine, monkeypatch, kind, extra):
    machine.refuses_to_pin = kind == "unpinned"
    engine = gs.Buckets(num_reducers=4) if kind == "buckets" else gs.Shared()
    monkeypatch.setattr("gpu_shuffle.iteration.planner.Planner.upcoming", lambda *_: None)  # No epoch is begun early.
    with gs.Loader(source, 500, device="cuda", engine=engine, rank=1, world_size=2) as loader:
        list(loader)
        machine.counts.clear()
        found = data.exact(list(loader))
        counts = machine.counts.copy()
    assert found == epochs(source, device="cpu", rank=1, world_size=2)[1]
    assert 0 <= counts["bytes_to_device"] - ROWS // 2 * (ROW_BYTES + extra) < 200
    assert counts["bytes_to_host"] < 200
    assert counts["pageable_bytes_to_device"] == 0


def test_host_memory_is_read_by_small_grids_on_the_side_stream_and_then_released(tmp_path, machine):
    source = data.write(tmp_path, {"key": np.arange(ROWS), "list": [[k] * 2 for k in range(ROWS)], "none": [""] * ROWS})
    options = {"columns": {"key": "key", "list": gs.Ragged("list"), "none": "none"}}
    assert epochs(source, device="cuda", engine=gs.Shared(), **options) == epochs(source, device="cpu", **options)
    names, streams, blocks = zip(*machine.bus_reads, strict=True)
    assert set(names) == {"take_rows", "list_lengths", "copy_lists"}
    assert (0 in streams, max(blocks)) == (False, host_rows._BLOCKS)
    assert not machine.registered


def test_the_table_takes_no_room_on_the_gpu(source, machine, monkeypatch):
    monkeypatch.setattr(CudaBackend, "chunk_bytes", 20_000)
    monkeypatch.setenv("GPU_SHUFFLE_DECODER", "pyarrow")
    with gs.Loader(source, 100, device="cuda", engine=gs.Shared()) as loader:
        loader._runtime.start().start().result()
        machine.memory = ROWS * ROW_BYTES // 4
        assert sum(len(batch["x0"]) for batch in loader) == ROWS


def test_a_cache_is_read_in_place_once_it_has_been_verified(source, tmp_path, machine, monkeypatch):
    expected = epochs(source, 4, device="cpu", cache_dir=tmp_path / "cache")
    pinned, pin = threading.Event(), shared._RunningFetcher._pin
    monkeypatch.setattr(shared._RunningFetcher, "_pin", lambda own: pin(own) or pinned.set())
    with gs.Loader(source, 500, device="cuda", engine=gs.Shared(), cache_dir=tmp_path / "cache") as loader:
        first = data.exact(list(loader))
        assert pinned.wait(60)
        assert [first, *(data.exact(list(loader)) for _ in range(3))] == expected
    assert machine.bus_reads
