"""Following an error's advice ends it. Each case has a mistake, the advice, and each way of following that.

The advice about files and text is followed in tests/sources, and that about clusters in tests/engines/cluster.
"""

import copy
import math
import re
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from torch.utils.data import DataLoader

import gpu_shuffle as gs
from tests.sources.parquet.files import put
from tests.sources.text.reading import word_tokenizer

VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)
WORDS, NUMBERS, LISTS, GAPS = ["a b", "c"], [1, 2], [[1, 2, 3], [4]], [1, None]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def first(loader):
    with loader:
        return next(iter(loader))


def load(source, batch_size=2, **options):
    source = pa.table({"x": source}) if isinstance(source, list | range | pa.Array) else source
    return first(gs.Loader(source, batch_size, **{"device": "cpu"} | options))


def column(values, spec):
    return load(values, columns={"x": spec})


def files(*tables, filters=None):
    return gs.Parquet([put(Path(f"{i}.parquet"), table) for i, table in enumerate(tables)], filters=filters)


def frames(source, **options):
    return first(gs.ShufflingDataset(source, 1, 1, 2, 0, device="cpu", **options))


def pairs(**options):
    return first(gs.TorchShufflingDataset(pa.table({"x": [[1, 2]], "y": [1]}), 1, 1, 1, 0, device="cpu", **options))


def sparse(*sizes):
    return pa.array([{"type": 0, "size": size, "indices": [0], "values": [1.0]} for size in sizes], VECTOR)


def ids(text):
    return [len(word) for word in text.split()]


def windows(values, length=1, **options):
    return load(gs.Windows(pa.table({"x": values}), "x", length, **options))


def tokenized(tokenizer):
    return column(WORDS, gs.Ragged("x", tokenizer=tokenizer))


def by_length(key="x", spec=None, **options):
    return load(LISTS, columns={"x": spec or gs.Padded("x")}, order=gs.ByLength(key, **options))


def on_ranks(rows, world_size, batch_size=2, **options):
    return load(range(rows), batch_size, rank=0, world_size=world_size, **options)


def lists_on_ranks(rows, world_size, batch_size, **options):
    options |= {"columns": {"x": gs.Padded("x")}, "order": gs.ByLength("x")}
    return load([[1]] * rows, batch_size, rank=0, world_size=world_size, **options)


def with_nan_ignored(values, spec):
    with pytest.warns(UserWarning, match="Nulls became NaN"):
        return column(values, spec)


def case(advice, mistake, *remedies):
    return pytest.param(advice, mistake, remedies, id=advice)


