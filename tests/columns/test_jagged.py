from itertools import accumulate

import numpy as np
import pyarrow as pa
import pytest
import torch

import gpu_shuffle as gs
from tests.support import data, events


def as_list(value):
    return [] if value is None else value if isinstance(value, list) else [value]


def check(source, table, spec, names, batch_size, **options):
    """Each batch is what TorchRec's layout makes of the table's rows."""
    columns, seen = [table[name].to_pylist() for name in names], 0
    with gs.Loader(source, batch_size, columns={"x": spec, "row": "_row"}, **options) as loader:
        for batch in loader:
            lists = [[as_list(column[row]) for row in batch["row"].tolist()] for column in columns]
            lengths = [len(one) for key in lists for one in key]
            keys, values, found_lengths, offsets, length_per_key = batch["x"]
            assert values.tolist() == [item for key in lists for one in key for item in one]
            assert (found_lengths.tolist(), offsets.tolist()) == (lengths, list(accumulate(lengths, initial=0)))
            assert (keys, length_per_key) == (list(names), [sum(map(len, key)) for key in lists])
            seen += len(batch["row"])
    assert seen == len(table)
    return batch["x"]


def random_table(rng, rows, kinds, type):
    def column(longest):
        if longest is None:
            return events.gappy(rng, rng.integers(0, 100, rows), pa.int64()).cast(type)
        lists = [rng.integers(0, 100, length).tolist() for length in rng.integers(0, longest + 1, rows)]
        return events.gappy(rng, lists, pa.list_(type))

    return pa.table({f"k{i}": column(longest) for i, longest in enumerate(kinds)})


@pytest.mark.parametrize("kinds", [[None], [3], [None] * 3, [0, 0], [2, None, 40, None, 1]], ids=str)
def test_batches_have_torchrecs_layout(tmp_path, device, engine, kinds):
    table = random_table(np.random.default_rng(len(kinds)), 700, kinds, pa.int16())
    source, names = data.write(tmp_path / "rows", table, 3, 100), table.column_names
    options = {"device": device, "engine": engine, "cache_dir": tmp_path / "cache"}
    for batch_size in (37, 600):
        last = check(source, table, gs.Jagged(names), names, batch_size, **options)
    assert {last.values.dtype, last.lengths.dtype, last.offsets.dtype} == {torch.int64}


@pytest.mark.parametrize("dtype", ["int8", "int32", "bfloat16", "float32", "float64"])
def test_values_of_any_type(device, dtype):
    table = random_table(np.random.default_rng(0), 300, [None, 70, 2], pa.float32())
    spec = gs.Jagged({name: gs.Ragged(name, dtype=dtype) for name in table.column_names})
    assert check(table, table, spec, table.column_names, 290, device=device).values.dtype == getattr(torch, dtype)


def test_what_each_kind_of_item_gives(device):
    table = {"word": ["b", None, "z"], "text": ["a b", "", None], "gap": [1.0, float("nan"), None]}
    items = {
        "word": gs.Category("word", vocabulary=["a", "b"]),
        "text": gs.Category("text", vocabulary={"a": 9, "b": 2}, tokenizer=str.split),
        "ids": gs.Ragged("text", tokenizer=lambda text: list(text.encode())),
        "gap": gs.Ragged("gap", dtype="int32"),
        "filled": gs.Ragged("gap", dtype="int64", fill=7),
    }
    with gs.Loader(table, 3, columns={"x": gs.Jagged(items)}, order=gs.Sequential(), device=device) as loader:
        (batch,) = loader
    assert batch["x"].lengths.reshape(5, 3).tolist() == [[1, 0, 1], [2, 0, 0], [3, 0, 0], [1, 0, 0], [1, 1, 1]]
    assert batch["x"].values.tolist() == [2, 0, 1, 2, 97, 32, 98, 1, 1, 7, 7]


@pytest.mark.parametrize(("values", "dtype"), [([1], torch.int64), (np.ones(1, np.float32), torch.float32)])
@pytest.mark.parametrize("nothing", [None, []])
def test_a_column_of_nothing_takes_the_others_type(device, nothing, values, dtype):
    table = pa.table({"a": [nothing], "b": values})
    assert check(table, table, gs.Jagged(["a", "b"]), ["a", "b"], 1, device=device).values.dtype == dtype


def test_each_batch_owns_its_lists():
    one, other = (batch["x"] for batch in gs.Loader({"a": [1, 2]}, 1, columns={"x": gs.Jagged(["a"])}, device="cpu"))
    one.keys.append("b")
    assert other.keys == ["a"]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ("id", "takes a dict of key to column, or a list of names"),
        ([], "at least one column"),
        (["id", "id"], "has the key 'id' twice"),
        ({1: "id"}, "keys must be strings"),
        ({"a": gs.Padded("id")}, "must be names, Raggeds or Categories"),
        (["id", "weight"], "'id' is int64, 'weight' is float64.*a Jagged of their own"),
        (["word"], "Encode it with Category"),
        (["vectors"], "Load it with Ragged"),
    ],
)
def test_mistakes_name_their_remedy(items, message):
    table = {"id": [1], "weight": [0.5], "word": ["a"], "vectors": [[[1, 2]]]}
    with pytest.raises((TypeError, ValueError), match=message):
        gs.Loader(table, 1, columns={"x": gs.Jagged(items)}, device="cpu")
