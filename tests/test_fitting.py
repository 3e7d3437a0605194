import math
import statistics
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from gpu_shuffle.backends.cpu import counts
from gpu_shuffle.sources.parquet.row_groups import RowGroup
from gpu_shuffle.sources.text.counting import CsvFile
from tests.support import data, events
from tests.support.events import gappy


def categories(rng, rows):
    skewed = (5000 ** rng.random(rows)).astype(int)
    return pa.table(
        {
            "small": gappy(rng, skewed % 256 - 128, pa.int64()).cast(pa.int8()),
            "unsigned": -skewed.astype(np.uint64) >> (skewed % 2).astype(np.uint64),
            "flag": gappy(rng, skewed % 3 == 0),
            "short": gappy(rng, [f"{n:x}é"[: n % 7] for n in skewed]),
            "long": [f"a prefix that all of them share {'x' * (n % 90)}{n}" for n in skewed],
            "bytes": gappy(rng, [bytes([n % 3, 255, 0][: n % 4]) for n in skewed]),
            "lists": gappy(rng, [[int(n), None, 5][: n % 4] for n in skewed], pa.list_(pa.int64())),
        }
    )


@pytest.mark.parametrize(("seed", "min_count", "max_size"), [(0, 1, None), (1, 3, None), (2, 1, 40), (3, 2, 1)])
def test_vocabularies_are_duckdbs(tmp_path, device, seed, min_count, max_size):
    table = categories(np.random.default_rng(seed), 6000)
    source, options = data.write(tmp_path, table, seed + 1, 2500), {"min_count": min_count, "max_size": max_size}
    found = gs.vocabulary(source, table.column_names, counts=True, **options)
    for name in table.column_names:
        values = f'select {"unnest" * (name == "lists")}("{name}") as v from t'
        query = f"select v, count(*) as n from ({values}) where v is not null group by v having n >= {min_count}"
        expected = events.sql(f"{query} order by n desc, v", t=table)[:max_size].to_pydict()
        assert list(found[name].items()) == list(zip(expected["v"], expected["n"], strict=True))
    assert gs.vocabulary(source, "short", **options) == list(found["short"])


def test_many_columns_take_one_pass(tmp_path, monkeypatch):
    source, reads, read = data.write(tmp_path, {"a": [1, 2], "b": [3, 3]}), [], RowGroup.read_stored
    monkeypatch.setattr(RowGroup, "read_stored", lambda *given: reads.append(given[1]) or read(*given))
    assert gs.vocabulary(source, ("a", "b", "a")) == {"a": [1, 2], "b": [3]}
    assert list(gs.statistics(source, ["a", "b"])) == ["a", "b"]
    assert reads == [["a", "b"]] * 2


@pytest.mark.parametrize(
    ("files", "passes"),
    [
        (["id,word,flag\n7,b,true\n+7,,TRUE\n,a,false\n 8,b,\n"], 0),
        (["id,word,flag\n7,b,true\n", "id,word,flag\n", "flag;id\nfalse;7\n\ntrue;9\n"], 0),
        (['id\tword\tflag\n7\t"b\ttrue\n8\t"a" b\tfalse\n'], 1),  # Counted twice, to tell what its quotes are.
    ],
)
def test_a_csv_is_counted_in_the_pass_that_opens_it(tmp_path, monkeypatch, files, passes):
    for number, text in enumerate(files):
        (tmp_path / f"{number}.csv").write_text(text)
    names, opened, reads, cells = ["id", "word", "flag"], gs.Csv(tmp_path), [], CsvFile.cells
    opened.open()
    expected = {name: list(one.items()) for name, one in gs.vocabulary(opened, names, counts=True).items()}
    monkeypatch.setattr(CsvFile, "cells", lambda *given: reads.append(1) or cells(*given))
    monkeypatch.setattr("gpu_shuffle.fitting.default_gpu", lambda: None)
    found = {name: list(one.items()) for name, one in gs.vocabulary(tmp_path, names, counts=True).items()}
    assert (found, len(reads), found["id"][0][0]) == (expected, passes, 7)


def test_the_host_tells_apart_strings_that_share_a_hash(monkeypatch):
    monkeypatch.setattr(counts, "hash_items", lambda items: np.zeros(items.size, np.uint64))
    words = ["abcdefghi", "abcdefghj", "", "Abcdefghi", "abcdefghj", "abcdefgh"]
    assert gs.vocabulary({"w": words}, "w", counts=True) == {word: words.count(word) for word in words}