# fmt: off
COLUMNS = [
    case("Did you mean 'x'?", lambda: column(NUMBERS, "X"), lambda: column(NUMBERS, "x")),
    case("Did you mean 'float32'?", lambda: gs.Column("x", dtype="flaot32"),
         lambda: column(NUMBERS, gs.Column("x", dtype="float32"))),
    case("use a dict with two keys", lambda: load(NUMBERS, columns=["x", "x"]),
         lambda: load(NUMBERS, columns={"a": "x", "b": "x"})),
    case("Name at least one, or pass None for all", lambda: load(NUMBERS, columns=[]),
         lambda: load(NUMBERS, columns=["x"]), lambda: load(NUMBERS, columns=None)),
    case("Name its fields, such as 'x.a'", lambda: load([{"a": 1}]), lambda: column([{"a": 1}], "x.a")),
    case("read it with ShufflingDataset, or leave it out with columns=", lambda: load([[["a"]]]),
         lambda: frames(pa.table({"x": [[["a"]]]})), lambda: load([[["a"]]], columns=["_row"])),
    case("Name its fields, such as 'x.a'", lambda: load([[{"a": 1}]]), lambda: load([[{"a": 1}]], columns=["x.a"])),
    case("Encode it with Category", lambda: column(WORDS, gs.Column("x", dtype="int64")),
         lambda: column(WORDS, gs.Category("x", buckets=3))),
    case("Encode it with Category", lambda: column([WORDS], gs.Ragged("x")),
         lambda: column([WORDS], gs.Category("x", buckets=3))),
    case("Encode it with Category", lambda: column([WORDS], gs.Padded("x", tokenizer=word_tokenizer())),
         lambda: column([WORDS], gs.Category("x", buckets=3))),
    case("Pass tokenizer=", lambda: column(WORDS, gs.Ragged("x")), lambda: tokenized(ids)),
    case("Load it with Column", lambda: column([b"png"], gs.Ragged("x")), lambda: column([b"png"], gs.Column("x"))),
    case("Load it with Column", lambda: column([b"png"], gs.Ragged("x", tokenizer=word_tokenizer())),
         lambda: column([b"png"], gs.Column("x"))),
    case("Leave the tokenizer out", lambda: column(LISTS, gs.Padded("x", tokenizer=word_tokenizer())),
         lambda: column(LISTS, gs.Padded("x"))),
    case("Load it with Ragged('x') or Padded('x')", lambda: load(LISTS),
         lambda: column(LISTS, gs.Ragged("x")), lambda: column(LISTS, gs.Padded("x"))),
    case("Write it as plain lists", lambda: load([LISTS]), lambda: load([[1, 2, 3, 4]])),
    case("Write it as fixed-size lists, load it with Ragged", lambda: load(pa.nulls(2, pa.list_(pa.int8()))),
         lambda: column(pa.nulls(2, pa.list_(pa.int8(), 3)), gs.Column("x", fill=0)),
         lambda: column(pa.nulls(2, pa.list_(pa.int8())), gs.Ragged("x"))),
    case("Pass fill= to replace them, or a float dtype= to get NaN", lambda: load(GAPS),
         lambda: column(GAPS, gs.Column("x", fill=0)), lambda: with_nan_ignored(GAPS, gs.Column("x", dtype="float32"))),
    case("Pass fill= to replace NaN", lambda: column([math.nan], gs.Column("x", dtype="int8")),
         lambda: column([math.nan], gs.Column("x", dtype="int8", fill=0))),
    case("Pass a dtype= that can, or use Category for ids", lambda: load(pa.array([2**63], pa.uint64())),
         lambda: column(pa.array([2**63], pa.uint64()), gs.Column("x", dtype="uint64")),
         lambda: column(pa.array([2**63], pa.uint64()), gs.Category("x", buckets=3))),
    case("Write such times as nulls, or leave them out with filters=",
         lambda: load(pa.array([2**62], pa.duration("s"))),
         lambda: column(pa.nulls(1, pa.duration("s")), gs.Column("x", fill=0)),
         lambda: load(files({"x": pa.array([2**62, 1], pa.duration("s")), "n": [0, 1]}, filters=[("n", "=", 1)]))),
    case("Change it, or pass another dtype=", lambda: column(GAPS, gs.Column("x", fill=0.5)),
         lambda: column(GAPS, gs.Column("x", fill=1)), lambda: column(GAPS, gs.Column("x", fill=0.5, dtype="float32"))),
    case("Load it as floats, or write it as strings for Category",
         lambda: column([Decimal("1.5")], gs.Column("x", dtype="int64")),
         lambda: column([Decimal("1.5")], gs.Column("x", dtype="float64")),
         lambda: column(["1.5"], gs.Category("x", buckets=3))),
    case('Load its fields "indices" and "values" with Ragged', lambda: load(sparse(2**25)),
         lambda: load(sparse(2**25), columns={name: gs.Ragged(name) for name in ("x.indices", "x.values")})),
    case("Load it with Ragged", lambda: load(sparse(2, 3)), lambda: column(sparse(2, 3), gs.Ragged("x"))),
    case('Stack(..., dtype="float32")', lambda: column([0.5], gs.Stack(["x", "_row"])),
         lambda: column([0.5], gs.Stack(["x", "_row"], dtype="float32"))),
    case("Give it its own key", lambda: column(LISTS, gs.Stack([gs.Category("x", buckets=3)])),
         lambda: column(LISTS, gs.Category("x", buckets=3))),
    case("Fit a vocabulary with vocabulary(source, 'x'), or hash into a number of buckets", lambda: gs.Category("x"),
         lambda: column(WORDS, gs.Category("x", vocabulary=gs.vocabulary(pa.table({"x": WORDS}), "x"))),
         lambda: column(WORDS, gs.Category("x", buckets=3))),
    case("vocabulary(source, 'x') gives one that does", lambda: column(NUMBERS, gs.Category("x", vocabulary=["1"])),
         lambda: column(NUMBERS, gs.Category("x", vocabulary=gs.vocabulary(pa.table({"x": NUMBERS}), "x")))),
    case("Remove it: nulls", lambda: column(GAPS, gs.Category("x", vocabulary=GAPS)),
         lambda: column(GAPS, gs.Category("x", vocabulary=[1]))),
    case("Remove the repeats", lambda: column(GAPS, gs.Category("x", vocabulary=[1, 1])),
         lambda: column(GAPS, gs.Category("x", vocabulary=[1]))),
    case("or load it with Column", lambda: column([0.5], gs.Category("x", buckets=3)), lambda: column([0.5], "x")),
    case("Pass its encode method", lambda: tokenized(SimpleNamespace(encode=ids)), lambda: tokenized(ids)),
    case("or return only the ids", lambda: tokenized(lambda text: {"input_ids": ids(text)}), lambda: tokenized(ids)),
    case("Return a flat list of integers", lambda: tokenized(str.split), lambda: tokenized(ids)),
]
SOURCES = [
    case("Rename it, or leave it out with columns=", lambda: load(pa.table({"_row": [1], "x": [1]})),
         lambda: load(pa.table({"row": [1]})), lambda: load(pa.table({"_row": [1], "x": [1]}), columns=["x"])),
    case("Rename all but one", lambda: load(pa.table([[1], [2]], names=["x", "x"])),
         lambda: load(pa.table([[1], [2]], names=["x", "y"]))),
    case("Give it one type with astype, or leave it out with columns=", lambda: load(pd.DataFrame({"x": [1, "a"]})),
         lambda: load(pd.DataFrame({"x": [1, "a"]}).astype(str)),
         lambda: load(pd.DataFrame({"x": [1, "a"], "y": 1}), columns=["y"])),
    case("Write the files with one type, or leave the column out with columns=",
         lambda: load(files({"x": [1], "y": [1]}, {"x": ["a"], "y": [1]})),
         lambda: load(files({"x": ["1"]}, {"x": ["a"]})),
         lambda: load(files({"x": [1], "y": [1]}, {"x": ["a"], "y": [1]}), columns=["y"])),
    case('Pass dtype="int64"', lambda: load(files({"x": [2**53 + 1]}, {"x": [1.0]})),
         lambda: column(files({"x": [2**53 + 1]}, {"x": [1.0]}), gs.Column("x", dtype="int64"))),
    case('Pass dtype="float64"', lambda: column(files({"x": [1]}, {"x": [0.5]}), gs.Column("x", dtype="int64")),
         lambda: column(files({"x": [1]}, {"x": [0.5]}), gs.Column("x", dtype="float64"))),
    case("write the files with one type", lambda: column(files({"x": [1]}, {"x": [0.5]}), gs.Category("x", buckets=3)),
         lambda: column(files({"x": ["1"]}, {"x": ["0.5"]}), gs.Category("x", buckets=3))),
    case("Give the files the same column names, or leave that file out", lambda: load(files({"x": [1]}, {"X": [1]})),
         lambda: load(files({"x": [1]}, {"x": [1]})), lambda: load(files({"x": [1]}))),
    case("""Use ('x', "in", [None]) to keep nulls, or "not in" to drop them""",
         lambda: files({"x": GAPS}, filters=[("x", "=", None)]),
         lambda: column(files({"x": GAPS}, filters=[("x", "in", [None])]), "_row"),
         lambda: load(files({"x": GAPS}, filters=[("x", "not in", [None])]))),
    case("Compare each column with values of its own type", lambda: load(files({"x": WORDS}, filters=[("x", "=", 1)])),
         lambda: load(files({"x": WORDS}, filters=[("x", "=", "c")]))),
    case('as in "2024-01-31" or "2024-01-31 12:00+01:00"',
         lambda: load(files({"x": pa.array([1], pa.timestamp("s", "UTC"))}, filters=[("x", "<", "31/01/2024")])),
         *(lambda text=text: load(files({"x": pa.array([1], pa.timestamp("s", "UTC"))}, filters=[("x", "<", text)]))
           for text in ("2024-01-31", "2024-01-31 12:00+01:00"))),
    case("such as [0.9, 0.1]", lambda: gs.split(pa.table({"x": range(10)}), [90, 10]),
         lambda: load(gs.split(pa.table({"x": range(10)}), [0.9, 0.1])[1])),
    case("Use a larger one", lambda: gs.split(pa.table({"x": NUMBERS}), [0.9, 0.1]),
         lambda: load(gs.split(pa.table({"x": NUMBERS}), [0.5, 0.5])[1])),
    case("Pass tokenizer=", lambda: windows(WORDS), lambda: windows(WORDS, tokenizer=ids)),
    case("Leave tokenizer= out", lambda: windows(LISTS, tokenizer=word_tokenizer()), lambda: windows(LISTS)),
    case("Name another column", lambda: windows([0.5]), lambda: windows(NUMBERS)),
    case("Look the id up", lambda: windows(LISTS, separator="</s>"), lambda: windows(LISTS, separator=2)),
    case("Use a shorter length, or more text", lambda: windows(LISTS, 4), lambda: windows(LISTS, 3),
         lambda: windows(LISTS * 2, 4)),
    case("Replace it with an id", lambda: windows([GAPS]), lambda: windows([[1, 0]])),
]
ORDERS = [
    case("Add one to columns=", lambda: by_length("x", gs.Column("_row")), by_length),
    case("Did you mean 'x'?", lambda: by_length("X"), by_length),
    case("Raise max_tokens, or truncate them with Padded(..., max_length=)", lambda: by_length(max_tokens=2),
         lambda: by_length(max_tokens=3), lambda: by_length(spec=gs.Padded("x", max_length=2), max_tokens=2)),
    case("Name a column of numbers or strings", lambda: load([[1]], order=gs.Stratified("x")),
         lambda: load(WORDS, order=gs.Stratified("x"))),
    case("Give every class a share; 0 leaves it out", lambda: load(NUMBERS, order=gs.Stratified("x", shares={1: 1})),
         lambda: load(NUMBERS, order=gs.Stratified("x", shares={1: 1, 2: 0}))),
    case("Did you mean 'a b'?", lambda: load(WORDS, order=gs.Stratified("x", shares={"a_b": 1, "c": 1})),
         lambda: load(WORDS, order=gs.Stratified("x", shares={"a b": 1, "c": 1}))),
    case("use Stratified", lambda: load(WORDS, order=gs.Weighted("x")), lambda: load(WORDS, order=gs.Stratified("x"))),
    case("Ask for fewer, or pass replacement=True",
         lambda: load([0, 1, 1], order=gs.Weighted("x", num_samples=3, replacement=False)),
         lambda: load([0, 1, 1], order=gs.Weighted("x", num_samples=2, replacement=False)),
         lambda: load([0, 1, 1], order=gs.Weighted("x", num_samples=3, replacement=True))),
    case("leave such rows out with filters=", lambda: load(files({"x": [1, math.nan]}), order=gs.Weighted("x")),
         lambda: load(files({"x": [1, math.nan]}, filters=[("x", ">=", 0)]), order=gs.Weighted("x"))),
    case("Make one positive", lambda: load([0], order=gs.Weighted("x")), lambda: load([1], order=gs.Weighted("x"))),
    case("Add it to Custom(fn, columns=...)", lambda: load([0], order=gs.Custom(lambda rows, *_: rows["x"])),
         lambda: load([0], order=gs.Custom(lambda rows, *_: rows["x"], columns=["x"]))),
    case("np.flatnonzero gives those of a mask", lambda: load([0], order=gs.Custom(lambda *_: [True])),
         lambda: load([0], order=gs.Custom(lambda *_: np.flatnonzero([True])))),
    case("Return a list or 1-D array of row numbers from 0 to 1",
         lambda: load(NUMBERS, order=gs.Custom(lambda *_: [2])),
         lambda: load(NUMBERS, order=gs.Custom(lambda *_: [1]))),
    case("Leave its nulls out with filters=",
         lambda: load(files({"x": [2**60, None]}), order=gs.Custom(lambda *_: [0], columns="x")),
         lambda: load(files({"x": [2**60, None]}, filters=[("x", "not in", [None])]),
                      order=gs.Custom(lambda *_: [0], columns="x"))),
    case("Use a smaller batch_size, fewer ranks", lambda: on_ranks(3, 2, order=gs.Lanes()),
         lambda: on_ranks(3, 2, 1, order=gs.Lanes()), lambda: on_ranks(3, 1, order=gs.Lanes())),
    case("Use a smaller batch_size, or drop_last=False", lambda: on_ranks(3, 2, drop_last=True),
         lambda: on_ranks(3, 2, 1, drop_last=True), lambda: on_ranks(3, 2)),
    case("Use smaller batches, or drop_last=False", lambda: load(
             [[1]] * 3, 2, rank=0, world_size=3, drop_last=True, columns={"x": gs.Padded("x")},
             order=gs.ByLength("x", max_tokens=9)),
         lambda: lists_on_ranks(3, 3, 1, drop_last=True), lambda: lists_on_ranks(3, 3, 2)),
    case("Pass drop_last=True to leave out the incomplete step, or use fewer ranks", lambda: on_ranks(4, 3, 1),
         lambda: on_ranks(4, 3, 1, drop_last=True), lambda: on_ranks(4, 2, 1)),
    case("). Use fewer ranks", lambda: on_ranks(2, 3), lambda: on_ranks(2, 2)),
    case("). Use fewer ranks", lambda: on_ranks(2, 3, drop_last=True), lambda: on_ranks(2, 1, drop_last=True)),
]
SETTINGS = [
    case("Pass rank= as well", lambda: load(NUMBERS, world_size=2), lambda: on_ranks(2, 2)),
    case("Pass world_size= as well", lambda: load(NUMBERS, rank=1), lambda: load(NUMBERS, rank=1, world_size=2)),
    case("Pass rank= and world_size= that agree", lambda: load(NUMBERS, rank=2, world_size=2), lambda: on_ranks(2, 2)),
    case('such as "4GB" or "512MiB"', lambda: gs.Buckets(memory_limit="much"),
         *(lambda size=size: load(NUMBERS, engine=gs.Buckets(memory_limit=size)) for size in ("4GB", "512MiB"))),
    case("at least 19,206 bytes. Raise memory_limit, or lower batch_size",
         lambda: load([0.5] * 100, 100, engine=gs.Buckets(memory_limit=5000)),
         lambda: load([0.5] * 100, 100, engine=gs.Buckets(memory_limit=19_206)),
         lambda: load([0.5] * 100, 10, engine=gs.Buckets(memory_limit=5000))),
    case("Point cache_dir at a writable disk", lambda: load(files({"x": [1]}), cache_dir="0.parquet/cache"),
         lambda: load(files({"x": [1]}), cache_dir="cache")),
    case("Set it in one place", lambda: frames(files({"x": [1]}), num_reducers=2, engine=gs.Buckets(num_reducers=2)),
         lambda: frames(files({"x": [1]}), num_reducers=2, engine=gs.Buckets())),
    case("Name the label's column, or use Loader", pairs, lambda: pairs(label_column="y", feature_shapes=[2]),
         lambda: load([[1, 2]])),
    case("Give it (2,) in feature_shapes", lambda: pairs(label_column="y"),
         lambda: pairs(label_column="y", feature_shapes=[(2,)])),
    case("Give one for each", lambda: pairs(label_column="y", feature_shapes=[2, 2]),
         lambda: pairs(label_column="y", feature_shapes=[2])),
    case("Use the loader directly, or pass batch_size=None",
         lambda: list(DataLoader(gs.Loader(pa.table({"x": NUMBERS}), 2))),
         lambda: list(DataLoader(gs.Loader(pa.table({"x": NUMBERS}), 2), batch_size=None))),
    case("Use copy.deepcopy", lambda: copy.copy(gs.Loader(pa.table({"x": NUMBERS}), 2)),
         lambda: first(copy.deepcopy(gs.Loader(pa.table({"x": NUMBERS}), 2)))),
]
# fmt: on


