import pickle

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from tests.support import data, events
from tests.support.events import epoch, in_order

LEFT_JOIN = "select log.*, items.* exclude (item) from log left join items using (item) order by n"
COLUMNS = {
    "n": "n",
    "price": gs.Column("price", fill=-1),
    "brand": "brand",
    "vector": gs.Column("vector", fill=0),
    "tags": gs.Ragged("tags"),
    "recent": gs.Padded("tags", length=2, keep="last", side="left"),
    "dense": gs.Stack(["score", "price", "vector", "time", "price"], dtype="float32", fill=0),
    "sparse": gs.Jagged({"t": "time", "tags": "tags", "b": gs.Category("brand", buckets=9), "n": "n"}),
}


def tables(seed=0, kind="int64", gaps=0.1):
    rng = np.random.default_rng(seed)
    return events.log(rng, 150, kind, gaps), events.items(rng, 30, kind, gaps)


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(events.KEYS)))
def test_batches_are_those_of_duckdbs_left_join(tmp_path, device, engine, seed, kind):
    log, items = tables(seed, kind)
    source = gs.join(data.write(tmp_path / "log", log, 3, 20), data.write(tmp_path / "items", items, 2, 7), on="item")
    expected = epoch(events.sql(LEFT_JOIN, log=log, items=items), COLUMNS, seed=seed)
    assert epoch(source, COLUMNS, seed=seed, device=device, engine=engine) == expected


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_a_key_that_is_loaded_finds_the_row_itself(device, engine, gaps):
    log, items = tables(gaps=0)[0], tables(1, gaps=gaps)[1]
    columns = COLUMNS | {"item": "item"}
    expected = epoch(events.sql(LEFT_JOIN, log=log, items=items), columns)
    assert epoch(gs.join(log, items, on="item"), columns, device=device, engine=engine) == expected


def test_a_tables_rows_are_stored_once():
    # The source's row is full, so a row number beside the key would double it.
    log = {"item": np.arange(50_000) % 1024, "wide": np.arange(50_000) * 2**38}
    items = {"item": np.arange(1024), "vector": np.ones((1024, 64), np.float32)}

    def held(source, columns=None):
        with gs.Loader(source, 4096, columns=columns, device="cpu", engine=gs.Resident()) as loader:
            next(iter(loader))
            return loader.stats()["bytes_held"]

    joined, apart = gs.join(log, items, on="item"), held(log) + held(items)
    assert 0.9 * apart < held(joined) <= apart
    assert held(joined, {"x": gs.Stack(["item", "vector"], dtype="float32")}) <= apart


def test_joins_of_joins_and_a_key_that_a_table_brings(tmp_path, device):
    log, items = tables()
    brands, words = pa.table({"name": ["b2", "b0"], "rank": [2, 0]}), pa.table({"word": ["w1"], "size": [7]})
    query = f"""select * from ({LEFT_JOIN}) left join brands on brand = name left join words using (word) order by n"""
    wide = events.sql(query, log=log, items=items, brands=brands, words=words)
    columns = COLUMNS | {"ids": gs.Stack(["rank", "n", "size"], fill=-1), "name": "name"}
    chained = gs.join(gs.join(log, items, on="item"), brands, on=("brand", "name"))
    nested = gs.join(log, gs.join(items, brands, on=("brand", "name")), on="item")
    for source in (chained, nested):
        assert epoch(gs.join(source, words, on="word"), columns, device=device) == epoch(wide, columns)


@pytest.mark.parametrize(
    "order", [gs.Stratified("brand"), gs.ByLength("tags", pool=2), gs.ByLength("tags", max_tokens=12)], ids=repr
)
def test_orders_read_a_tables_columns(device, engine, order):
    log, items = tables()
    expected = epoch(events.sql(LEFT_JOIN, log=log, items=items), COLUMNS, order=order)
    assert epoch(gs.join(log, items, on="item"), COLUMNS, order=order, device=device, engine=engine) == expected


