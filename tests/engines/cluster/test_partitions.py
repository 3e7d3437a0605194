"""Partitions as pandas and as cuDF frames, packed in this process. `make gpu-check` runs these on a real GPU."""

import datetime
import decimal
import importlib.util
from dataclasses import dataclass, replace

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from gpu_shuffle.backends.choice import Device
from gpu_shuffle.engines.cluster.worker import collection
from gpu_shuffle.rows import to_arrow
from gpu_shuffle.sources.fragments import DecodeRequest
from gpu_shuffle.sources.frames.in_memory import library_of
from gpu_shuffle.sources.opening import open_source
from tests import simulation
from tests.engines.cluster import cases
from tests.support import data
from tests.support.devices import cudf_frame

needs_rapids = pytest.mark.skipif(not importlib.util.find_spec("dask_cudf"), reason="`make test-rapids` runs it")


@dataclass(frozen=True)
class AsWorkersGetIt(gs.Source):
    source: object
    names: list
    device: str

    def open(self, cache_dir=None):
        scan = open_source(self.source)
        types, backend = {name: scan.type_of(name) for name in self.names}, Device.choose(self.device).open(1)
        return replace(scan, fragments=collection.as_partitions(scan.fragments, types, backend))


@pytest.fixture
def libraries(monkeypatch):
    """Of the partitions that are computed."""
    found, get = [], dask.core.get

    def recorded(graph, keys):
        frames = get(graph, keys)
        found.extend(map(library_of, frames))
        return frames

    monkeypatch.setattr(dask.core, "get", recorded)
    return found


def library_for(device):
    return "cudf" if device == "cuda" and simulation.HAS_RAPIDS else "pandas"


def awkward_table(rows=60):
    """Types that a pandas or cuDF frame would change."""
    rng, gaps = np.random.default_rng(0), np.arange(rows) % 7 == 3
    halves = rng.integers(0, 2**16, 2 * rows).astype(np.uint16).view(np.float16)
    return pa.table(
        {
            "half": pa.array(halves[:rows], mask=gaps),
            "halves": pa.FixedSizeListArray.from_arrays(pa.array(halves), 2),
            "nan": pa.array(np.where(np.arange(rows) % 2, np.nan, -0.0), mask=gaps),
            "big": pa.array(2**64 - 1 - np.arange(rows, dtype=np.uint64), mask=gaps),
            "flag": pa.array(np.arange(rows) % 3 == 0, mask=gaps),
            "day": pa.array([datetime.date(9999, 12, 31) - datetime.timedelta(n) for n in range(rows)], mask=gaps),
            "time": pa.array(np.arange(rows, dtype=np.int32), pa.time32("ms")),
            "zoned": pa.array(np.arange(rows), pa.timestamp("us", "Asia/Tokyo"), mask=gaps),
            "money": pa.array([decimal.Decimal(n - 9) / 4 for n in range(rows)], pa.decimal128(30, 2), mask=gaps),
            "word": pa.array([f"é{n}" * (n % 3) for n in range(rows)], mask=gaps),
            "bytes": pa.array([bytes([255, n]) for n in range(rows)], mask=gaps),
            "point": pa.array([{"x": n, "tags": ["a"] * (n % 3)} for n in range(rows)], mask=gaps),
            "nested": pa.array([[[n] * (n % 2), None] for n in range(rows)], mask=gaps),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(rng.random((rows, 2, 3))),
        }
    )


def decoded(scan, names, device):
    """Each column as bytes that differ if any type or bit does."""
    backend = Device.choose(device).open(1)
    request, pieces = DecodeRequest.of(backend, {name: scan.type_of(name) for name in names}), []
    for piece in scan.pieces(request):
        with backend.background():
            vectors = {one.column: vector.map(backend.download) for one, vector in piece.vectors().items()}
        pieces.append(pa.table({name: to_arrow(vectors[name], request.types[name]) for name in names}))
    table = pa.concat_tables(pieces)
    halves = table["half"].combine_chunks().view(pa.uint16()).to_pylist() if "half" in names else None
    return table.schema, halves, repr(table.to_pydict())


