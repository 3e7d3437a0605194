"""`gpu-shuffle doctor`, and the rehearsal of `make gpu-check`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_shuffle.backends import choice
from gpu_shuffle.backends.cuda import libraries
from gpu_shuffle.backends.cuda.backend import CudaBackend
from gpu_shuffle.cli import doctor
from gpu_shuffle.cli.main import main
from tests import simulation

ROOT = Path(__file__).parents[2]


@pytest.fixture
def consult(capsys):
    def consult(*options):
        code, text = main(["doctor", "--no-self-test"]), capsys.readouterr().out
        assert ("Healthy." in text) == (code == 0)
        code, result = main(["doctor", "--json", *options]), json.loads(capsys.readouterr().out)
        assert code == (0 if result["ok"] else 1)
        return result, text

    return consult


@pytest.fixture
def no_gpu_packages(tmp_path, monkeypatch):
    def load(name):
        raise ModuleNotFoundError(name=name)

    monkeypatch.setattr(libraries, "load", load)
    monkeypatch.setattr(choice, "_DEVICE_FILES", tmp_path / "nvidia[0-9]*")
    monkeypatch.setattr(doctor, "_KERNEL_DRIVER", tmp_path / "version")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_a_machine_without_a_gpu_is_healthy(no_gpu_packages, consult):
    result, text = consult()
    assert (result["ok"], result["driver"], result["versions"]["cupy"]) == (True, None, None)
    assert "cpu, because no GPU was found" in text


def test_a_gpu_without_its_packages_is_not(tmp_path, no_gpu_packages, consult):
    (tmp_path / "nvidia0").touch()
    (tmp_path / "version").write_text("NVRM version:   580.1\nGCC version: 12\n")
    result, text = consult()
    assert (result["ok"], result["driver"]) == (False, "NVRM version: 580.1")
    assert 'There is a GPU, but cupy is not installed. Run pip install "gpu-shuffle[cu13]"' in text


def test_a_broken_requirement_is_named(monkeypatch, consult):
    monkeypatch.setitem(sys.modules, "numba", None)
    result, text = consult()
    assert not result["ok"]
    assert "numba fails to import" in text


def test_a_gpu_passes_the_self_test(gpu, consult):
    result, text = consult()
    assert (result["problems"], result["device"], result["self_test"]) == ([], "cuda:0", "passed")
    assert (result["decoder"] == "cuDF") == simulation.HAS_RAPIDS
    assert result["gpus"][0]["name"] in text


def test_the_self_test_finds_wrong_bits_and_errors(machine, monkeypatch, consult):
    monkeypatch.setattr(CudaBackend, "look_up", lambda self, lookup, items, hashes: self.xp.zeros(items.size, "int64"))
    assert consult()[0]["problems"] == ["The self-test failed: cuda:0 and the CPU give different known in Resident."]
    monkeypatch.setattr(CudaBackend, "look_up", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in consult()[0]["problems"][0]


def gpu_check(tmp_path, *options, **variables):
    report = tmp_path / "report.txt"
    command = [sys.executable, "-m", "tests.gpu_check", "--report", report, *options]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, check=False)
    return result.returncode, report.read_text()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_gpu_check_rehearsed(tmp_path):
    code, report = gpu_check(
        tmp_path, "--rehearse", "tests/engines/test_batches.py", "tests/backends/cuda/test_epochs.py"
    )
    assert code == 0, report
    for expected in ("REHEARSAL", "self-test    passed", "randperm", " passed in ", "Training: passed"):
        assert expected in report
    assert "not measured" not in report.partition("Target on an H100")[2]


@pytest.mark.slow
def test_gpu_check_fails_where_there_is_no_gpu(tmp_path):
    code, report = gpu_check(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert code == 1
    assert "No GPU can be used" in report
