import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[3] / "examples"


def run(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # On a busy machine, more threads spin waiting for each other.
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def some_shakespeare(shared, tmp_path):
    path = tmp_path / "play.txt"
    path.write_text("".join((shared / "text" / "shakespeare.txt").read_text().splitlines(keepends=True)[:6000]))
    return path


def test_translation_learns_from_every_pair_on_two_ranks(shared):
    pytest.importorskip("tokenizers")
    import torch

    if torch.cuda.device_count() == 1:
        pytest.skip("two ranks need two GPUs, or none")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = run(*torchrun, EXAMPLES / "translation.py", "--epochs=2")
    first, second = re.findall(r"(\d+) pairs in .* held-out loss ([\d.]+)", output)
    assert int(first[0]) == int(second[0]) == round(0.9 * 818)
    assert float(second[1]) < float(first[1])


@pytest.mark.parametrize("options", [[], ["--lanes"]])
def test_the_language_model_beats_letter_frequencies(some_shakespeare, options):
    output = run(EXAMPLES / "language_model.py", some_shakespeare, *options)
    assert float(re.findall(r"([\d.]+) bits a byte", output)[-1]) < 4  # They alone give about 4.8.


def test_the_shuffling_experiment_trains_each_way_and_plots(some_shakespeare, tmp_path):
    pytest.importorskip("matplotlib")
    output = run(EXAMPLES / "shuffling_matters.py", some_shakespeare, "--seeds=2", "--plot", tmp_path / "plot.png")
    losses = [float(loss) for loss in re.findall(r"([\d.]+)  [\d.]+ to", output)]
    assert len(set(losses)) == 4
    assert max(losses) < 3  # Untrained, it is 6 ln 2.
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