def test_it_composes_with_filters_splits_groups_and_fitting(tmp_path):
    log, items = tables(gaps=0)
    wide, path = events.sql(LEFT_JOIN, log=log, items=items), data.write(tmp_path, log, 2, 20)
    joined = gs.join(path, items, on="item")
    assert gs.vocabulary(joined, ["brand", "word"], counts=True) == gs.vocabulary(wide, ["brand", "word"], counts=True)
    for by in (None, "item"):
        expected = epoch(gs.split(wide, [0.5, 0.5], by=by)[1], COLUMNS | {"row": "_row"})
        assert epoch(gs.split(joined, [0.5, 0.5], by=by)[1], COLUMNS | {"row": "_row"}) == expected
        assert (
            epoch(gs.join(gs.split(path, [0.5, 0.5], by=by)[1], items, on="item"), COLUMNS | {"row": "_row"})
            == expected
        )
    late = gs.join(gs.Parquet(path, filters=[("n", ">", 70)]), items, on="item")
    assert epoch(late, COLUMNS) == epoch(wide[71:], COLUMNS)
    lists = {"prices": gs.Ragged("price", fill=0), "n": gs.Ragged("n")}
    assert epoch(gs.group(joined, "item"), lists) == epoch(gs.group(wide, "item"), lists)
    histories = in_order(gs.join(log[:5].select(["item"]), gs.group(log, "item"), on="item"), {"n": gs.Ragged("n")})
    assert [history[0] <= row and row in history for row, history in enumerate(histories["n"])] == [True] * 5


def test_the_dataset_classes_take_a_join():
    joined = gs.join({"k": [2, 1, 3]}, {"k": [1, 2], "v": [10, 20]}, on="k")
    with gs.ShufflingDataset(joined, 1, 1, 3, 0, device="cpu") as frames:
        assert pa.table(next(iter(frames)).sort_values("k")).select(["v"]).to_pydict() == {"v": [10, 20, None]}


def test_a_cache_follows_both_tables(tmp_path, device, engine):
    log, items = tables()
    path, cache = data.write(tmp_path / "log", log), tmp_path / "cache"
    for table in (items, items, items.take(np.arange(30)[::-1]), items[:9]):
        found = epoch(gs.join(path, table, on="item"), COLUMNS, cache_dir=cache, device=device, engine=engine)
        assert found == epoch(gs.join(log, table, on="item"), COLUMNS)
    assert len([entry for entry in cache.glob("rows-v1-*") if entry.is_dir()]) == 3


def test_a_copy_resumes_exactly(engine):
    with gs.Loader(gs.join(*tables(), on="item"), 16, columns=COLUMNS, device="cpu", engine=engine) as loader:
        batches = iter(loader)
        next(batches)
        with pickle.loads(pickle.dumps(loader)) as copy:
            copy.load_state_dict(loader.state_dict())
            assert data.exact(list(copy)) == data.exact(list(batches))
        assert "Joined: " in loader.explain()


def test_nulls_matter_only_where_a_key_has_no_row(device):
    items = {"id": [1, 2], "count": [10, 20], "weight": [0.5, 1.5]}
    joined = gs.join({"k": [2, 1, 2]}, items, on=("k", "id"))
    assert in_order(joined, device=device) == {"k": [2, 1, 2], "count": [20, 10, 20], "weight": [1.5, 0.5, 1.5]}
    joined = gs.join({"k": [2, 77]}, items, on=("k", "id"))
    for columns in (["count"], ["k", "count"]):
        with pytest.raises(ValueError, match=r"'k' has the key 77 .* no row for it. Column 'count' .* Pass fill="):
            in_order(joined, columns, device=device)
    with pytest.warns(UserWarning, match="Nulls became NaN in column 'weight'"):
        assert np.isnan(in_order(joined, ["weight"], device=device)["weight"]).tolist() == [False, True]


