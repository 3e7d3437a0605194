"""Check the CUDA back end on this machine's GPU, into one report file. It installs and fetches nothing.

python -m tests.gpu_check [--rehearse] [TESTS ...]
"""

import argparse
import importlib.util
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.targets import MEASURED, TARGETS

ROOT = Path(__file__).parents[1]
CLUSTER_TESTS = "tests/engines/cluster/test_gpu.py"
# The most that each step may take. They add up to under 8 minutes, and the first two to 2.
SECONDS = {
    "Machine and self-test": 50,
    "Gathers": 70,
    "Speed": 60,
    "Tests on the GPU": 170,
    "A dask-cuda cluster": 60,
    "Training": 60,
}
FIRST = "tests/backends/cuda"  # In case time runs out.


def suite():
    """The files with tests that take a device. Others may import packages that a GPU machine lacks."""
    takes_device = re.compile(r"^def test_\w+\([^)]*\b(cuda|device|gpu|machine)\b", re.MULTILINE)
    files = sorted(ROOT.glob("tests/**/test_*.py"), key=lambda path: (ROOT / FIRST not in path.parents, path))
    return [str(path.relative_to(ROOT)) for path in files if takes_device.search(path.read_text())]


def importable(files):
    """pytest collects a file that it is given, whatever its folder's conftest says."""
    return [name for name in files if not (Path(name).parent == Path(CLUSTER_TESTS).parent and missing("distributed"))]


def missing(*packages):
    absent = [name for name in packages if importlib.util.find_spec(name) is None]
    return f"{' and '.join(absent)} not installed" if absent else None


def module(name, *arguments, simulated):
    if not simulated:
        return ["-m", name, *arguments]
    run = f"import runpy, tests.simulation as s; s.install(); runpy.run_module({name!r}, run_name='__main__')"
    return ["-c", run, *arguments]


def pytest(*paths, parallel=False):
    # The machine has whatever libraries and plugins it has, so their complaints are no failures.
    allowed = "DeprecationWarning", "pytest.PytestConfigWarning", "pytest.PytestUnknownMarkWarning"
    options = ["-q", "-rfE", "--tb=short", "-o", "addopts=", "-p", "no:cacheprovider"]
    if parallel and not missing("xdist"):
        options += ["-n", str(min(8, len(os.sched_getaffinity(0))))]
    return ["-m", "pytest", *options, *(f"-Wignore::{warning}" for warning in allowed), *paths]


class Report:
    def __init__(self, path, rehearse):
        self.path, self.outcomes, self.lines = path, {}, []
        inherited = {name: value for name, value in os.environ.items() if name != "CI"}  # Or ../shared is needed.
        self.environment = inherited | {
            "PYTHONUNBUFFERED": "1",
            "GPU_CHECK": "rehearsal" if rehearse else "real",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        }
        path.write_text("")

    def write(self, text):
        """At once, so that a run that is cut short leaves what it had."""
        print(text, flush=True)
        self.lines.append(text)
        with self.path.open("a") as file:
            print(text, file=file)

    def step(self, title, arguments, why_not=None):
        self.write(f"\n== {title}")
        began = time.monotonic()
        self.outcomes[title] = f"not run: {why_not}" if why_not else self._run(arguments, SECONDS[title])
        self.write(f"-- {self.outcomes[title]} ({time.monotonic() - began:.0f} s)")

    def _run(self, arguments, seconds):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        command, late = [sys.executable, *arguments], threading.Event()
        with subprocess.Popen(command, cwd=ROOT, env=self.environment, process_group=0, **options) as process:

            def end(how):
                late.set()
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, how)

            # Interrupted first, so that pytest reports the failures that it has.
            timers = [
                threading.Timer(seconds - 8, end, [signal.SIGINT]),
                threading.Timer(seconds, end, [signal.SIGKILL]),
            ]
            for timer in timers:
                timer.daemon = True
                timer.start()
            try:
                for line in process.stdout:
                    self.write(line.rstrip())
                process.wait()
            finally:
                was_late = late.is_set()
                for timer in timers:
                    timer.cancel()
                end(signal.SIGKILL)
        if was_late:
            return f"FAILED: cut short after {seconds} s"
        return f"FAILED with exit code {process.returncode}" if process.returncode else "passed"

    def found(self, prefix):
        """The rest of the latest line that starts so."""
        return next((line.removeprefix(prefix).strip() for line in self.lines[::-1] if line.startswith(prefix)), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "tests", nargs="*", default=importable(suite()), help="where to look for the cases on real CUDA"
    )
    parser.add_argument("--rehearse", action="store_true", help="use the simulation in place of a GPU")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-check-report.txt")
    args = parser.parse_args()
    report, rehearse = Report(args.report, args.rehearse), args.rehearse
    report.write(f"gpu_shuffle GPU check, {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}")
    if rehearse:
        report.write("REHEARSAL: the device is simulated. Nothing here ran on a GPU.")

    report.step("Machine and self-test", module("gpu_shuffle.cli.main", "doctor", simulated=rehearse))
    if (report.found("back end") or "").startswith("cpu"):
        report.write("\nNo GPU can be used, so nothing was checked. --rehearse uses the simulation.")
        return 1

    small = ["--rows", "20000"] if rehearse else []
    report.step("Gathers", module("benchmarks.gpu_targets", "gathers", *small, simulated=rehearse))
    report.step("Speed", module("benchmarks.gpu", *small, simulated=rehearse))
    report.step("Tests on the GPU", pytest("-m", "not slow", *args.tests, parallel=True), missing("pytest"))
    no_cluster = "it needs a real GPU" if rehearse else missing("pytest", "dask_cuda")
    report.step("A dask-cuda cluster", pytest(CLUSTER_TESTS), no_cluster)
    report.step("Training", module("benchmarks.gpu_targets", "training", *small, simulated=rehearse))

    report.write(f"\n== Summary, on {report.found('GPU 0')}")
    for title, outcome in report.outcomes.items():
        report.write(f"{title}: {outcome}")
    if (decoder := report.found("decoder")) != "cuDF":
        report.write(f"cuDF's decoder and frames were not checked: the decoder is {decoder}.")
    report.write(f"\n{'':<50}{'Target on an H100':>18}  Measured")
    for name, target in TARGETS.items():
        report.write(f"{name:<50}{target:>18}  {report.found(f'{MEASURED}{name}:') or 'not measured'}")
    return int(any(outcome.startswith("FAILED") for outcome in report.outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
