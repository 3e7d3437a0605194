"""Dask DataFrames as sources, with and without a cluster."""

import gc

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from gpu_shuffle.sources.frames import in_memory
from gpu_shuffle.sources.frames.dask_frames import DaskSlice
from gpu_shuffle.storage import loading
from tests.engines.cluster import cases, support
from tests.engines.cluster.test_launch import count_rows
from tests.support import data

slow = pytest.mark.slow


def mixed_frame(rows=600):
    """An Arrow-backed frame, and the same rows as a table."""
    table = data.mixed_table(rows)
    return dd.from_pandas(table.to_pandas(types_mapper=pd.ArrowDtype), 5), table


def wide_frame():
    return dd.from_map(lambda _: pd.DataFrame(support.wide_table(25_000)), range(4))


def test_a_local_frame_equals_its_table(engine):
    frame, table = mixed_frame()
    columns = data.mixed_columns()
    assert cases.epochs(frame, engine, columns=columns) == cases.epochs(table, engine, columns=columns)


def test_empty_partitions_indexes_and_drifting_types():
    parts = [
        pd.DataFrame({"x": [1, 2]}, index=pd.Index([10, 11], name="id")),
        pd.DataFrame({"x": pd.Series([], dtype=object)}),
        pd.DataFrame({"x": np.array([3], np.int8)}, index=pd.Index([12], name="id")),
    ]
    with gs.Loader(dd.from_map(lambda i: parts[i], range(3)), 9, order=gs.Sequential(), device="cpu") as loader:
        assert data.columns(loader) == {"x": [1, 2, 3], "id": [10, 11, 12]}


def test_a_frame_is_computed_once():
    frame = dd.from_map(lambda _: pd.DataFrame({"x": np.random.default_rng().random(9)}), range(3), meta={"x": float})
    train, validation = gs.split(frame, [0.5, 0.5])
    assert cases.epochs(train, gs.Resident()) == cases.epochs(train, gs.Buckets()) != cases.epochs(validation, None)


def test_the_cache_tells_frames_by_their_contents(tmp_path):
    for values in ([1, 2], [1, 3], [1, 2]):
        frame = dd.from_pandas(pd.DataFrame({"x": values}), 2)
        with gs.Loader(frame, 9, order=gs.Sequential(), device="cpu", cache_dir=tmp_path) as loader:
            assert data.columns(loader) == {"x": values}


def test_python_objects_have_the_type_of_their_whole_partition(monkeypatch):
    monkeypatch.setattr(in_memory, "_FRAGMENT_BYTES", 1)  # A slice for each row.
    partition = pd.DataFrame({"point": [{"x": 1}, None, {"y": 2.5}], "n": pd.Series([1, None, 2.5], dtype=object)})
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_map(lambda _: partition, [0], meta=partition[:0])
    columns = {name: gs.Column(name, fill=-1) for name in ("point.x", "point.y", "n")}
    with gs.Loader(frame, 9, columns=columns, order=gs.Sequential(), device="cpu") as loader:
        assert data.columns(loader) == {"point.x": [1, -1, -1], "point.y": [-1, -1, 2.5], "n": [1, -1, 2.5]}


def test_a_later_partition_with_no_arrow_type_is_refused():
    parts = [pd.DataFrame({"x": pd.Series(values, dtype=object)}) for values in ([1.5] * 1000, [2.5, "oops", 3.5])]
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_map(lambda i: parts[i], range(2), meta=parts[0][:0])
    with pytest.raises(ValueError, match="has no Arrow type"), gs.Loader(frame, 9, device="cpu") as loader:
        list(loader)


def test_only_the_selected_columns_are_converted_and_no_arrow_is_kept(monkeypatch):
    frame, converted, array = wide_frame(), set(), pa.array
    gc.collect()
    before = pa.total_allocated_bytes()
    loader = gs.Loader(frame.assign(flag=frame["x0"] > 0.5), 1000, columns=["key", "x3"], device="cpu")
    assert pa.total_allocated_bytes() - before < 5000  # The flags alone would take 12,500.
    monkeypatch.setattr(pa, "array", lambda values, *a, **k: converted.add(values.name) or array(values, *a, **k))
    with loader:
        assert len(data.columns(loader)["key"]) == 100_000
    assert converted == {"key", "x3"}


def test_what_cannot_be_read_is_refused():
    frame = dd.from_pandas(pd.DataFrame({"x": [1, 2], "odd": [1j, 2j]}), 2)
    with pytest.raises(TypeError, match="to_frame"):
        gs.Loader(frame["x"], 2)
    with pytest.raises(ValueError, match="no rows in the Dask DataFrame"):
        gs.Loader(frame[frame["x"] > 5], 2)
    with pytest.raises(ValueError, match="'odd'"):
        gs.Loader(frame, 2)
    with gs.Loader(frame, 2, columns=["x"]) as loader:
        assert loader.num_rows == 2


