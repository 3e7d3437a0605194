import io
import sys

import pytest

import gpu_shuffle as gs
from gpu_shuffle.storage import loading
from tests.support import data


@pytest.mark.parametrize(("terminal", "rank", "shown"), [(True, 0, True), (True, 1, False), (False, 0, False)])
def test_the_bar_shows_only_on_a_terminal_and_rank_0(tmp_path, monkeypatch, terminal, rank, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(loading, "_PROGRESS_DELAY", 0)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", str(rank))
    with gs.Loader(data.keys(tmp_path, 100), 10, device="cpu") as loader:
        list(loader)
    assert ("Loading" in stream.getvalue()) == shown