@pytest.mark.parametrize("too_wide", [False, True])
def test_types_that_a_frame_would_lose_keep_their_bits(device, tmp_path, libraries, too_wide):
    table = awkward_table()
    if too_wide:  # For cuDF.
        table = table.append_column("huge", pa.array([decimal.Decimal(10**50)] * len(table), pa.decimal256(60)))
    source, names = data.write(tmp_path, table, files=2, row_group_size=20), [*table.column_names, "_row"]
    found = decoded(AsWorkersGetIt(source, names, device).open(), names, device)
    assert found == decoded(open_source(source), names, "cpu")
    assert set(libraries) == {"pandas" if too_wide else library_for(device)}


@pytest.mark.parametrize("kind", ["whole", "filtered", "split", "unlike"])
def test_files_give_the_same_batches_as_partitions(device, tmp_path, libraries, kind):
    table = data.mixed_table(600)
    source = data.write(tmp_path, table, files=3, row_group_size=50)
    if kind == "filtered":  # It leaves out whole row groups too.
        source = gs.Parquet(source, filters=[[("key", "<", 120)], [("key", ">", 310), ("small", ">", 0)]])
    elif kind == "split":
        source = gs.split(source, [0.3, 0.7])[0]
    elif kind == "unlike":  # A partition then comes from several decoders.
        other = table.drop_columns("word").set_column(1, "small", table["small"].cast(pa.int16()))
        pa.parquet.write_table(other, tmp_path / "part-1.parquet")
    options = {"columns": data.mixed_columns(), "count": 1}
    found = cases.epochs(AsWorkersGetIt(source, table.column_names, device), gs.Resident(), device=device, **options)
    assert found == cases.epochs(source, gs.Resident(), **options)
    assert set(libraries) == {library_for(device)}


def test_a_row_group_too_large_for_a_frame_is_decoded_in_pieces(device, tmp_path, monkeypatch, libraries):
    monkeypatch.setattr(collection, "_MAX_PARTITION_BYTES", 100)
    source, options = gs.split(data.keys(tmp_path, 500), [0.5, 0.5])[1], {"columns": ["key", "_row"], "count": 1}
    found = cases.epochs(AsWorkersGetIt(source, ["key"], device), gs.Resident(), device=device, **options)
    assert (found, libraries) == (cases.epochs(source, gs.Resident(), **options), [])


def test_the_same_files_read_in_two_ways_are_two_collections(tmp_path):
    (tmp_path / "a.csv").write_text("1,2\n")
    backend, types, frames = Device.choose("cpu").open(1), {"a": pa.int64()}, []
    for names in (["a", "b"], ["b", "a"]):
        runs = list(collection._runs(open_source(gs.Csv(tmp_path, names=names)).fragments, types, on_gpu=False))
        frames.append(collection.collection_of(runs, types, backend))
    assert frames[0].expr is not frames[1].expr


@needs_rapids
def test_more_items_than_cudf_holds_go_in_a_pandas_frame(gpu, tmp_path, monkeypatch, libraries):
    monkeypatch.setattr("gpu_shuffle.backends.cuda.frames.MAX_OFFSET", 20)
    source = data.write(tmp_path, {"word": ["a long word"] * 3})
    found = cases.epochs(AsWorkersGetIt(source, ["word"], gpu), gs.Resident(), device=gpu)
    assert (found, libraries) == (cases.epochs(source, gs.Resident()), ["pandas"])


def test_the_collection_is_dask_cudfs_on_a_gpu(device, tmp_path):
    scan, backend = open_source(data.keys(tmp_path, 100, files=3)), Device.choose(device).open(1)
    types = {"key": pa.int64()}
    frame = collection.collection_of(list(collection._runs(scan.fragments, types, on_gpu=False)), types, backend)
    assert (library_of(frame), frame.npartitions) == ("dask_cudf" if library_for(device) == "cudf" else "dask", 3)


# A user's own frame


def of_partitions(frames):
    """A dask-cudf graph that computes anything needs a driver, so cuDF's frames go in a plain one."""
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_map(lambda number: frames[number](), range(len(frames)), meta=pd.DataFrame({"key": [0]})[:0])


@pytest.fixture
def in_this_thread():
    with dask.config.set(scheduler="sync"):
        yield


