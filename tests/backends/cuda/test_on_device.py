"""Filters, splits and vocabularies are worked out on the device, and no row comes to the host."""

import datetime
import decimal
import math

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from gpu_shuffle.backends.cuda import counts
from gpu_shuffle.backends.cuda.backend import CudaBackend
from gpu_shuffle.sources.parquet import filters
from tests import simulation
from tests.sources.parquet.files import patch_footer, put
from tests.support import data
from tests.support.devices import cudf_frame

pytest.importorskip("pylibcudf", reason="needs RAPIDS; `make test-rapids` runs it")

KEY = np.arange(60)
GAPS = KEY % 7 == 0
TABLE = pa.table(
    {
        "key": KEY,
        "steps": pa.array(KEY // 10, pa.int8(), mask=GAPS),
        "unsigned": KEY.astype(np.uint64) << 56,
        "float": pa.array(np.where(KEY % 9, KEY // 10 / 10, math.nan).astype(np.float32), mask=GAPS),
        "flag": pa.array(KEY % 3 == 0, mask=GAPS),
        "word": pa.array([f"é{key % 5}" for key in KEY], mask=GAPS),
        "when": pa.array(KEY * 1000, pa.timestamp("ms", "Asia/Tokyo")),
        "day": pa.array(KEY.astype(np.int32), pa.date32()),
        "price": [decimal.Decimal(int(key)) for key in KEY],
        "ids": [[key % 4, None, key] for key in KEY],
    }
)
ORDERED, UNORDERED = ("<", "<=", ">", ">="), ("=", "!=", "in", "not in")


def rows(source, device, **options):
    with gs.Loader(source, 100, columns=["key", "_row"], device=device, **options) as loader:
        return data.columns(loader)


@pytest.fixture
def on_host(monkeypatch):
    """The row groups that pyarrow has filtered."""
    groups, read = [], filters._Search._filter
    monkeypatch.setattr(filters._Search, "_filter", lambda *arguments: groups.append(1) or read(*arguments))
    return groups


@pytest.mark.parametrize(
    ("column", "value", "on_device"),
    [
        ("steps", 2, ORDERED + UNORDERED),
        ("steps", 2.5, ()),
        ("steps", 1000, ()),
        ("unsigned", 2**60, ORDERED + UNORDERED),
        ("float", 0.2, (*ORDERED, "=", "!=")),
        ("float", float(np.float32(0.2)), (*ORDERED, "=", "!=")),
        ("flag", True, ORDERED + UNORDERED),
        ("word", "é3", UNORDERED),
        ("when", "1970-01-01 09:00:20", ORDERED + UNORDERED),
        ("day", datetime.date(1970, 1, 21), ORDERED + UNORDERED),
        ("price", 20, ()),
    ],
    ids=lambda value: "" if isinstance(value, tuple) else str(value),
)
def test_a_filter_keeps_the_rows_that_pyarrow_keeps(tmp_path, gpu, on_host, column, value, on_device):
    folder = data.write(tmp_path, TABLE, files=2, row_group_size=15)
    for operator in ORDERED + UNORDERED:
        for given in [[value], [value, None]] if "in" in operator else [value]:
            source = gs.Parquet(folder, filters=[[(column, operator, given), ("key", "!=", 21)], [("key", "=", 59)]])
            expected = rows(source, "cpu")
            on_host.clear()
            assert rows(source, gpu) == expected, (operator, given)
            assert (not on_host) == (operator in on_device), operator


def test_false_statistics_are_noticed_on_the_device_too(tmp_path, gpu, on_host):
    path = put(tmp_path / "a.parquet", {"key": 1000 + KEY}, row_group_size=20, compression="none")
    for true in (1019, 1059):
        patch_footer(path, true.to_bytes(8, "little"), (true - 15).to_bytes(8, "little"))
    found = rows(gs.Parquet(path, filters=[[("key", "=", 1015)], [("key", "=", 1041)]]), gpu)
    assert (sorted(found["key"]), on_host) == ([1015, 1041], [])


def test_a_split_of_filtered_rows_and_its_cache_are_the_hosts(tmp_path, gpu, engine):
    filtered = gs.Parquet(data.write(tmp_path / "rows", TABLE, row_group_size=13), filters=[("flag", "=", False)])
    for source in (filtered, gs.split(filtered, [0.5, 0.5])[1], gs.split(tmp_path / "rows", [0.1, 0.9])[0]):
        expected = rows(source, "cpu", cache_dir=tmp_path / "cache")
        entries = set((tmp_path / "cache").iterdir())
        assert rows(source, gpu, engine=engine) == rows(source, gpu, cache_dir=tmp_path / "cache") == expected
        assert set((tmp_path / "cache").iterdir()) == entries


def test_rows_are_chosen_on_the_host_while_the_gpu_is_not_settled(tmp_path, on_host):
    with simulation.installed(gpus=2) as machine:
        loader = gs.Loader(gs.Parquet(data.keys(tmp_path, 20), filters=[("key", ">", 4)]), 100, device="cuda")
        assert (loader.num_rows, machine.contexts, on_host) == (15, set(), [1])


@pytest.mark.parametrize("column", ["steps", "unsigned", "flag", "word", "price", "ids"])
def test_a_vocabulary_is_the_hosts(tmp_path, gpu, monkeypatch, column):
    monkeypatch.setattr(counts, "MERGE_AFTER", 3)
    monkeypatch.setattr("gpu_shuffle.sources.parquet.device_decoding._MAX_FILES", 1)
    limits = [{}, {"min_count": 10}, {"max_size": 3}, {"min_count": 99, "max_size": 1}]
    with monkeypatch.context() as on_host:
        on_host.setattr("gpu_shuffle.fitting.default_gpu", lambda: None)
        expected = [gs.vocabulary(TABLE, column, **limit) for limit in limits]
    monkeypatch.delattr("gpu_shuffle.backends.cpu.counts.HashCounter")
    source = data.write(tmp_path, TABLE, files=9)
    assert [gs.vocabulary(source, column, **limit) for limit in limits] == expected


def test_strings_that_share_a_hash_are_counted_on_the_host(tmp_path, gpu, monkeypatch):
    monkeypatch.setattr(CudaBackend, "hash_items", lambda backend, items: backend.xp.zeros(items.size, np.uint64))
    assert gs.vocabulary(data.write(tmp_path, {"word": list("abb")}), "word") == ["b", "a"]


MANY = 200_000


@pytest.fixture(scope="module")
def large():
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 4, MANY)
    return pa.table(
        {
            "key": np.arange(MANY),
            "label": rng.integers(0, 3, MANY),
            "weight": rng.random(MANY),
            "gappy": pa.array(rng.integers(0, 99, MANY), mask=rng.random(MANY) < 0.1),
            "word": pa.array(rng.integers(0, 50, MANY)).cast(pa.string()),
            "cents": pa.array(rng.integers(0, 999, MANY).astype(np.int32)).cast(pa.decimal128(12, 2)),
            "when": pa.array(rng.integers(0, 2**40, MANY), pa.timestamp("ms")),
            "vector": pa.ListArray.from_arrays(np.arange(MANY + 1) * 2, rng.random(2 * MANY, np.float32)),
            "list": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), rng.integers(0, 99, lengths.sum())),
        }
    )


