"""Fields through lists and maps, lists of vectors, and the ways to pad."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import gpu_shuffle as gs
from tests.support import data
from tests.support.events import epoch, in_order

EVENT = pa.struct({"word": pa.string(), "at": pa.struct({"day": pa.int32(), "hour": pa.int8()}), "item": pa.int64()})
HISTORIES = [[3, 1, 4, 1, 5], [], None, [9], [2, 6]]


def first(source, spec, **options):
    with gs.Loader(source, 64, columns={"x": spec}, order=gs.Sequential(), **{"device": "cpu"} | options) as loader:
        return next(iter(loader))["x"]


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize("lists", [pa.list_, pa.large_list, pa.list_view])
def test_a_field_through_a_list_of_structs_is_a_list(tmp_path, device, lists, in_files):
    one, other = {"word": "a", "at": {"day": 1, "hour": 2}, "item": 7}, {"word": None, "at": None, "item": 8}
    table = pa.table({"events": pa.array([[one], [one, other], None, [], [None, one]], lists(EVENT))})[1:]
    columns = {
        "item": gs.Ragged("events.item", fill=-1),
        "hour": gs.Padded("events.at.hour", fill=-1),
        "word": gs.Category("events.word", vocabulary=["a"]),
    }
    assert in_order(data.write(tmp_path, table, 2) if in_files else table, columns, device=device) == {
        "item": [[7, 8], [], [], [-1, 7]],
        "hour": [[2, -1], [], [], [-1, 2]],
        "word": [[1, 0], [], [], [0, 1]],
    }


@pytest.mark.parametrize("names", [["m.key"], ["m.value"], ["m.value", "m.key"]])
def test_a_map_is_two_lists(tmp_path, device, names):
    table = pa.table({"m": pa.array([{1: 5, 2: 6}, None, {}, {3: 7}], pa.map_(pa.int32(), pa.int64()))})
    expected = {"m.key": [[1, 2], [], [], [3]], "m.value": [[5, 6], [], [], [7]]}
    for source in (table, data.write(tmp_path, table, 2)):
        found = in_order(source, {name: gs.Ragged(name) for name in names}, device=device)
        assert found == {name: expected[name] for name in names}


@pytest.mark.parametrize(
    ("file", "name", "pick"),
    [
        ("nullable.impala", "int_map.key", lambda row: [key for key, _ in row["int_map"] or ()]),
        ("nullable.impala", "int_map.value", lambda row: [value or 0 for _, value in row["int_map"] or ()]),
        ("nonnullable.impala", "Int_Map.value", lambda row: [value for _, value in row["Int_Map"]]),
        ("nested_maps.snappy", "a.key", lambda row: [key for key, _ in row["a"]]),
        (
            "repeated_no_annotation",
            "phoneNumbers.phone.number",
            lambda row: [one["number"] for one in (row["phoneNumbers"] or {"phone": []})["phone"]],
        ),
    ],
)
def test_the_nested_files_of_other_writers(shared, file, name, pick):
    path = shared / "parquet-testing" / f"{file}.parquet"
    found = in_order(path, {"x": name if name.endswith("key") else gs.Ragged(name, fill=0)})["x"]
    assert [row or [] for row in found] == list(map(pick, pq.ParquetFile(path).read().to_pylist()))


def test_a_field_that_a_file_lacks_stays_in_line_with_the_others(tmp_path, device):
    paths = [data.write(tmp_path / "old", {"e": [[{"i": 1}, {"i": 2}], None], "k": [1, 1]})]
    paths.append(data.write(tmp_path / "new", {"e": [[{"i": 3, "weight": 1.5}]], "k": [1]}))
    for source in (paths, gs.join(paths, {"k": [1], "v": [1]}, on="k")):
        found = in_order(source, {"w": gs.Ragged("e.weight", fill=1), "i": gs.Ragged("e.i")}, device=device)
        assert sorted(zip(found["i"], found["w"], strict=True)) == [([], []), ([1, 2], [1, 1]), ([3], [1.5])]


def test_a_list_of_structs_says_which_fields_to_name():
    table = pa.table({"events": [[{"item": 1}]]})
    with pytest.raises(ValueError, match=r"Name its fields, such as 'events\.item'"):
        first(table, gs.Ragged("events"))
    with pytest.raises(ValueError, match=r"Did you mean 'events\.item'"):
        first(table, gs.Ragged("events.items"))


@pytest.mark.parametrize("inner", [pa.list_(pa.float32(), 2), pa.list_(pa.float32())])
def test_lists_of_vectors(tmp_path, device, engine, inner):
    rows = [[], [[1, 2], [3, 4], [5, 6]], None, [[7, 8]]] * 3
    source = data.write(tmp_path / "rows", {"v": pa.array(rows, pa.list_(inner))}, row_group_size=1)
    options = {"device": device, "engine": engine, "cache_dir": tmp_path / "cache"}
    ragged = first(source, gs.Ragged("v"), **options)
    assert (ragged.values.shape, data.rows_of(ragged)) == ((12, 2), [row or [] for row in rows])
    padded = first(source, gs.Padded("v", length=2, keep="last", side="left", value=-1), **options)
    assert padded.values.tolist() == [[[-1, -1]] * 2, [[3, 4], [5, 6]], [[-1, -1]] * 2, [[-1, -1], [7, 8]]] * 3


def test_vectors_of_different_lengths_are_refused(tmp_path):
    for size in (1, 2):
        with pytest.raises(ValueError, match=r"'v' has lists of different lengths \(2 and 1\).*Write it as plain"):
            first(data.write(tmp_path, {"v": [[[1, 2]], [[3]]]}, row_group_size=size), gs.Ragged("v"))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("keep", ["first", "last"])
@pytest.mark.parametrize(
    ("limits", "kept", "width"),
    [({}, 5, 5), ({"length": 3}, 3, 3), ({"length": 7}, 5, 7), ({"max_length": 3, "multiple_of": 2}, 3, 4),
     ({"length": 4, "max_length": 2}, 2, 4)],
)  # fmt: skip
def test_padding(device, limits, kept, width, keep, side):
    rows = [(row or [])[:kept] if keep == "first" else (row or [])[-kept:] for row in HISTORIES]
    pads = [[0] * (width - len(row)) for row in rows]
    expected = [row + pad if side == "right" else pad + row for row, pad in zip(rows, pads, strict=True)]
    words = [row and list(map(str, row)) for row in HISTORIES]
    source, digits = (
        {"h": HISTORIES, "w": words, "t": [(row and " ".join(row)) or None for row in words]},
        list("123456789"),
    )
    for item in ("h", gs.Category("w", vocabulary=digits), gs.Category("t", vocabulary=digits, tokenizer=str.split)):
        values, lengths = first(source, gs.Padded(item, keep=keep, side=side, **limits), device=device)
        assert (values.tolist(), lengths.tolist()) == (expected, list(map(len, rows)))


def test_the_kept_end_is_in_the_caches_key(tmp_path):
    source, options = data.write(tmp_path / "rows", {"h": [[1, 2]]}), {"cache_dir": tmp_path / "cache"}
    found = [first(source, gs.Padded("h", length=1, keep=keep), **options).values.item() for keep in ("first", "last")]
    assert found == [1, 2]


def test_padded_takes_its_column_by_either_keyword():
    assert gs.Padded(name="h") == gs.Padded(item="h") == dataclasses.replace(gs.Padded("h", length=2), length=None)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gs.Padded("h", keep="newest"), "keep must be 'first' or 'last'"),
        (lambda: gs.Padded("h", side="front"), "side must be 'right' or 'left'"),
        (lambda: gs.Padded("h", length=0), "length must be at least 1"),
        (lambda: gs.Padded("h", length=6, multiple_of=4), "Leave multiple_of= out"),
        (lambda: gs.Padded(gs.Category("h", buckets=2), tokenizer=str.split), "Give a tokenizer to the Category"),
        (lambda: gs.Padded(gs.Category("t", buckets=2)), r"'t' holds large_string.*group\(\) or a tokenizer"),
        (lambda: gs.Category("h", buckets=2, tokenizer=str.split), "Leave the tokenizer out"),
        (lambda: gs.Category("t", buckets=2, tokenizer="words"), "a function from a string to its words"),
        (lambda: gs.Category("t", buckets=2, tokenizer=str.lower), "gave 'a b' for the text 'a b'"),
        (lambda: gs.Category("t", buckets=2, tokenizer=lambda text: [1]), "Return a list of words"),
        (lambda: gs.Category("t", vocabulary={"a": 0, "b": 1}), "look like ids"),
        (lambda: gs.Category("t", vocabulary={"a": 2, "b": 3, "c": 1}), "look like ids"),
        (lambda: gs.Category("t", vocabulary={"t": ["a"]}), r"pass its \['t'\]"),
        (lambda: gs.Stack([gs.Category("t", buckets=2, tokenizer=str.split)]), "is ragged"),
    ],
)
def test_mistakes_name_their_remedy(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        first({"h": [[1]], "t": ["a b"]}, make())


@pytest.mark.parametrize("spec", [gs.Ragged("h"), gs.Padded("h"), gs.Jagged(["h"])], ids=repr)
def test_to_moves_every_tensor_and_casts_only_the_values(spec):
    batch = first({"h": HISTORIES}, spec)
    for moved in (
        batch.to("meta", torch.float16, True),
        batch.to(device="meta", dtype=torch.float16, non_blocking=True),
    ):
        tensors = [(one.device.type, one.dtype) for one in moved if isinstance(one, torch.Tensor)]
        assert type(moved) is type(batch)
        assert tensors == [("meta", torch.float16)] + [("meta", torch.int64)] * (len(tensors) - 1)
    assert data.exact(batch.to("cpu")) == data.exact(batch)


def test_a_history_as_structs_gives_the_batches_of_plain_lists(tmp_path, device, engine):
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 99, length).tolist() for length in rng.integers(0, 6, 90)]
    source = data.write(tmp_path, {"e": [[{"day": 1, "item": item} for item in row] for row in rows]}, 3)
    found = epoch(source, {"x": gs.Padded("e.item", length=3, keep="last")}, device=device, engine=engine)
    assert found == epoch({"h": [row[-3:] for row in rows]}, {"x": gs.Padded("h", length=3)})