@needs_rapids
@pytest.mark.usefixtures("in_this_thread")
def test_cudf_partitions_give_their_tables_batches(gpu):
    table = data.mixed_table(300).drop_columns("vector")
    parts = [table[:100], table[100:200].drop_columns("word"), table[200:].set_column(1, "small", [[300] * 100])]
    frame = of_partitions([lambda part=part: cudf_frame(part) for part in parts])
    whole = pa.concat_tables(parts, promote_options="permissive")
    columns = {key: spec for key, spec in data.mixed_columns().items() if key not in ("vector", "dense")}
    for device in (gpu, "cpu"):
        for options in ({"columns": columns, "order": gs.Stratified("word")}, {"columns": ["word"]}):
            found = cases.epochs(gs.split(frame, [0.8, 0.2])[0], gs.Resident(), 1, device=device, **options)
            assert found == cases.epochs(gs.split(whole, [0.8, 0.2])[0], gs.Resident(), 1, **options)
    assert gs.vocabulary(frame, "tokens") == gs.vocabulary(whole, "tokens")


@needs_rapids
@pytest.mark.usefixtures("in_this_thread")
def test_no_column_of_a_cudf_partition_comes_to_the_host(machine, monkeypatch):
    import cudf

    table = data.mixed_table(20_000).select(["key", "small", "gappy", "flag", "tokens", "word"])
    frame = of_partitions([lambda: cudf_frame(table)] * 2)
    for kind in (cudf.DataFrame, cudf.Series):
        monkeypatch.setattr(kind, "to_arrow", lambda _: pytest.fail("It was downloaded."))
    columns = {"key": "key", "gappy": gs.Column("gappy", fill=0), "tokens": gs.Ragged("tokens")}
    with gs.Loader(frame, 10_000, columns=columns, device="cuda") as loader:
        assert sum(len(batch["key"]) for batch in loader) == 40_000
    found = gs.vocabulary(frame, "small", max_size=9)
    assert "Columns are packed where they lie." in loader.explain()
    assert machine.counts["bytes_to_host"] < 5000
    assert machine.counts["bytes_to_device"] < 20_000
    assert found == gs.vocabulary(table, "small", max_size=9)  # This one is copied to the GPU to be counted.


@needs_rapids
@pytest.mark.usefixtures("in_this_thread")
def test_an_index_of_several_levels_is_read_where_it_lies(gpu, monkeypatch):
    import cudf

    def partition():
        flat = cudf_frame(pa.table({"user": [7, 8], "day": [1, 2], "clicks": [30, 40]}))
        index = cudf.MultiIndex._from_data({name: flat._data[name] for name in ("user", "day")})
        return cudf.DataFrame._from_data({"clicks": flat._data["clicks"]}, index)

    monkeypatch.setattr(cudf.DataFrame, "to_arrow", lambda _: pytest.fail("It was downloaded."))
    with gs.Loader(of_partitions([partition]), 2, order=gs.Sequential(), device=gpu) as loader:
        assert data.columns(loader) == {"clicks": [30, 40], "user": [7, 8], "day": [1, 2]}


@needs_rapids
@pytest.mark.usefixtures("in_this_thread")
def test_a_state_whose_partitions_were_hashed_on_the_host_resumes_with_no_warning(gpu):
    table = pa.table({"key": np.arange(10)})
    with gs.Loader(of_partitions([table.to_pandas]), 4, device=gpu) as earlier:
        begun, state = next(iter(earlier))["key"].tolist(), earlier.state_dict()
    with gs.Loader(of_partitions([lambda: cudf_frame(table)]), 4, device=gpu) as loader:
        loader.load_state_dict(state)
        assert sorted(begun + data.columns(loader)["key"]) == list(range(10))


@needs_rapids
@pytest.mark.usefixtures("in_this_thread")
def test_cudf_partitions_are_told_apart_by_their_values_alone(gpu):
    def identity(**changes):
        columns = {"x": [1.5, None], "n": pa.array([1, 2], pa.int8()), "word": ["a", None], **changes}
        return open_source(of_partitions([lambda: cudf_frame(pa.table(columns))])).identity

    others = [{"x": [1.5, 0.0]}, {"x": [None, 1.5]}, {"n": pa.array([1, 3], pa.int8())}, {"word": ["b", None]}]
    assert identity() == identity(x=pa.array(np.array([1.5, 7.0]), mask=np.array([False, True])))
    assert len({identity(), *(identity(**changes) for changes in others)}) == 5
