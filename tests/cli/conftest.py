import json

import pytest

from gpu_shuffle.cli.main import main


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and gives its exit code, output and errors."""

    def run(*words):
        try:
            code = main(list(map(str, words)))
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def result(command):
    """Runs a command that must succeed, and gives its result, read as strict JSON."""

    def run(*words):
        code, out, err = command(*words, "--json")
        assert code == 0, err
        return json.loads(out, parse_constant=pytest.fail)

    return run
