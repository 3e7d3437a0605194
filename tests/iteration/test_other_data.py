"""A state from the middle of an epoch, loaded over rows that may not be its own."""

import shutil
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import gpu_shuffle as gs
from tests.support import data

OTHER_DATA = "saved over other data"


def state_of(source, steps=2, **options):
    with gs.Loader(source, 4, device="cpu", **options) as loader:
        list(islice(loader, steps))
        return loader.state_dict()


def resumed(source, state, **options):
    with gs.Loader(source, 4, device="cpu", **options) as loader:
        loader.load_state_dict(state)
        return data.columns(loader)


def days(folder, numbers, kind):
    """Files of the same size and range of values."""
    for day in numbers:
        table = pa.table({"x": np.random.default_rng(day).permutation(50) + (day if kind == "csv" else 0)})
        data.write(folder / f"{day}", table.append_column("y", [np.random.default_rng(day).random(50)]))
        pyarrow.csv.write_csv(table, folder / f"{day}.csv")
    return [folder / (f"{day}.csv" if kind == "csv" else f"{day}") for day in numbers]


@pytest.mark.parametrize(("seed", "part"), [(1, 0), (0, 1)])
@pytest.mark.parametrize("wrap", [lambda source: source, lambda source: gs.Windows(source, "key", 1)])
def test_another_split_is_refused(tmp_path, seed, part, wrap):
    source = data.keys(tmp_path, 40)
    state = state_of(wrap(gs.split(source, [0.5, 0.5], seed=0)[0]))
    with pytest.raises(ValueError, match=r"another split.*seek\(1, 0\)"):
        resumed(wrap(gs.split(source, [0.5, 0.5], seed=seed)[part]), state)


def test_the_same_split_resumes_in_any_layout(tmp_path):
    one, other = (gs.split(data.keys(tmp_path / f"{n}", 40, files=n), [0.5, 0.5])[0] for n in (1, 3))
    assert resumed(other, state_of(one))["key"] == resumed(one, state_of(one, 0))["key"][8:]


@pytest.mark.parametrize("kind", ["parquet", "csv"])
@pytest.mark.parametrize("later", [(1, 2, 3), (0, 9, 2), (1, 0, 2)])
def test_other_files_with_the_same_count_warn(tmp_path, later, kind):
    state = state_of(days(tmp_path, (0, 1, 2), kind))
    with pytest.warns(UserWarning, match=OTHER_DATA) as caught:
        resumed(days(tmp_path, later, kind), state)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("values", [np.arange, lambda n: list(map(str, range(n))), lambda n: [[i] for i in range(n)]])
def test_another_frame_warns(values):
    table = pa.table({"x": values(41)})
    with pytest.warns(UserWarning, match=OTHER_DATA):
        resumed(table[1:], state_of(table[:40]))


def test_another_filter_with_the_same_count_warns(tmp_path):
    even, odd = (
        gs.Parquet(data.write(tmp_path, {"key": np.arange(40), "half": np.arange(40) % 2}), filters=[("half", "=", n)])
        for n in (0, 1)
    )
    with pytest.warns(UserWarning, match=OTHER_DATA):
        resumed(odd, state_of(even))


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_files_that_only_moved_pass(tmp_path, kind):
    paths = days(tmp_path / "here", (0, 1), kind)
    state = state_of(paths)
    rest = resumed(paths, state)
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    assert resumed([tmp_path / "there" / path.name for path in paths], state) == rest


def test_new_data_may_start_a_new_epoch(tmp_path):
    state = state_of(days(tmp_path, (0, 1), "parquet"), steps=25)
    assert len(resumed(days(tmp_path, (1, 2), "parquet"), state)["x"]) == 100