def test_words_are_counted_and_then_encoded(device):
    table = {"text": ["b a  b", None, "", "c b a"]}
    found = gs.vocabulary(table, "text", tokenizer=str.split, counts=True, min_count=2)
    assert list(found.items()) == [("b", 3), ("a", 2)]
    spec = gs.Category("text", vocabulary=found, tokenizer=lambda text: iter(text.split()))
    assert events.in_order(table, {"x": spec}, device=device)["x"] == [[1, 2, 1], [], [], [0, 1, 2]]


def test_a_column_with_no_values_has_an_empty_vocabulary(device):
    table = {"a": pa.nulls(2, pa.string()), "b": pa.array([[], None], pa.list_(pa.int8()))}
    assert gs.vocabulary(table, ["a", "b"]) == {"a": [], "b": []}


@pytest.mark.parametrize("seed", range(4))
def test_statistics_are_duckdbs(tmp_path, device, seed):
    rng, rows = np.random.default_rng(seed), 10 ** (seed + 1)
    floats = np.where(rng.random(rows) < 0.1, np.nan, rng.standard_normal(rows) * 10.0 ** rng.integers(-9, 9))
    table = pa.table(
        {
            "single": gappy(rng, floats.astype(np.float32)),
            "double": floats,
            "small": gappy(rng, rng.integers(-128, 128, rows).astype(np.int8)),
            "wide": rng.integers(-(2**63), 2**63 - 1, rows),
            "unsigned": rng.integers(0, 2**64 - 1, rows, np.uint64),
            "flag": gappy(rng, rng.random(rows) < 0.3),
            "cents": gappy(rng, [Decimal(int(n)) / 100 for n in rng.integers(0, 999, rows)]),
            "time": gappy(rng, rng.integers(0, 2**40, rows), pa.timestamp("ms")),
            "lists": gappy(rng, [[1.5, None, n][: int(n)] for n in 4 * rng.random(rows)], pa.list_(pa.float64())),
        }
    )
    found = gs.statistics(data.write(tmp_path, table, seed + 1, 1 + rows // 7), table.column_names)
    values = {"flag": "flag::int", "cents": "cents::double", "time": "epoch_us(time)", "lists": "unnest(lists)"}
    for name in table.column_names:
        query = f"""select count(v) as count, count(*) - count(given) as nulls, min(v) as min, max(v) as max,
            avg(v) as mean, stddev_pop(v) as std
            from (select given, if(isnan(given), null, given) as v
                  from (select {values.get(name, f'"{name}"')} as given from t))"""
        (expected,) = events.sql(query, t=table).to_pylist()
        assert found[name] == expected | {key: pytest.approx(expected[key], rel=1e-9) for key in ("mean", "std")}


@pytest.mark.parametrize(
    "values",
    [[2**62 + 1, 2**62 + 2, 2**62 + 6], [1e9 + 0.25, 1e9, 1e9 + 1], [1e308, -1e308, 1e308], [5e-324, 0, 1e-320]],
)
def test_statistics_lose_no_digits_to_large_or_small_values(tmp_path, device, values):
    for size in (1, 3):
        found = gs.statistics(data.write(tmp_path, {"x": values}, row_group_size=size), "x")["x"]
        assert found["mean"] == pytest.approx(statistics.mean(values), rel=1e-14, abs=0)
        assert found["std"] == pytest.approx(statistics.pstdev(values), rel=1e-14, abs=0)


def test_statistics_of_nothing_and_of_infinities(device):
    found = gs.statistics(
        {"none": [None, math.nan], "up": [1, math.inf], "both": [math.inf, -math.inf]}, ["none", "up", "both"]
    )
    assert found["none"] == {"count": 0, "nulls": 1, "min": None, "max": None, "mean": None, "std": None}
    assert str([[found[name][key] for key in ("mean", "std")] for name in ("up", "both")]) == "[[inf, nan], [nan, nan]]"


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda rows: gs.statistics(rows, ["word"]), r"Count its values with vocabulary\(counts=True\)"),
        (lambda rows: gs.statistics(rows, ["at"]), "Name its fields, such as 'at.x'"),
        (lambda rows: gs.statistics(rows, []), "columns is empty"),
        (lambda rows: gs.statistics(rows, None), "columns must be a column's name"),
        (lambda rows: gs.vocabulary(rows, ["word", "words"]), "Did you mean 'word'"),
        (lambda rows: gs.vocabulary(rows, "word", counts="yes"), "counts must be True or False"),
        (lambda rows: gs.vocabulary(rows, "at.x", tokenizer=str.split), "Leave the tokenizer out"),
    ],
)
def test_mistakes_name_their_remedy(fit, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit({"word": ["a"], "at": [{"x": 1}]})