def test_integers_of_any_width_match():
    table = {"k": np.array([3, 200], np.uint64), "v": [1, 2]}
    source = gs.join({"k": np.array([-56, 3], np.int8)}, table, on="k")
    assert in_order(source, {"v": gs.Column("v", fill=0)}) == {"v": [0, 1]}


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ([1], [5, 7, 5], r"column 'id' of the dict has 5 more than once"),
        ([1], [*range(70_000), 9], r"column 'id' of the dict has 9 more than once"),
        (["a"], ["a", None, None, "a"], r"has 'a' more than once"),
        ([12], ["12"], r"'k' of the dict holds int64, such as 12, and .* 'id' .* large_string, such as '12'"),
        ([None, 1.0], [1], r"'k' of the dict holds double, such as 1.0"),
        ([-1], np.array([2**64 - 1], np.uint64), r"must have one type"),
        ([1.0], [1.5], r"'id' of the dict has a key that int64 cannot hold .*1\.5"),
        ([[1]], [1], r"join takes a key of integers, strings or times, but column 'k'"),
        ([1], pa.nulls(1, pa.int64()), r"'id' of the dict has only nulls"),
    ],
)
def test_bad_keys_are_refused_with_the_column_and_a_value(left, right, message):
    with pytest.raises(ValueError, match=message):
        gs.Loader(gs.join({"k": left}, {"id": right}, on=("k", "id")), 1, device="cpu")


def test_a_name_in_both_tables_is_refused_only_if_it_is_asked_for():
    joined = gs.join({"k": [1], "time": [5]}, {"k": [1], "time": [6], "v": [7]}, on="k")
    assert in_order(joined, ["k", "v"]) == {"k": [1], "v": [7]}
    with pytest.raises(ValueError, match="'time' is on both sides"):
        in_order(joined)
    with pytest.raises(ValueError, match="Did you mean 'v'"):
        in_order(joined, ["V"])
    with pytest.raises(ValueError, match="to join on two columns, write one key"):
        in_order(gs.join({"k": [1], "time": [5]}, {"k": [1], "time": [5]}, on=["k", "time"]))


def test_a_stored_column_is_not_mistaken_for_the_row_number():
    stored = {"k": [1], "_row": [7]}
    for source in (gs.join({"k": [1]}, stored, on="k"), gs.join(stored, {"k": [1]}, on="k"), gs.group(stored, "k")):
        with pytest.raises(ValueError, match="reserved for row numbers"):
            in_order(source)


def test_times_in_different_units_match():
    seconds, later = pa.array([1, 2], pa.timestamp("s")), pa.array([2 * 10**9], pa.timestamp("ns"))
    assert in_order(gs.join({"t": seconds}, {"t": later, "v": [7]}, on="t"), {"v": gs.Column("v", fill=0)})["v"] == [
        0,
        7,
    ]
    for other in (pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("s", "UTC"))):
        with pytest.raises(ValueError, match="must have one type"):
            in_order(gs.join({"t": seconds}, {"t": other}, on="t"))


def test_a_csvs_columns_have_the_types_that_they_have_alone(tmp_path):
    path = tmp_path / "items.csv"
    path.write_text('item,price,added\n1,"1,234.50",12/31/2019\n2,7.25,01/02/2020\n3,99.5,01/03/2020\n')
    joined, alone = gs.join({"u": [1, 1, 1], "item": [1, 2, 3]}, path, on="item"), in_order(path)
    assert in_order(joined, list(alone)) == alone
    lists = in_order(gs.group(joined, "u", sort="price"), {name: gs.Ragged(name) for name in alone})
    assert lists == {name: [[*values[1:], values[0]]] for name, values in alone.items()}


def test_large_ids_that_are_floats_in_some_files_stay_exact(tmp_path):
    files = [
        data.write(tmp_path / "a", {"u": [1], "id": [2**60 + 1]}),
        data.write(tmp_path / "b", {"u": [2], "id": [5.0]}),
    ]
    assert in_order(gs.join(files, {"id": [5, 2**60 + 1], "v": [1, 2]}, on="id"), ["v"]) == {"v": [2, 1]}
    for source in (gs.group(files, "u"), gs.join({"u": [1, 2]}, files, on="u")):
        assert gs.vocabulary(source, "id") == [5, 2**60 + 1]


@pytest.mark.parametrize("on", [None, 3, ["a"], ("a", "b", "c"), ("a", 1)])
def test_on_is_a_name_or_a_pair(on):
    with pytest.raises(TypeError, match="on must be one column's name"):
        gs.join({}, {}, on=on)
