"""Sources that are on the GPU already: dicts of arrays or tensors, and cuDF frames."""

import decimal
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch

import gpu_shuffle as gs
from gpu_shuffle.backends.choice import Device
from gpu_shuffle.backends.cuda import libraries
from gpu_shuffle.sources.frames import on_gpu
from gpu_shuffle.sources.opening import open_source
from tests import simulation
from tests.support import data
from tests.support.devices import cudf_frame

ROWS = 300
RNG = np.random.default_rng(0)
ARRAYS = {
    "key": np.arange(ROWS),
    "flag": RNG.random(ROWS) < 0.5,
    "half": RNG.random(ROWS).astype(np.float16),
    "image": RNG.integers(0, 256, (ROWS, 2, 3), np.uint8),
    "vector": RNG.random((ROWS, 5), np.float32),
}


def on_device(arrays, device="cuda"):
    """Their copies are only queued, on the default stream."""
    backend = Device.choose(device).open(1)
    with backend.foreground():
        return dict(zip(arrays, backend.upload_all(list(arrays.values())), strict=True))


def epoch(source, device, **options):
    with gs.Loader(source, 64, device=device, **options) as loader:
        loader.set_epoch(1)
        return data.exact(list(loader))


@pytest.fixture(autouse=True)
def _several_fragments(monkeypatch):
    monkeypatch.setattr(on_gpu, "_FRAGMENT_BYTES", 5000)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, np.ndarray.tolist])
def test_a_dict_on_the_host_gives_its_rows(convert):
    with gs.Loader({name: convert(array) for name, array in ARRAYS.items()}, ROWS, device="cpu") as loader:
        (batch,) = loader
    assert {name: rows.tolist() for name, rows in batch.items()} == {
        name: array[batch["key"].numpy()].tolist() for name, array in ARRAYS.items()
    }


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": [1], "b": [1, 2]}, "'a' has 1 and 'b' has 2"),
        ({"de": "de.txt"}, r"'de' is a str. For files of aligned lines, pass Text"),
        ({"a": np.float32(1)}, "'a' is a float32"),
        ({1: [1]}, "must be a column's name"),
        ({"a": torch.ones(2, dtype=torch.bfloat16)}, "'a' of the dict has no Arrow type.*float32"),
        ({"a": []}, "no rows in the dict"),
        ({}, "no rows in the dict"),
    ],
)
def test_a_dict_that_is_no_table_is_refused(arrays, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gs.Loader(arrays, 1, device="cpu")


def test_arrays_on_the_gpu_give_the_batches_of_those_on_the_host(gpu, engine):
    words = {"word": [f"w{key}" for key in range(ROWS)]}
    columns = {name: name for name in [*ARRAYS, "word", "_row"]} | {"code": gs.Category("key", buckets=7)}
    sources = ARRAYS | words, on_device(ARRAYS) | words
    for host, device in (sources, [gs.split(source, [0.7, 0.3])[0] for source in sources]):
        expected = epoch(host, "cpu", columns=columns)
        assert epoch(device, gpu, columns=columns, engine=engine) == epoch(device, "cpu", columns=columns) == expected


def test_a_small_memory_limit_takes_them_a_part_at_a_time(gpu):
    host, device = (gs.split(source, [0.5, 0.5])[1] for source in (ARRAYS, on_device(ARRAYS)))
    with gs.Loader(device, 4, device=gpu, engine=gs.Buckets(memory_limit=10_000)) as loader:
        assert data.exact(list(loader)) == data.exact(list(gs.Loader(host, 4, device="cpu")))


def test_strided_arrays_are_read_as_they_are_meant(gpu):
    (matrix,) = on_device({"m": ARRAYS["vector"]}).values()
    views = [{"column": m[::2, 1], "some": m[::2, 2:4]} for m in (ARRAYS["vector"], matrix)]
    assert epoch(views[1], gpu) == epoch(views[0], "cpu")


def test_cuda_tensors_are_taken_too(gpu):
    if not torch.cuda.is_available():
        pytest.skip("the simulation's tensors are on the host")
    tensors = {name: torch.tensor(array, device="cuda") for name, array in ARRAYS.items()}
    tensors["vector"].requires_grad_()
    assert epoch(tensors, gpu) == epoch(ARRAYS, "cpu")


def test_another_process_gets_the_rows_themselves(gpu):
    scan = open_source(gs.split(on_device(ARRAYS), [0.5, 0.5])[0], None, Device.choose(gpu).open_if_settled)
    types = {name: scan.type_of(name) for name in ("image", "_row")}
    for fragment in scan.fragments:
        here, there = (
            [pa.table(piece) for piece in one.read(types)] for one in (fragment, pickle.loads(pickle.dumps(fragment)))
        )
        assert pa.concat_tables(here) == pa.concat_tables(there)


def test_columns_on_two_gpus_are_refused_and_one_other_gpu_goes_through_the_host():
    with simulation.installed(gpus=2):
        first, second = (on_device(ARRAYS, f"cuda:{gpu}") for gpu in range(2))
        with pytest.raises(ValueError, match=r"on cuda:0 and cuda:1. Move them to one GPU"):
            gs.Loader({"key": first["key"], "flag": second["flag"]}, 1)
        assert epoch(second, "cuda:0") == epoch(second, "cuda:1") == epoch(ARRAYS, "cpu")


def test_an_array_on_a_gpu_needs_cupy(machine, monkeypatch):
    arrays = on_device(ARRAYS)
    monkeypatch.setattr(libraries, "problem_with", lambda name: "cupy is not installed")
    with pytest.raises(RuntimeError, match=r"'key' is on a GPU, but cupy is not installed. Run pip"):
        gs.Loader(arrays, 1, device="cpu")


def test_a_cudf_frame_gives_the_batches_of_its_table(gpu, engine):
    table = data.mixed_table(ROWS).append_column("cents", pa.array([decimal.Decimal("-1.25")] * ROWS))
    table = table.append_column("wait", pa.array(range(ROWS), pa.duration("ms")))
    frame, columns = cudf_frame(table), data.mixed_columns() | {"cents": "cents", "wait": "wait"}
    expected = epoch(table, "cpu", columns=columns)
    assert epoch(frame, gpu, columns=columns, engine=engine) == epoch(frame, "cpu", columns=columns) == expected
    assert epoch({name: frame[name] for name in frame}, gpu, columns=columns) == expected
    assert "Columns are packed where they lie." in gs.Loader(frame, 1, columns=columns, device=gpu).explain()


def test_cudfs_own_frames_come_back_with_their_categories_structs_zones_and_index(gpu):
    table = pa.table({
        "key": range(9),
        "kind": pa.array(list("abcabcabc")).dictionary_encode(),
        "zoned": pa.array(range(9), pa.timestamp("us", "Asia/Tokyo")),
        "struct": [{"a": key} for key in range(9)],
    })  # fmt: skip
    (frame,) = gs.ShufflingDataset(table, 1, 1, 9, 0, device=gpu)
    with gs.ShufflingDataset(frame, 1, 1, 9, 0, device="cpu") as again:
        (found,) = again
    assert found.sort_values("key", ignore_index=True).astype(object).equals(table.to_pandas().astype(object))
    assert gs.Loader(frame[["kind"]], 9, device=gpu).num_rows == 9
    indexed = frame[["zoned"]]
    indexed.index = pytest.importorskip("cudf").Index(frame["key"])
    assert sorted(data.columns(gs.Loader(indexed, 9, device=gpu))["key"]) == list(range(9))