@pytest.mark.parametrize(("advice", "mistake", "remedies"), [*COLUMNS, *SOURCES, *ORDERS, *SETTINGS])
def test_following_the_advice_gives_a_batch(advice, mistake, remedies):
    with pytest.raises((ValueError, TypeError, KeyError, OSError), match=re.escape(advice)):
        mistake()
    assert all(len(remedy()) for remedy in remedies)


TABLE = pa.table({"x": [[1]] * 12})


def ordered(source=TABLE, batch_size=2, order=None, **options):
    return gs.Loader(source, batch_size, columns={"x": gs.Padded("x")}, order=order, device="cpu", **options)


@pytest.mark.parametrize(
    ("saved", "changed", "advice"),
    [
        ({}, {"seed": 1}, "Make the loader as it was, or start afresh with set_epoch"),
        (
            {"order": gs.ByLength("x")},
            {"batch_size": 3},
            "Use the saved setting, or start the next epoch with seek(1, 0)",
        ),
        (
            {"order": gs.Custom(lambda *_: range(12))},
            {"order": gs.Custom(lambda *_: range(11, -1, -1))},
            "Restore what it is computed from, or go on with seek(1, 0)",
        ),
        ({}, {"rank": 0, "world_size": 12, "batch_size": 1}, "here seek(1, 0)"),
        (
            {"source": gs.split(TABLE, [0.5, 0.5])[0]},
            {"source": gs.split(TABLE, [0.5, 0.5])[1]},
            "take the same part; or go on with seek(1, 0)",
        ),
    ],
)
def test_a_state_that_is_refused_leaves_both_ways_on(saved, changed, advice):
    def resume(loader):
        loader.load_state_dict(state)
        return next(iter(loader))

    with ordered(**saved) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with ordered(**saved | changed) as other, ordered(**saved) as same:
        with pytest.raises(ValueError, match=re.escape(advice)):
            resume(other)
        other.set_epoch(0) if "set_epoch" in advice else other.seek(1, 0)
        assert next(iter(other))
        assert resume(same)


