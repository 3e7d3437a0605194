"""Starting contestants, the heavy peers each in an environment of its own."""

import atexit
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]

PEERS = {
    "Ray Data": ["ray[data]==2.61.* aiohttp pydantic"],
    "Merlin": [
        # Its own requirements bring RAPIDS packages, which it does not need on the CPU.
        "--no-deps merlin-core==23.8.0 merlin-dataloader==23.8.0",
        "numpy<2 pyarrow==14.0.2 pandas<1.6 dask==2023.7.1 distributed==2023.7.1 numba betterproto<2 npy-append-array "
        "tensorflow-metadata tqdm pynvml<11.5",
    ],
    "Petastorm": ["petastorm==0.13.1 numpy<2 pyarrow==14.0.2 pandas<2.3"],
}


def python_for(name: str) -> str:
    if name not in PEERS:
        return sys.executable
    folder = ROOT / f".venv-{name.split(maxsplit=1)[0].lower()}"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for requirements in ("torch==2.13.0", *PEERS[name]):
            subprocess.run([folder / "bin/pip", "install", "--quiet", *requirements.split()], check=True)
        (folder / "ready").touch()
    return str(folder / "bin/python")


@cache
def checkout(commit: str) -> Path:
    """A folder with that commit's package, and today's benchmarks."""
    folder = Path(tempfile.mkdtemp(prefix="gpu_shuffle-"))
    atexit.register(shutil.rmtree, folder)
    archive = subprocess.run(["git", "archive", commit, "gpu_shuffle"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    (folder / "benchmarks").symlink_to(ROOT / "benchmarks")
    return folder


@contextmanager
def contestant(label: str, task: dict[str, Any]) -> Iterator[Callable[[str], Any]]:
    """A function that sends a command to a `worker.Worker` and returns its answer.

    The label is a contestant's name, or "gpu_shuffle at" a commit.
    """
    name, _, commit = label.partition(" at ")
    folder = checkout(commit) if commit else ROOT
    command, env = [python_for(name), "-m", "benchmarks.contest.worker", name, json.dumps(task)], dict(os.environ)
    with tempfile.TemporaryDirectory() as home:
        if name == "Ray Data":
            # With no network and this file, Ray's start-up neither can nor tries to ask which cloud it is in.
            (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
            env |= {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
            command = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"]), *command]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=folder, env=env, text=True, **pipes) as process:

            def ask(request: str) -> Any:
                print(request, file=process.stdin, flush=True)
                answer = process.stdout.readline()
                if not answer:
                    raise RuntimeError(f"{name} failed in {request}; its error is above.")
                return json.loads(answer)

            ask("peak_bytes")  # Its imports must not overlap another's measurements.
            yield ask
