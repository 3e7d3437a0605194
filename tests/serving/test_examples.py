import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def output_of(example, monkeypatch, *arguments):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Torch's threads spin, which a busy machine pays for dearly.
    script = Path(__file__).parents[2] / "examples" / example
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_torchrecs_dlrm_learns_from_jagged_batches(monkeypatch):
    (area,) = re.findall(r"AUC ([\d.]+)", output_of("dlrm.py", monkeypatch, "--epochs", "1"))
    assert float(area) > 0.72  # Guessing gives 0.5.


def test_the_next_item_model_beats_popularity_and_is_served(monkeypatch):
    *_, trained, served = output_of("next_item.py", monkeypatch, "--epochs", "2").splitlines()
    ours, popular = map(int, re.findall(r"(\d+)%", trained))
    assert ours > popular + 25
    assert {"LAX", "SFO"} <= set(served.partition(":")[2].split())
