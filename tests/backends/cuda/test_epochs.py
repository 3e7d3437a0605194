"""Whole epochs on the GPU: their bits, their streams, their memory and what they cost."""

import gc

import numpy as np
import pyarrow as pa
import pytest
import torch

import gpu_shuffle as gs
from gpu_shuffle.backends.cuda import generated, memory
from gpu_shuffle.backends.cuda.backend import CudaBackend
from gpu_shuffle.rows import Slot
from gpu_shuffle.rows.layout import layout_of
from tests.support import data


def floats_table(rows):
    """NaNs with payloads, denormals, infinities and both zeros."""
    rng, table = np.random.default_rng(0), {}
    for size, fraction in ((2, 10), (4, 23), (8, 52)):
        bits = rng.integers(0, 256**size, rows, f"u{size}")
        exponent = bits.dtype.type(2 ** (8 * size - 1) - 2**fraction)
        bits[::3] &= ~exponent
        bits[1::3] |= exponent
        bits[:2] = 2 ** (8 * size - 1), exponent
        table[f"f{size}"] = bits.view(f"f{size}")
    return table | {"vector": pa.FixedSizeListArray.from_arrays(np.repeat(table["f4"], 3), 3)}


@pytest.mark.filterwarnings("ignore:Values too large")
@pytest.mark.parametrize("decoder", ["as installed", "pyarrow"])
def test_batches_are_the_cpus_bit_for_bit(tmp_path, gpu, engine, monkeypatch, decoder):
    if decoder == "pyarrow":
        monkeypatch.setenv("GPU_SHUFFLE_DECODER", decoder)
    table = data.mixed_table(300)
    for name, column in floats_table(300).items():
        table = table.append_column(f"raw_{name}", pa.array(column))
    raw = [name for name in table.column_names if name.startswith("raw_")]
    casts = {
        (name, to): gs.Column(name, dtype=to) for name in raw for to in ("float16", "bfloat16", "float32", "float64")
    }
    columns = data.mixed_columns() | casts | {"stacked": gs.Stack(raw, dtype="float32", fill=1e-40)}
    source, found = data.write(tmp_path, table, files=2, row_group_size=70), []
    for device in ("cpu", gpu):
        with gs.Loader(source, 64, columns=columns, device=device, engine=engine, rank=1, world_size=2) as loader:
            found.append([data.exact(list(loader)) for _ in range(2)])
    assert found[0] == found[1]


