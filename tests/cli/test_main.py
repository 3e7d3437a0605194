import json
import subprocess
import sys

import pytest

import gpu_shuffle as gs
from gpu_shuffle.cli import generate
from gpu_shuffle.cli.main import COMMANDS
from tests.support import data


def test_help_lists_every_command_and_each_has_its_own(command):
    code, out, _ = command("--help")
    assert code == 0
    for name in COMMANDS:
        assert f"    {name} " in out
        assert command(name, "--help")[1].startswith(f"usage: gpu-shuffle {name} ")
    assert command() == (2, out, "")


def test_version(command):
    assert command("--version") == (0, f"gpu-shuffle {gs.__version__}\n", "")


def test_help_imports_no_heavy_library():
    words = [sys.executable, "-X", "importtime", "-m", "gpu_shuffle.cli.main", "--help"]
    imports = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "argparse" in loaded
    assert not loaded & {"numpy", "pyarrow", "numba", "torch"}


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["inspct"], 2, "invalid choice: 'inspct'"),
        (["inspect"], 2, "required: PATH"),
        (["bench", "rows", "--batch-size", "0"], 2, "at least 1, got '0'"),
        (["generate", "nothing", "new"], 2, "invalid choice: 'nothing'"),
        (["inspect", "absent"], 1, "absent"),
        (["inspect", "broken.parquet"], 1, "broken.parquet"),
        (["inspect", "rows", "--columns", "kye"], 1, "Did you mean 'key'"),
        (["inspect", "rows", "--device", "tpu"], 1, "'tpu'"),
        (["bench", "rows", "--memory-limit", "lots"], 1, "'lots'"),
        (["bench", "rows", "--engine", "resident", "--memory-limit", "1GB"], 1, "settings of --engine buckets"),
        (["quality", "rows", "--seed", "-1"], 1, "--seed must be at least 0"),
        (["quality", "rows", "--batch-size", "1"], 1, "--batch-size must be at least 2"),
        (["generate", "tabular", "rows"], 1, "not an empty folder"),
    ],
    ids=str,
)
def test_an_error_is_one_line_and_an_exit_code(command, tmp_path, monkeypatch, words, code, message):
    monkeypatch.chdir(tmp_path)
    data.keys(tmp_path / "rows", 10)
    (tmp_path / "broken.parquet").write_bytes(b"PAR1 and no more")
    got, out, err = command(*words)
    assert (got, out, err.count("\n")) == (code, "", 1)
    assert message in err


def test_an_error_can_be_had_as_json_or_with_its_traceback(command, tmp_path):
    code, out, err = command("--json", "inspect", tmp_path / "absent")
    assert (code, json.loads(out)) == (1, {"ok": False, "error": err.removeprefix("gpu-shuffle: error: ").strip()})
    with pytest.raises(FileNotFoundError):
        command("inspect", tmp_path / "absent", "--traceback")


def test_a_result_that_is_not_ok_fails(command, monkeypatch):
    monkeypatch.setattr(generate, "run", lambda args: {"ok": False})
    assert command("generate", "tabular", "anywhere", "--json")[0] == 1
