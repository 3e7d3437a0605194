"""gpu_shuffle on the CPU beside hand-written torch loops, Polars and, on request, other loaders.

Each contestant has a process of its own, and they take turns an epoch at a time, so that a busy moment
of the machine hits all alike. Every contestant's output is checked.
"""

import argparse
import json
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from benchmarks.common import BUILD, machine, spread, workload
from benchmarks.contest.chart import draw
from benchmarks.contest.processes import PEERS, contestant
from gpu_shuffle.cli.workloads import WORKLOADS

OURS = "gpu_shuffle"
HAND_WRITTEN = ("torch, one matrix", "torch, per column")
YARDSTICKS = ("plain copy", "read_table")
FRESH_PROCESSES = 5


class Case(NamedTuple):
    workload: str
    batch_size: int
    times_the_rows: int = 1


CASES = {
    "tabular": Case("tabular", 25_000),
    "tabular-1024": Case("tabular", 1024),
    "skip-gram": Case("skip-gram", 4096),
    "flights": Case("flights", 1024),
    "criteo": Case("criteo", 16_384),
    "embeddings": Case("embeddings", 1024),
    "tokens": Case("tokens", 1024),
    "unpackable": Case("unpackable", 25_000),
}


def task_for(case: Case, scale: float) -> tuple[dict[str, Any], int]:
    rows = int(WORKLOADS[case.workload].rows * scale) * case.times_the_rows
    folder = workload(case.workload, rows)
    names = pq.read_schema(folder / "part-0.parquet").names
    outputs: dict[str, Any] = {name: name for name in names}
    if case.workload == "criteo":
        stacks = {kind: [name for name in names if name.startswith(kind)] for kind in ("dense", "id")}
        outputs = {"key": "key", **stacks, "label": "label"}
    if case.workload == "flights":  # The columns that every contestant can give as they are.
        numbers = "key year month day sched_dep_time sched_arr_time flight distance hour minute"
        outputs = {name: name for name in numbers.split()}
    return {"folder": str(folder), "batch_size": case.batch_size, "outputs": outputs}, rows


def run_case(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    task, rows = task_for(CASES[name], arguments.scale)
    peers = list(PEERS) if arguments.peers and name == "tabular" else []
    ours = [OURS, *(f"{OURS} at {commit}" for commit in arguments.beside)]
    loaders = [*ours, *HAND_WRITTEN, "Polars", *peers]
    jobs = dict.fromkeys([*loaders, *YARDSTICKS], (task, rows))
    if name == "tabular":
        jobs[f"{OURS}: ten times the rows"] = task_for(CASES[name]._replace(times_the_rows=10), arguments.scale)
    samples: dict[str, dict[str, list[float]]] = {label: defaultdict(list) for label in jobs}
    for _ in range(FRESH_PROCESSES - 1 if name == "tabular" else 0):
        for label in (*ours, "read_table"):
            with contestant(label, task) as ask:
                samples[label]["first_batch_seconds"].append(ask("first_batch"))
    with ExitStack() as stack:
        asks = {label: stack.enter_context(contestant(label.split(":")[0], own)) for label, (own, _) in jobs.items()}
        for label, ask in asks.items():
            samples[label]["first_batch_seconds"].append(ask("first_batch"))
            if label in HAND_WRITTEN:
                ask("tune")
        for _ in range(arguments.repeats):
            for label, ask in asks.items():
                if label != "read_table":
                    seconds, cpu_seconds = ask("epoch")
                    samples[label]["rows_a_second"].append(jobs[label][1] / seconds)
                    samples[label]["cpu_seconds"].append(cpu_seconds)
        for label, ask in asks.items():
            samples[label]["peak_bytes"].append(ask("peak_bytes"))
        for _ in range(FRESH_PROCESSES):
            for label in (*ours, "read_table"):
                samples[label]["first_batch_again_seconds"].append(asks[label]("first_batch"))
        for label in loaders:
            samples[label]["share_waiting"].append(asks[label]("waiting"))
            samples[label]["slices_in_a_batch"].append(asks[label]("check"))
    results = {label: {key: spread(values) for key, values in own.items()} for label, own in samples.items()}
    decoded_bytes = pq.read_table(task["folder"], columns=_columns(task)).nbytes
    ratios = _ratios(results, decoded_bytes)
    results.pop(f"{OURS}: ten times the rows", None)
    return {"rows": rows, "decoded_bytes": decoded_bytes, "contestants": results, "ratios": ratios}


def _columns(task: dict[str, Any]) -> list[str]:
    return [name for names in task["outputs"].values() for name in ([names] if isinstance(names, str) else names)]


def _ratios(results: dict[str, Any], decoded_bytes: int) -> dict[str, float]:
    def ratio(other: str, key: str = "rows_a_second") -> float:
        return results[OURS][key]["median"] / results[other][key]["median"]

    return {
        "speed to the best hand-written loop": min(map(ratio, HAND_WRITTEN)),
        **{f"speed to {other}": ratio(other) for other in results if other not in (OURS, "read_table", *HAND_WRITTEN)},
        "first batch to read_table, in a fresh process": ratio("read_table", "first_batch_seconds"),
        "first batch to read_table, again": ratio("read_table", "first_batch_again_seconds"),
        **{
            f"first batch to {other}, again": ratio(other, "first_batch_again_seconds")
            for other in results
            if other.startswith(f"{OURS} at ")
        },
        "peak memory to decoded size": results[OURS]["peak_bytes"]["median"] / decoded_bytes,
    }


def show(title: str, case: dict[str, Any]) -> None:
    columns = {
        "first_batch_seconds": ("first s", "{:.2f}", 1),
        "cpu_seconds": ("CPU s", "{:.3f}", 1),
        "peak_bytes": ("peak MB", "{:.0f}", 1e6),
        "share_waiting": ("waiting", "{:.1%}", 1),
        "slices_in_a_batch": ("mixing", "{:.0%}", 1),
    }
    print(f"\n{title:<28}{'M rows/s (range)':>24}", *(f"{heading:>8}" for heading, _, _ in columns.values()))
    for label, own in case["contestants"].items():
        speed = {key: value / 1e6 for key, value in own.get("rows_a_second", {}).items()}
        cells = [
            form.format(own[key]["median"] / unit) if key in own else "" for key, (_, form, unit) in columns.items()
        ]
        shown = "{median:.1f} ({min:.1f}-{max:.1f})".format(**speed) if speed else ""
        print(f"  {label:<26}{shown:>24}", *(f"{cell:>8}" for cell in cells))
    for label, value in case["ratios"].items():
        print(f"  {value:6.2f}  {label}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", action="store_true", help=f"also install and run {', '.join(PEERS)} on tabular")
    parser.add_argument("--beside", nargs="+", default=[], metavar="COMMIT", help="also run these commits' loaders")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--scale", type=float, default=1.0, help="of each workload's rows")
    parser.add_argument("--out", type=Path, default=BUILD / "benchmark", help="gets .json and .png added")
    arguments = parser.parse_args()
    results: dict[str, Any] = {"machine": machine(), "cases": {}}
    for name in arguments.cases:
        title = f"{CASES[name].workload}, batch {CASES[name].batch_size:,}"
        results["cases"][title] = run_case(name, arguments)
        show(title, results["cases"][title])
    arguments.out.with_suffix(".json").write_text(json.dumps(results, indent=1))
    draw(results, arguments.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