@pytest.fixture(params=["parquet", "cudf"])
def source(request, large, tmp_path, machine):
    return cudf_frame(large) if request.param == "cudf" else data.write(tmp_path, large, files=2, row_group_size=50_000)


def bytes_to_host_a_row(machine, source, columns, **options):
    machine.counts.clear()
    with gs.Loader(source, 1024, columns=columns, device="cuda", engine=gs.Resident(), **options) as loader:
        assert sum(1 for _ in loader) == len(loader)
        assert "on the host" not in loader.explain()
        assert machine.counts["bytes_to_device"] < 20_000 or "order" in options
        return machine.counts["bytes_to_host"] / loader.num_rows


def test_no_kind_of_column_comes_to_the_host(machine, source):
    columns = {
        **{name: name for name in ("key", "weight", "cents", "when", "vector", "_row")},
        "stack": gs.Stack(["gappy", "weight", gs.Category("word", buckets=9)], dtype="bfloat16", fill=0),
        "known": gs.Category("word", vocabulary=["1", "2"]),
        "codes": gs.Category("list", vocabulary=[1, 2]),
        "ragged": gs.Ragged("list", dtype="int32"),
        "padded": gs.Padded("list", max_length=2, multiple_of=4),
    }
    assert bytes_to_host_a_row(machine, source, columns) < 0.1


@pytest.mark.parametrize("by", [None, "key"])
def test_nor_does_a_split(machine, source, by):
    assert bytes_to_host_a_row(machine, gs.split(source, [0.5, 0.5], by=by)[0], ["key"]) < 0.1


def test_nor_a_join(machine, source):
    joined = gs.join(source, {"label": [0, 2], "tags": [[1], [2, 3]]}, on="label")
    assert bytes_to_host_a_row(machine, joined, {"sparse": gs.Jagged(["tags", "gappy", "list"])}) < 0.1


def test_nor_statistics(machine, source):
    machine.counts.clear()
    assert gs.statistics(source, ["key", "gappy", "cents", "vector"])["vector"]["count"] == 2 * MANY
    assert machine.counts["launches"]
    assert machine.counts["bytes_to_host"] < 4000


def test_nor_a_filter(machine, large, tmp_path, on_host):
    conditions = [("label", "in", [0, 2]), ("word", "!=", "7"), ("weight", "<", 0.9)]
    source = gs.Parquet(data.write(tmp_path, large, row_group_size=50_000), filters=conditions)
    assert bytes_to_host_a_row(machine, source, ["key"]) < 0.1
    assert on_host == []


@pytest.mark.parametrize(("column", "max_size"), [("word", None), ("list", None), ("key", 10)])
def test_a_vocabulary_copies_only_its_result(machine, source, large, column, max_size):
    expected = gs.vocabulary(large, column, max_size=max_size)
    machine.counts.clear()
    assert gs.vocabulary(source, column, max_size=max_size) == expected
    assert machine.counts["launches"]
    assert machine.counts["bytes_to_host"] < 4000
