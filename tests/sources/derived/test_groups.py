import pickle
import tempfile

import numpy as np
import pyarrow as pa
import pytest

import gpu_shuffle as gs
from gpu_shuffle.sources.derived import groups
from gpu_shuffle.sources.parquet.row_groups import RowGroup
from tests.support import data, events
from tests.support.events import epoch, in_order

COLUMNS = {
    "row": "_row",
    "n": gs.Ragged("n"),
    "word": "word",
    "codes": gs.Padded(gs.Category("word", vocabulary=["w1", "w3"]), length=3, keep="last"),
    "sparse": gs.Jagged({"time": gs.Ragged("time", fill=-1), "key": gs.Category("item", buckets=99)}),
    "score": gs.Padded("score"),
}


@pytest.fixture(autouse=True)
def _many_fragments_and_runs(monkeypatch):
    monkeypatch.setattr(groups, "_FRAGMENT_BYTES", 1500)
    monkeypatch.setattr(groups, "_SEGMENT_BYTES", 1)


def grouped_by_duckdb(log, sort):
    order = f"{sort} nulls last, n" if sort else "n"
    lists = ", ".join(f"list({name} order by {order}) as {name}" for name in log.column_names if name != "item")
    return events.sql(f"select item, {lists} from log group by item order by min(log.n)", log=log)


@pytest.mark.parametrize(
    ("kind", "sort"), [("int8", None), ("int64", "time"), ("uint64", "word"), ("string", "score"), ("decimal", "item")]
)
def test_batches_are_those_of_duckdbs_groups(tmp_path, device, engine, kind, sort):
    log = events.log(np.random.default_rng(len(kind)), 300, kind)
    source = gs.group(data.write(tmp_path, log, 3, 40), "item", sort=sort)
    assert len(source.open().fragments) > 3
    assert epoch(source, COLUMNS, device=device, engine=engine) == epoch(grouped_by_duckdb(log, sort), COLUMNS)


@pytest.mark.parametrize("seed", range(12))
def test_any_sizes_and_layout_give_duckdbs_rows(tmp_path, seed):
    rng = np.random.default_rng(seed)
    log = events.log(rng, int(rng.integers(3, 200)), list(events.KEYS)[seed % len(events.KEYS)])
    source = gs.group(data.write(tmp_path, log, seed % 3 + 1, int(rng.integers(1, 99))), "item", sort="time")
    columns = {"item": gs.Column("item", dtype="uint64") if seed % 7 == 2 else "item", "n": gs.Ragged("n")}
    assert epoch(source, columns) == epoch(grouped_by_duckdb(log, "time"), columns)


def test_vectors_and_structs_become_lists_too():
    log = pa.table({"u": [7, 8, 7], "vector": [[1, 2], [3, 4], [5, 6]], "at": [{"x": 1}, {"x": 2}, {"x": 3}]})
    found = in_order(gs.group(log, "u"), {"v": gs.Ragged("vector"), "p": gs.Padded("vector"), "x": gs.Ragged("at.x")})
    assert found == {"v": [[[1, 2], [5, 6]], [[3, 4]]], "p": [[[1, 2], [5, 6]], [[3, 4]]], "x": [[1, 3], [2]]}


def test_only_the_key_is_read_to_open_and_other_columns_once(tmp_path, monkeypatch):
    source = gs.group(data.write(tmp_path, events.log(np.random.default_rng(0), 300)), "item", sort="time")
    reads, read = [], RowGroup.read_stored
    monkeypatch.setattr(RowGroup, "read_stored", lambda *given: reads.append(sorted(given[1])) or read(*given))
    for part in gs.split(source, [0.5, 0.5]):
        epoch(part, {"n": gs.Ragged("n"), "score": gs.Ragged("score")})
    assert reads == [["item"], ["n", "score", "time"]]


def test_the_length_of_vectors_is_found_without_a_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "PartitionedRows", None)
    source = gs.group(data.write(tmp_path, {"u": [1, 2, 1], "v": [None, [1, 2], [3, 4]]}, files=3), "u")
    assert gs.Ragged("v").bind(source.open()).list_kinds == [("int64", (2,))]


def test_it_holds_no_other_column_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "_FRAGMENT_BYTES", 1 << 18)
    log = {"user": np.arange(20_000) % 999, "wide": list(np.random.default_rng(0).random((20_000, 128)))}
    scan = gs.group(data.write(tmp_path, log, row_group_size=500), "user").open()
    before, most, items = pa.total_allocated_bytes(), 0, 0
    for piece in scan.read("wide"):
        most, items = max(most, pa.total_allocated_bytes() - before), items + len(piece.flatten())
    assert (items, most < 2e6) == (20_000, True)  # Of 20 MB.


def test_changed_files_are_grouped_again_and_cached_apart(tmp_path, engine):
    source, options = gs.group(tmp_path / "log", "u"), {"cache_dir": tmp_path / "cache", "engine": engine}
    for users, expected in (([1, 2, 1], [[0, 2], [1]]), ([5, 5, 5, 6], [[0, 1, 2], [3]])):
        data.write(tmp_path / "log", {"u": users, "n": range(len(users))})
        assert [in_order(source, {"n": gs.Ragged("n")}, **options)["n"] for _ in range(2)] == [expected] * 2


def test_a_copy_resumes_exactly(engine):
    source = gs.split(gs.group(events.log(np.random.default_rng(0), 300), "item", sort="time"), [0.8, 0.2])[0]
    with gs.Loader(source, 4, columns=COLUMNS, device="cpu", engine=engine) as loader:
        batches = iter(loader)
        next(batches)
        with pickle.loads(pickle.dumps(loader)) as copy:
            copy.load_state_dict(loader.state_dict())
            assert data.exact(list(copy)) == data.exact(list(batches))


@pytest.mark.parametrize("keys", [[1, 2, 3, None], [1.0, 2.0, 3.0, float("nan")], ["a", "b", "", None]])
@pytest.mark.parametrize(
    "derive", [lambda rows: gs.group(rows, "user"), lambda rows: gs.split(rows, [0.5, 0.5], by="user")[0]]
)
def test_a_null_key_is_refused_with_its_row(tmp_path, device, derive, keys):
    rows = gs.Parquet(data.write(tmp_path, {"user": keys, "n": range(4)}, files=2), filters=[("n", "!=", 2)])
    with pytest.raises(ValueError, match=r"column 'user' is null .* in row 3, which is in .*part-1.* filters="):
        gs.Loader(derive(rows), 1, columns=["_row"], device=device)


def test_other_mistakes_name_their_remedy(tmp_path, monkeypatch):
    log = {"user": [1], "tags": [[1]]}
    with pytest.raises(ValueError, match="Did you mean 'user'"):
        in_order(gs.group(log, "User"))
    with pytest.raises(ValueError, match="group takes a key of integers, strings or times"):
        in_order(gs.group(log, "tags"))
    with pytest.raises(ValueError, match="sort takes a column of numbers, times or strings"):
        in_order(gs.group(log, "user", sort="tags"))
    steps = pa.DictionaryArray.from_arrays([0], ["view"], ordered=True)
    with pytest.raises(ValueError, match="Sort by a column of their codes"):
        in_order(gs.group(log | {"step": steps}, "user", sort="step"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(OSError, match="Point cache_dir or TMPDIR at a writable disk"):
        in_order(gs.group(log, "user"), {"tags": gs.Ragged("tags")})
