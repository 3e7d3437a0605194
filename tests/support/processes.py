"""Running the programs of tests/support/jobs, with process groups that listen on loopback only."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 500  # Seconds. Importing a framework in several processes is slow on a busy machine.

_QUIET = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT),
}


def job(name):
    return ["-m", f"tests.support.jobs.{name}"]


@contextmanager
def python(arguments, folder, **variables):
    """A Python process working in `folder`, with its output on a pipe. None of its family outlives the block."""
    environment = os.environ | _QUIET | {name: str(value) for name, value in variables.items()}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *map(str, arguments)], cwd=folder, env=environment, **options) as process:
        try:
            yield process
        finally:
            kill(process)


def kill(process):
    """`kill -9` for the process and all that it started."""
    import psutil

    if process.poll() is None:
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def finish(process, patience=PATIENCE):
    output, _ = process.communicate(timeout=patience)
    assert process.returncode == 0, output
    return output


def wait_for(process, line, times=1):
    output = ""
    while output.count(line) < times:
        more = process.stdout.readline()
        assert more, output
        output += more


@contextmanager
def rendezvous():
    """The variables that lead ranks to a store served from here. A rank's own would listen on every interface."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    yield {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": "True"}


def run_ranks(name, folder, world_size=2):
    """What each rank of a job reported."""
    with rendezvous() as variables, ExitStack() as stack:
        variables |= {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
        ranks = [python(job(name), folder, RANK=rank, LOCAL_RANK=rank, **variables) for rank in range(world_size)]
        for process in list(map(stack.enter_context, ranks)):
            finish(process)
    return reports(folder, world_size)


def report(rank, value):
    Path(f"report-{rank}.json").write_text(json.dumps(value))


def reports(folder, world_size):
    return [json.loads((folder / f"report-{rank}.json").read_text()) for rank in range(world_size)]