def test_an_ended_pass_and_a_closed_loader_say_how_to_go_on():
    loader = ordered()
    earlier = iter(loader)
    next(earlier), next(iter(loader))
    with pytest.raises(RuntimeError, match="Iterate over the loader again"):
        next(earlier)
    assert first(loader)
    with pytest.raises(RuntimeError, match="Make a new one; load_state_dict can resume it"):
        first(loader)
    again = ordered()
    again.load_state_dict(loader.state_dict())
    assert first(again)


def test_an_epoch_past_the_last_names_both_ways_on():
    dataset = gs.ShufflingDataset(TABLE, 1, 1, 2, 0, device="cpu")
    with pytest.raises(ValueError, match="Pass a larger num_epochs, or choose an earlier epoch with set_epoch"):
        dataset.set_epoch(1)
    dataset.set_epoch(0)
    longer = gs.ShufflingDataset(TABLE, 2, 1, 2, 0, device="cpu")
    longer.set_epoch(1)
    assert len(first(dataset)) == len(first(longer)) == 2


def test_a_launcher_that_gives_no_rank(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="Pass rank= and world_size="):
        load(NUMBERS)
    assert on_ranks(2, 2)


def test_too_many_rows_for_an_index(monkeypatch):
    monkeypatch.setattr("gpu_shuffle.orders.indexes.MAX_INDEXED", 2)
    table = pa.table({"x": range(4)})
    with pytest.raises(ValueError, match=r"Use Shuffle\(\), which needs none, or take a part .* or split"):
        load(table, order=gs.Stratified("x"))
    assert load(table, order=gs.Shuffle())
    assert load(gs.split(table, [0.5, 0.5])[0], order=gs.Stratified("x"))


def test_a_gpu_that_is_not_there(machine):
    with pytest.raises(ValueError, match="Pass an index below that"):
        load(NUMBERS, device="cuda:9")
    assert load(NUMBERS, device="cuda:0")
