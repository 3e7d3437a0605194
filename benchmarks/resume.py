"""What a resume costs at 99% of an epoch and at 1%, on the tabular workload in the resident engine."""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple

import gpu_shuffle as gs
from benchmarks.common import machine, spread, workload

PERCENTS = (1, 99)


class Checkpoint(NamedTuple):
    state: dict[str, Any]
    next_keys: list[int]


def make_loader(folder: Path, batch_size: int) -> gs.Loader:
    return gs.Loader(folder, batch_size, device="cpu", engine=gs.Resident())


def checkpoints_of(loader: gs.Loader) -> dict[int, Checkpoint]:
    """Taken in an unbroken epoch, each with the batch that followed it."""
    percents = {len(loader) * percent // 100: percent for percent in PERCENTS}
    checkpoints, state = {}, loader.state_dict()
    for step, batch in enumerate(loader):
        if step in percents:
            checkpoints[percents[step]] = Checkpoint(state, batch["key"].tolist())
        state = loader.state_dict()
    return checkpoints


def resume_seconds(loader: gs.Loader, checkpoint: Checkpoint) -> float:
    """From the state to the first batch."""
    began = time.perf_counter()
    loader.load_state_dict(checkpoint.state)
    running = iter(loader)  # Kept, so that stopping its threads is not timed.
    batch = next(running)
    seconds = time.perf_counter() - began
    if batch["key"].tolist() != checkpoint.next_keys:
        raise AssertionError("The resumed batch is not that of the unbroken epoch.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="by default the workload's own size")
    parser.add_argument("--batch-size", type=int, default=25_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    folder = workload("tabular", options.rows)
    seconds: dict[tuple[str, int], list[float]] = {}
    with make_loader(folder, options.batch_size) as loaded:
        if len(loaded) < 100:
            parser.error("An epoch needs at least 100 steps: raise --rows or lower --batch-size.")
        checkpoints = checkpoints_of(loaded)
        print(f"{loaded.num_rows:,} rows in batches of {options.batch_size:,}, on {machine()}")
        for repeat in range(options.repeats):
            for percent in PERCENTS[:: -1 if repeat % 2 else 1]:
                with make_loader(folder, options.batch_size) as new:
                    for name, loader in [("a loader that has loaded", loaded), ("a new loader", new)]:
                        seconds.setdefault((name, percent), []).append(resume_seconds(loader, checkpoints[percent]))
    for (name, percent), values in sorted(seconds.items()):
        figures = "{median:9.2f} ms ({min:.2f} to {max:.2f})".format(**spread([1000 * value for value in values]))
        print(f"{name:<25} at {percent:2}%: {figures}")


if __name__ == "__main__":
    main()
