"""Check the CUDA back end on this machine's GPU, into one report file. It installs and fetches nothing.

python -m tests.gpu_check [--rehearse] [TESTS ...]
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
SUITE = ["tests/cuda", "tests/behaviour"]
CLUSTER_TESTS = "tests/cluster/test_gpu.py"
STEP_SECONDS = 1800


def missing(*packages):
    absent = [name for name in packages if importlib.util.find_spec(name) is None]
    return f"{' and '.join(absent)} not installed" if absent else None


def module(name, *arguments, simulated):
    if not simulated:
        return ["-m", name, *arguments]
    run = f"import runpy, tests.simulation as s; s.install(); runpy.run_module({name!r}, run_name='__main__')"
    return ["-c", run, *arguments]


def pytest(*paths):
    # The machine has whatever libraries and plugins it has, so their complaints are no failures.
    allowed = "DeprecationWarning", "pytest.PytestConfigWarning", "pytest.PytestUnknownMarkWarning"
    options = ["-q", "-ra", "--tb=short", "-o", "addopts=", "-p", "no:cacheprovider"]
    return ["-m", "pytest", *options, *(f"-Wignore::{warning}" for warning in allowed), *paths]


class Report:
    def __init__(self, path, rehearse):
        self.path, self.outcomes = path, {}
        inherited = {name: value for name, value in os.environ.items() if name != "CI"}  # Or ../shared is needed.
        self.environment = inherited | {
            "GPU_CHECK": "rehearsal" if rehearse else "real",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        }
        path.write_text("")

    def write(self, text):
        """At once, so that a run that is cut short leaves what it had."""
        print(text, flush=True)
        with self.path.open("a") as file:
            print(text, file=file)

    def run(self, arguments):
        options = {"cwd": ROOT, "env": self.environment, "text": True, "errors": "replace", "timeout": STEP_SECONDS}
        return subprocess.run([sys.executable, *arguments], capture_output=True, check=False, **options)

    def step(self, title, arguments, why_not=None):
        self.write(f"\n== {title}")
        if why_not:
            self.outcomes[title] = f"not run: {why_not}"
        else:
            try:
                result = self.run(arguments)
                self.write((result.stdout + result.stderr).rstrip())
                self.outcomes[title] = f"FAILED with exit code {result.returncode}" if result.returncode else "passed"
            except subprocess.TimeoutExpired:
                self.outcomes[title] = f"FAILED: still running after {STEP_SECONDS} s"
        self.write(f"-- {self.outcomes[title]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tests", nargs="*", default=SUITE, help="where to look for the cases on real CUDA")
    parser.add_argument("--rehearse", action="store_true", help="use the simulation in place of a GPU")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-check-report.txt")
    args = parser.parse_args()
    report, rehearse = Report(args.report, args.rehearse), args.rehearse
    report.write(f"gpu_shuffle GPU check, {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}")
    if rehearse:
        report.write("REHEARSAL: the device is simulated. Nothing here ran on a GPU.")

    doctor = module("gpu_shuffle.cli.main", "doctor", simulated=rehearse)
    report.step("Machine and self-test", doctor)
    found = json.loads(report.run([*doctor, "--json", "--no-self-test"]).stdout or "{}")
    if found.get("device", "cpu") == "cpu":
        report.write("\nNo GPU can be used, so nothing was checked. --rehearse uses the simulation.")
        return 1

    # Short steps go first, in case time on the machine is limited.
    small = ["--rows", "4000"] if rehearse else []
    report.step("Speed", module("benchmarks.gpu", *small, simulated=rehearse))
    report.step("Tests on the GPU", pytest(*args.tests), missing("pytest"))
    no_cluster = "it needs a real GPU" if rehearse else missing("pytest", "dask_cuda")
    report.step("A dask-cuda cluster", pytest(CLUSTER_TESTS), no_cluster)
    no_compiler = None if shutil.which(os.environ.get("CXX", "g++")) else "g++ not installed"
    report.step("Counts", ["-m", "benchmarks.gpu_counts", *small], no_compiler)

    report.write("\n== Summary")
    for title, outcome in report.outcomes.items():
        report.write(f"{title}: {outcome}")
    if found["decoder"] != "cuDF":
        report.write(f"cuDF's decoder and frames were not checked: the decoder is {found['decoder']}.")
    return int(any(outcome.startswith("FAILED") for outcome in report.outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