@pytest.mark.parametrize("order", [gs.Shuffle(), gs.Weighted("weight")], ids=["computed", "indexed"])
def test_a_slow_consumer_that_changes_streams_sees_every_batch_intact(tmp_path, gpu, engine, monkeypatch, order):
    monkeypatch.setattr(CudaBackend, "chunk_bytes", 4096)
    keys = np.arange(1500)
    source = data.write(tmp_path, {"key": keys, "weight": 1 + keys % 3, "list": [[k] * (k % 3) for k in keys]}, files=3)
    columns, streams = {"key": "key", "list": gs.Ragged("list")}, [torch.cuda.Stream() for _ in range(2)]
    streams.append(torch.cuda.current_stream())

    def checksums(device):
        sums = []
        with gs.Loader(source, 50, columns=columns, order=order, device=device, engine=engine) as loader:
            for _ in range(2):
                batches = iter(loader)
                for step in range(len(loader)):
                    # Batches are made a chunk at a time, so a consumer that moves orders its own streams.
                    stream, previous = streams[step // 7 % 3], streams[(step // 7 - 1) % 3]
                    stream.wait_stream(previous)
                    with torch.cuda.stream(stream):
                        batch = next(batches)
                        if batch["key"].is_cuda:
                            torch.cuda._sleep(5_000_000)  # The loader runs far ahead of what follows.
                        sums.append(batch["key"].cumsum(0).sum() + batch["list"].values.cumsum(0).sum())
                torch.cuda.synchronize()
        return [int(one) for one in sums]

    assert checksums(gpu) == checksums("cpu")


def test_an_index_and_tables_cached_on_one_stream_serve_another(tmp_path, gpu, engine):
    source, found = data.write(tmp_path, {"key": np.arange(1, 200)}), []
    with gs.Loader(source, 50, order=gs.Weighted("key"), device=gpu, engine=engine) as loader:
        for _ in range(3):
            loader.set_epoch(0)
            with torch.cuda.stream(torch.cuda.Stream()):
                found.append(data.batches(loader))
    assert found[0] == found[1] == found[2]


def epoch_counts(folder, machine, columns, rows=4000, **options):
    """Of a later epoch, which is one chunk."""
    rng = np.random.default_rng(0)
    table = {
        f"c{i}": rng.integers(0, 2 ** (1 + i % 40), rows).astype(("i8", "f4", "i2")[i % 3]) for i in range(columns)
    }
    specs = {name: name for name in table} | {f"m{i}": gs.Stack(["c0", "c0"]) for i in range(columns // 3)}
    with gs.Loader(data.write(folder, table, files=2), 100, columns=specs, device="cuda", **options) as loader:
        list(loader)
        machine.counts.clear()
        assert len(list(loader)) == len(loader)
        return +machine.counts


def test_a_resident_epoch_moves_no_bytes_never_waits_and_launches_one_kernel_a_chunk(tmp_path, machine):
    few, many = (epoch_counts(tmp_path / str(n), machine, n, engine=gs.Resident()) for n in (3, 36))
    assert few == many == {"launches": 1, "gather_rows": 1, "allocations": 1, "exports": 4}


def test_the_first_epoch_after_loading_uploads_only_the_layout(tmp_path, machine, monkeypatch):
    monkeypatch.setattr(CudaBackend, "chunk_bytes", 16_000)
    with gs.Loader(data.keys(tmp_path, 10_001), 100, device="cuda", engine=gs.Resident(), rank=0, world_size=2) as one:
        one.start()
        one._runtime.start().start().result()
        machine.counts.clear()
        list(one)
        counts = machine.counts.copy()
    assert counts["gather_rows"] > 4
    assert (counts["host_waits"], counts["bytes_to_host"]) == (0, 0)
    assert 0 < counts["bytes_to_device"] < 1000


@pytest.mark.parametrize(
    ("spec", "sizes"), [(gs.Ragged("list"), 11), (gs.Padded("list"), 10)], ids=["ragged", "padded"]
)
def test_lists_make_the_host_wait_once_a_chunk_for_a_size_a_batch(tmp_path, machine, spec, sizes):
    source = data.write(tmp_path, {"list": [[key] * 20 for key in range(1000)]})
    with gs.Loader(source, 100, columns={"list": spec}, device="cuda", engine=gs.Resident()) as loader:
        list(loader)
        machine.counts.clear()
        list(loader)
        assert (machine.counts["host_waits"], machine.counts["bytes_to_host"]) == (1, 8 * sizes)
        assert machine.counts["bytes_to_device"] < 200


def test_without_cudf_rows_go_up_once_from_pinned_memory(tmp_path, machine, monkeypatch):
    monkeypatch.setenv("GPU_SHUFFLE_DECODER", "pyarrow")
    with gs.Loader(data.keys(tmp_path, 50_000, files=2), 1000, device="cuda", engine=gs.Resident()) as loader:
        list(loader)
        assert "pyarrow decodes key on the host" in loader.explain()
    assert 8 * 50_000 <= machine.counts["bytes_to_device"] < 8 * 50_000 + 1000
    assert machine.counts["pageable_bytes_to_device"] == machine.counts["decodes"] == 0


def test_uploads_of_pinned_strided_empty_and_very_large_arrays(gpu, monkeypatch):
    monkeypatch.setattr(memory, "_MAX_STAGED_BYTES", 4000)
    backend = CudaBackend(0)
    pinned = backend.host_empty(800).view(np.int64)
    pinned[:] = range(100)
    given = [pinned, pinned[::2], np.arange(3, dtype="u1"), np.eye(4).T[:3], np.empty((0, 2)), np.arange(1000)]
    assert [memory._is_pinned(array) for array in given] == [True] + [False] * 5
    with backend.background():
        found = [backend.download(array) for array in backend.upload_all(given)]
    assert [(a.dtype, a.shape, a.tolist()) for a in found] == [(a.dtype, a.shape, a.tolist()) for a in given]


def test_layout_tables_are_kept_but_not_without_bound(machine):
    backend = CudaBackend(0)
    with backend.foreground():
        words, rows = backend.xp.zeros((1, 1), np.uint64), backend.runs(0, 1, 0, 1)
        for low in range(3 * memory._MAX_TABLES):
            layout = layout_of((Slot("int64"),), ((low, low + 1),))
            backend.gather(layout, words, rows, once=True)
            uploaded = machine.counts["bytes_to_device"]
            assert int(backend.gather(layout, words, rows, once=True).view(np.int64)[0]) == low
            assert machine.counts["bytes_to_device"] == uploaded
    assert len(backend._memory._tables) <= memory._MAX_TABLES


def test_closing_frees_all_but_the_batches_that_are_held(tmp_path, machine, engine):
    source = data.write(tmp_path, data.mixed_table(200))
    with gs.Loader(source, 50, columns=data.mixed_columns(), device="cuda", engine=engine) as loader:
        batch = next(iter(loader))
        expected = data.exact(batch)
    assert data.exact(batch) == expected
    del batch
    gc.collect()
    assert (machine.used_bytes(0), machine.counts["bytes_lost"]) == (0, 0)


def test_each_batch_that_outlives_its_loader_is_given_back_when_it_is_dropped(tmp_path, machine, monkeypatch):
    monkeypatch.setattr(CudaBackend, "chunk_bytes", 800)
    with gs.Loader(data.keys(tmp_path, 100), 50, device="cuda") as loader:
        batches = list(loader)
    (pool,) = (pool for pool in machine.pools if pool.used_bytes())
    batches.pop()
    assert (pool.used_bytes(), pool.free_bytes()) == (512, 0)  # CuPy rounds 400 bytes up.


def test_running_out_of_memory_says_what_was_needed_and_what_helps(tmp_path, machine):
    source = data.write(tmp_path, {"x": np.random.default_rng(0).random(250_000)})
    machine.memory = 10**6
    message = r"cuda:0 is out of memory: the loader needed 2 MB more.* 1 MB of .* is free.*Buckets\(memory_limit="
    with (
        gs.Loader(source, 10, device="cuda", engine=gs.Resident()) as loader,
        pytest.raises(MemoryError, match=message),
    ):
        next(iter(loader))


def test_ranges_for_the_profiler_are_named_and_closed(tmp_path, machine):
    with gs.Loader(data.keys(tmp_path, 20), 8, device="cuda") as loader:
        list(loader)
    assert {"gpu_shuffle background", "gpu_shuffle gather"} <= set(machine.ranges)
    assert 2 * machine.ranges.count(None) == len(machine.ranges)


@pytest.mark.slow
def test_a_table_of_5000_columns_generates_no_kernel(machine, monkeypatch):
    monkeypatch.setattr(generated, "_KERNEL", None)
    table = pa.table({f"c{i}": np.arange(20) * i if i % 2 else np.arange(20, dtype="f4") for i in range(5000)})
    with gs.Loader(table, 20, device="cuda") as loader:
        (batch,) = loader
    assert sorted(rows := batch["c1"].tolist()) == list(range(20))
    assert all(batch[name].tolist() == table[name].take(rows).to_pylist() for name in table.column_names)
