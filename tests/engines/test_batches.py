"""What every device and engine must deliver."""

import pytest

import gpu_shuffle as gs
from tests.support import data


@pytest.mark.parametrize("batch_size", [64, 3], ids=["one handful", "several handfuls"])
def test_every_kind_of_column_stays_with_its_row(tmp_path, device, engine, batch_size):
    table = data.mixed_table(500)
    source = data.write(tmp_path, table, files=3, row_group_size=70)
    with gs.Loader(source, batch_size, columns=data.mixed_columns(), device=device, engine=engine) as loader:
        got = data.columns(loader)
    assert sorted(got["key"]) == list(range(500)) != got["key"]
    want = table.take(got["key"]).to_pydict()
    for name in ("small", "wide", "flag", "word", "vector"):
        assert got[name] == want[name]
    assert got["_row"] == [row[0] for row in got["ids"]] == got["key"]
    assert got["ragged"] == [row or [] for row in want["tokens"]]
    assert got["padded"] == [(row or [])[:5] for row in want["tokens"]]
    assert got["codes"] == [[0 if t % 2 else t // 2 + 1 for t in row or []] for row in want["tokens"]]
    assert got["code"] == [{"w3é": 1, "w1é": 2, "w7é": 3}.get(word, 0) for word in want["word"]]
    assert [row[2:] for row in got["dense"]] == want["vector"]
