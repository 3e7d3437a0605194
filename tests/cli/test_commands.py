"""bench, quality and generate."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import gpu_shuffle as gs
from gpu_shuffle.cli import mixing
from gpu_shuffle.cli.workloads import WORKLOADS
from tests.support import data


@pytest.mark.parametrize(("options", "engine"), [([], "Resident"), (["--memory-limit", "256MB"], "Buckets")])
def test_bench_delivers_every_row_of_each_epoch(result, tmp_path, device, options, engine):
    source = data.write(tmp_path, data.mixed_table(500), files=2)
    found = result("bench", source, "--epochs", 2, "--batch-size", 64, "--device", device, *options)
    assert [epoch["rows"] for epoch in found["epochs"]] == [500, 500]
    assert found["columns"] == data.mixed_table(1).column_names
    assert found["device"].startswith(device)
    assert any(line.startswith(f"Engine: {engine}") for line in found["plan"])
    assert 0 < found["first_batch_seconds"] <= found["epochs"][0]["seconds"]
    assert found["rows_per_second"] == 500 / found["epochs"][1]["seconds"]


def test_bench_in_words(command, tmp_path):
    _, out, _ = command("bench", data.write(tmp_path, {"a": [1, 2], "b": [[[1], [1, 2]]] * 2}), "--epochs", 1)
    assert "Left out (see inspect): b." in out
    assert "rows a second loading included" in out


def test_quality_tells_the_shuffles_apart(result, tmp_path):
    found = result("quality", data.keys(tmp_path, 100_000, row_group_size=5000), "--buffer", 1000, "--batch-size", 50)
    ours, groups, buffer = found["shuffles"].values()
    assert found["ideal"]["row_groups_per_batch"] == pytest.approx(20 * (1 - 0.95**50), rel=1e-3)
    assert ours == pytest.approx(found["ideal"], rel=0.01, abs=0.015)
    assert groups["row_groups_per_batch"] == 1
    assert groups["spread"] == pytest.approx(1 / 20, rel=0.02)
    assert groups["neighbours"] == pytest.approx(49 / 5000, rel=0.15)
    assert buffer["correlation"] > 0.99


def test_quality_measures_the_loader_s_own_order(tmp_path):
    with gs.Loader(data.keys(tmp_path, 1000), 100, seed=7, device="cpu") as loader:
        assert mixing.global_shuffle(1000, np.arange(1000), 7).tolist() == data.columns(loader)["key"]


def test_the_simulated_buffer_is_the_plain_loop(monkeypatch):
    monkeypatch.setattr(mixing, "_STRIDE", 128)
    rng, buffer, handed_out = np.random.default_rng(3), list(range(50)), []
    for row, slot in zip(range(50, 1000), rng.integers(0, 50, 950), strict=True):
        handed_out.append(buffer[slot])
        buffer[slot] = row
    handed_out += rng.permutation(buffer).tolist()
    assert mixing.buffer_shuffle(1000, 50, np.arange(0, 1000, 3), 3).tolist() == handed_out[::3]


def test_the_row_group_shuffle_gives_each_row_once_a_group_at_a_time():
    bounds = np.array([0, 1, 40, 47, 100])
    rows = mixing.row_group_shuffle(bounds, np.arange(100), 0)
    assert sorted(rows) == list(range(100))
    assert np.count_nonzero(np.diff(np.searchsorted(bounds, rows, side="right"))) == 3


@pytest.mark.parametrize("rows", [2, 5000])
def test_quality_draws_a_panel_for_each_shuffle(command, tmp_path, rows):
    image = pytest.importorskip("matplotlib.image")
    code, out, _ = command("quality", data.keys(tmp_path / "$rows_$", rows), "--plot", tmp_path / "out.png")
    assert (code, "shuffle buffer" in out) == (0, True)
    coloured = np.ptp(image.imread(tmp_path / "out.png")[..., :3], axis=2) > 0.1
    assert rows == 2 or all(panel.sum() > 1000 for panel in np.array_split(coloured, 3, axis=1))


@pytest.mark.parametrize("workload", [name for name, workload in WORKLOADS.items() if workload.make])
def test_generate_writes_the_rows_and_files_asked_for(result, tmp_path, workload):
    found = result("generate", workload, tmp_path / "new", "--rows", "1,001", "--files", 3)
    assert (found["rows"], len(found["files"])) == (1001, 3)
    assert pq.read_table(found["files"])["key"].to_pylist() == list(range(1001))
