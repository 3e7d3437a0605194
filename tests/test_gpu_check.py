"""`make gpu-check` fits a short loan of a GPU, whatever goes wrong in it."""

import subprocess
import sys

import pytest

from benchmarks.targets import TARGETS
from tests import gpu_check


def test_the_steps_fit_in_eight_minutes_and_the_first_figures_in_two():
    seconds = list(gpu_check.SECONDS.values())
    assert (sum(seconds) < 480, sum(seconds[:2]) <= 120) == (True, True)


def test_a_step_that_fails_or_hangs_keeps_its_output_and_the_next_one_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "SECONDS", {"fails": 60, "hangs": 10, "passes": 60})
    report = gpu_check.Report(tmp_path / "report.txt", rehearse=True)
    report.step("fails", ["-c", "print('one'); raise SystemExit(3)"])
    report.step("hangs", ["-c", "import time; print('two'); time.sleep(100)"])
    report.step("passes", ["-c", "print('three')"])
    assert list(report.outcomes.values()) == ["FAILED with exit code 3", "FAILED: cut short after 10 s", "passed"]
    assert {"one", "two", "three"} <= set(report.path.read_text().splitlines())


def test_a_machine_with_no_dask_is_given_no_test_that_imports_it(monkeypatch):
    files = ["tests/engines/cluster/test_partitions.py", "tests/test_transform.py"]
    assert set(files) <= set(gpu_check.importable(gpu_check.suite()))
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert gpu_check.importable(files) == files[1:]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_rehearsal_trains_and_gives_no_figure_as_a_gpus(tmp_path):
    report = tmp_path / "report.txt"
    command = [sys.executable, "-m", "tests.gpu_check", "--rehearse", "--report", report, "tests/test_transform.py"]
    result = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    text = report.read_text()
    assert "Resident: in one epoch the loss went" in text
    rows = text.splitlines()[-len(TARGETS) :]
    assert [(row[:50].strip(), row[70:]) for row in rows] == [
        (name, "ran, but the device is simulated") for name in TARGETS
    ]