@slow
def test_a_frame_on_the_cluster_works_with_every_engine(client, monkeypatch):
    monkeypatch.setattr(loading, "_CPU_PIECE_BYTES", 1)  # Several pieces to a partition.
    monkeypatch.setattr(loading, "_MIN_PIECE_BYTES", 8 << 10)
    frame, table = mixed_frame()
    options = {"columns": data.mixed_columns(), "order": gs.Stratified("small")}
    with client.as_current():
        found = [cases.epochs(frame, engine, **options) for engine in (gs.Cluster(), gs.Resident(), gs.Buckets())]
    assert found == [cases.epochs(table, gs.Resident(), **options)] * 3


def _never_fetched(*_):
    raise AssertionError("A partition was read from another worker.")


@slow
@pytest.mark.parametrize("room", [0, 10**9])
def test_partitions_are_packed_where_they_lie(client, room):
    table, (one, other) = data.mixed_table(700), sorted(client.nthreads())
    parts = [table[first : first + 100].to_pandas(types_mapper=pd.ArrowDtype) for first in range(0, 700, 100)]
    homes = [one, other, other, one, other, other, other]
    held = [client.scatter(part, [worker], hash=False) for part, worker in zip(parts, homes, strict=True)]
    with (
        client.as_current(),
        dask.config.set({"dataframe.convert-string": False}),
        support.with_room(client, on_host=room),
        support.patched(client, f"{DaskSlice.__module__}.DaskSlice._fetch", _never_fetched),
    ):
        frame = dd.from_delayed(held, meta=parts[0][:0], verify_meta=False)
        columns = {key: spec for key, spec in data.mixed_columns().items() if key not in ("vector", "dense")}
        for order in (gs.Shuffle(), gs.Stratified("small"), gs.ByLength("padded")):
            for part in (lambda source: source, lambda source: gs.split(source, [0.6, 0.4])[0]):
                options = {"columns": columns, "order": order, "rank": 1, "world_size": 2}
                found = cases.epochs(part(frame), gs.Cluster(num_reducers=3), **options)
                assert found == cases.epochs(part(table), gs.Resident(), **options)
        with gs.Loader(frame, 100, columns=["key"], engine=gs.Cluster(), device="cpu") as loader:
            next(iter(loader))
            support.wait_until(lambda: sorted(support.shard_bytes(client)) == [8 * 200, 8 * 500])


@slow
def test_closing_frees_the_frame_but_not_under_a_split(client):
    frame = dd.from_pandas(pd.DataFrame({"key": np.arange(100)}), 4)
    with client.as_current():
        with gs.Loader(frame, 10, engine=gs.Cluster(), device="cpu") as loader:
            assert len(data.batches(loader)) == 10
        support.wait_until_empty(client)
        keys = []
        for source in gs.split(frame, [0.5, 0.5]):
            with gs.Loader(source, 10, engine=gs.Cluster(), device="cpu") as part:
                keys += data.columns(part)["key"]
    assert sorted(keys) == list(range(100))


@slow
@pytest.mark.parametrize("persisted", [False, True])
def test_etl_output_trains_without_passing_through_the_client(client, persisted):
    gs.launch(client, int)
    with client.as_current():
        frame = wide_frame()
        frame = frame[frame["key"] % 5 > 0].shuffle("key", shuffle_method="tasks")
        frame = client.persist(frame) if persisted else frame
    with support.counting_traffic(client) as received:
        assert gs.launch(client, count_rows, frame) == [120_000, 120_000]
    assert 0 < sum(received.values()) < 8e6  # The rows are 21 MB.


@slow
def test_an_outside_trainer_receives_only_its_own_rows(client):
    with client.as_current(), support.counting_traffic(client) as received:
        engine = gs.Cluster(max_concurrent_epochs=1)
        with gs.Loader(wide_frame(), 1000, rank=0, world_size=10, engine=engine, device="cpu") as loader:
            assert len(data.columns(loader)["key"]) == 10_000
    assert 2.6e6 < received["client"] < 6e6  # Of 26 MB.


@slow
def test_a_frame_computed_off_the_cluster_is_refused(client):
    frame = dd.from_pandas(pa.table({"x": [1, 2]}).to_pandas(), 2)
    loader = gs.Loader(frame, 2, engine=gs.Cluster(client.scheduler.address), device="cpu")
    with loader, pytest.raises(ValueError, match=r"Make a distributed\.Client"):
        next(iter(loader))
