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


@pytest.fixture
def torchrun():
    import torch

    if torch.cuda.device_count() == 1:
        pytest.skip("two ranks need two GPUs, or none")
    return ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def test_the_chat_model_learns_and_resumes_on_other_ranks(shared, torchrun, tmp_path):
    def losses(launcher, folder, *options):
        output = run(*launcher, EXAMPLES / "chat_model.py", tmp_path / folder, "--steps=100", *options)
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): ([\d.]+) bits", output)}

    unbroken = losses([], "unbroken")
    resumed = (
        losses(torchrun, "resumed", "--stop-at=30")
        | losses([], "resumed", "--stop-at=120")
        | losses(torchrun, "resumed")
    )
    assert list(unbroken) == [1, 50, 100, 101, 150, 200]
    assert resumed == pytest.approx(unbroken, abs=0.01)
    assert unbroken[100] < unbroken[1] - 3
    assert unbroken[200] < unbroken[101] - 0.5


def test_translation_learns_from_every_pair_on_two_ranks(shared, torchrun):
    pytest.importorskip("tokenizers")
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
