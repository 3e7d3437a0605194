import datetime
import decimal
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpu_shuffle.common import host
from tests.support import data

AWKWARD = pa.table(
    {
        'say "é"\\\n': [1, 2, 3, 4],
        "gappy": [1, None, -3, 4],
        "float": [0.5, math.nan, math.inf, None],
        "half": pa.array([1, 2, 3, 4], pa.float16()),
        "flag": [True, None, False, True],
        "id": pa.array([2**64 - 1, 0, 1, 2], pa.uint64()),
        "price": [decimal.Decimal("1.50"), None, decimal.Decimal("-2.25"), decimal.Decimal("0")],
        "day": [datetime.date(2020, 1, day) for day in (4, 3, 2, 1)],
        "took": pa.array([4, 3, 2, 1], pa.duration("s")),
        "label": ["a", "b", "a", "a"],
        "prose": ["one", "two", "three", None],
        "tags": [["x"], ["x", "y"], [], ["y"]],
        "vector": [[1.0, 2.0], None, [3.0, 4.0], [5.0, 6.0]],
        "ragged": [[1], [2, None], None, []],
        "deep": [[[1]], [[1, 2]], [[1], [2]], []],
        "point": [{"x": 1, "tag": {"n": 2}}, None, {"x": 3, "tag": None}, {"x": 4, "tag": {"n": 5}}],
        "events": [[{"at": 1}]] * 4,
        "nothing": pa.nulls(4),
    }
)


def pasted(text):
    """Runs the code at the end of the output, and gives one pass of its loader."""
    names = {}
    exec(text[text.index("import gpu_shuffle") :], names)
    with names["loader"] as loader:
        return data.columns(loader)


def test_the_printed_code_loads_every_column_that_can_be_loaded(command, tmp_path):
    code, out, _ = command("inspect", data.write(tmp_path / "it's here", AWKWARD, files=2))
    loaded = pasted(out)
    assert code == 0
    assert {*AWKWARD.column_names} - {*loaded} <= {"deep", "events", "point", "nothing"}
    assert '# "deep" is left out' in out
    assert loaded["events.at"] == [[1]] * 4
    assert sorted(loaded["point.tag.n"]) == [0, 0, 2, 5]
    assert sorted(loaded["gappy"]) == [-3, 0, 1, 4]
    assert sorted(loaded["label"]) == [1, 1, 1, 2]
    assert sorted(loaded["ragged"]) == [[], [], [1], [2, 0]]
    assert set(loaded["prose"]) == {"one", "two", "three", None}


def test_ranges_and_nulls_are_those_of_the_rows_of_all_files(result, tmp_path):
    found = result("inspect", data.write(tmp_path, AWKWARD, files=2, row_group_size=1, write_statistics=False))
    columns = {column["name"]: column for column in found["columns"]}
    assert (found["rows"], found["rows_read"], found["files"], found["row_groups"]) == (4, 4, 2, 4)
    for name, figures in {
        "gappy": {"type": "int64", "nulls": 1, "min": -3, "max": 4},
        "float": {"nulls": 1, "nans": 1, "min": 0.5, "max": "inf"},
        "id": {"max": 2**64 - 1},
        "price": {"min": "-2.25", "max": "1.50"},
        "day": {"min": "2020-01-01", "max": "2020-01-04"},
        "label": {"type": "string", "distinct": 2},
        "ragged": {"nulls": 1, "null_items": 1, "lengths": [0, 2], "min": 1, "max": 2},
    }.items():
        assert {key: columns[name][key] for key in figures} == figures


def test_the_packed_size_is_what_the_loader_holds_and_decides_the_engine(result, tmp_path, monkeypatch):
    source = data.write(tmp_path, {"a": np.arange(10_000), "b": np.arange(10_000) % 7})
    found = result("inspect", source, "--device", "cpu")
    assert found["packed_bytes"] == result("bench", source, "--device", "cpu")["bytes_held"] < found["decoded_bytes"]
    assert found["engine"] == "Resident"
    monkeypatch.setattr(host, "memory", lambda ranks=1: host.Memory(100_000, 100_000))
    assert result("inspect", source, "--device", "cpu")["engine"] == "Buckets"


def test_code_from_the_first_rows_allows_for_nulls_in_later_ones(command, tmp_path):
    source = data.write(tmp_path, {"a": [*range(99), None]}, row_group_size=10)
    _, out, _ = command("inspect", source, "--max-rows", "10")
    assert "of the first 10 rows" in out
    assert len(pasted(out)["a"]) == 100


def test_a_column_on_which_files_disagree_is_named_and_left_out(command, tmp_path):
    pq.write_table(pa.table({"a": [1], "b": [2]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"a": [3], "b": ["x"]}), tmp_path / "1.parquet")
    _, out, _ = command("inspect", tmp_path / "0.parquet", tmp_path / "1.parquet")
    assert "differs between files" in out
    assert list(pasted(out)) == ["a"]


def test_the_code_runs_for_the_files_of_other_writers(command, shared):
    spark = [path for path in (shared / "spark").iterdir() if path.name != "all_empty"]
    for path in [*spark, *(shared / "writers").iterdir(), shared / "flights2k.csv"]:
        code, out, err = command("inspect", path)
        assert code == 0, err
        assert len({len(rows) for rows in pasted(out).values()}) == 1


@pytest.mark.parametrize("columns", [["label"], ["point.x", "_row"]])
def test_columns_can_be_chosen(result, tmp_path, columns):
    assert list(pasted(result("inspect", data.write(tmp_path, AWKWARD), "--columns", *columns)["code"])) == columns
