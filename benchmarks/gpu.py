"""A resident epoch on the GPU beside plain torch, and what loading costs there.

python -m benchmarks.gpu [--rows N] [--repeats N]
"""

import argparse
import os
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet as pq
import torch

import gpu_shuffle as gs
from benchmarks.common import workload
from gpu_shuffle.backends.choice import Device
from gpu_shuffle.backends.cuda.backend import why_no_decoder

BATCH_SIZES = 250_000, 25_000, 1024
Batch = dict[str, torch.Tensor]


def seconds(contestants: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Interleaved medians, after one round that warms up."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(repeats + 1):
        for name, work in contestants.items():
            torch.cuda.synchronize()
            began = time.perf_counter()
            work()
            torch.cuda.synchronize()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def by_hand(table: Batch, batch_size: int) -> Iterator[Batch]:
    for rows in torch.randperm(len(table["key"]), device=table["key"].device).split(batch_size):
        yield {name: column.index_select(0, rows) for name, column in table.items()}


def drain(batches: Callable[[], Iterator[Batch]]) -> None:
    for _ in batches():
        pass


def check(batches: Iterator[Batch], table: Batch) -> None:
    keys = []
    for batch in batches:
        keys.append(batch["key"])
        if not all(torch.equal(batch[name], column[batch["key"]]) for name, column in table.items()):
            raise SystemExit("A batch's columns are not those of its keys.")
    if not torch.equal(torch.cat(keys).sort().values, table["key"]):
        raise SystemExit("An epoch did not give every row once.")


def epochs(folder: Path, table: Batch, repeats: int) -> Iterator[tuple[str, str]]:
    rows, nbytes = len(table["key"]), sum(column.nbytes for column in table.values())
    source, target = (torch.empty(nbytes, dtype=torch.uint8, device=table["key"].device) for _ in range(2))
    for batch_size in BATCH_SIZES:
        with gs.Loader(folder, batch_size, device="cuda", engine=gs.Resident()) as loader:
            loops = {"gpu_shuffle": loader.__iter__, "randperm + index_select": partial(by_hand, table, batch_size)}
            for loop in loops.values():
                check(loop(), table)
            contestants = {name: partial(drain, loop) for name, loop in loops.items()}
            found = seconds(contestants | {"device-to-device copy": partial(target.copy_, source)}, repeats)
        for name, took in found.items():
            speed = f"{rows / took / 1e6:9.1f} M rows/s {nbytes / took / 1e9:8.1f} GB/s"
            yield f"batch {batch_size:,}: {name}", f"{speed}  {took / found['gpu_shuffle']:6.2f} x our time"


def load(folder: Path) -> None:
    with gs.Loader(folder, BATCH_SIZES[0], device="cuda", engine=gs.Resident()) as loader:
        next(iter(loader))


def peak_bytes(work: Callable[[], object]) -> int:
    """The most GPU memory that was taken during `work`, sampled every millisecond."""
    backend, done = Device.choose("cuda").open(1), threading.Event()
    free = [backend.memory().free]

    def watch() -> None:
        while not done.wait(0.001):
            free.append(backend.memory().free)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return free[0] - min(free)


def loading(folder: Path, table: Batch, repeats: int) -> Iterator[tuple[str, str]]:
    """With each decoder: the time to a first batch, the peak memory, and whether it overlaps training."""
    device, nbytes = table["key"].device, sum(column.nbytes for column in table.values())
    weights = torch.ones((4096 if device.type == "cuda" else 64,) * 2, device=device)

    def train(steps: int) -> None:
        for _ in range(steps):
            weights @ weights

    def both(steps: int) -> None:
        with gs.Loader(folder, BATCH_SIZES[0], device="cuda", engine=gs.Resident()) as loader:
            loader.start()
            train(steps)
            next(iter(loader))

    for decoder in ["pyarrow"] if why_no_decoder() else ["cudf", "pyarrow"]:
        with patch.dict(os.environ, GPU_SHUFFLE_DECODER=decoder):
            first = seconds({"load": partial(load, folder), "step": partial(train, 1)}, 1)
            steps = min(1000, round(first["load"] / first["step"]))
            work = {"load": partial(load, folder), "train": partial(train, steps), "both": partial(both, steps)}
            took = seconds(work, repeats)
            peak = peak_bytes(partial(load, folder))
        yield f"{decoder}: first batch", f"{took['load']:.3f} s"
        yield f"{decoder}: peak GPU memory", f"{peak / 1e6:.0f} MB, {peak / nbytes:.2f} of the decoded table"
        yield (
            f"{decoder}: loading beside training",
            f"{took['both']:.3f} s; in turn {took['load'] + took['train']:.3f} s",
        )


def allocating(repeats: int) -> Iterator[tuple[str, str]]:
    backend, count = Device.choose("cuda").open(1), 20

    def allocate(pooled: bool) -> None:
        with backend.foreground():
            for _ in range(count):
                backend.slab(1 << 22)
                if not pooled:
                    backend.trim()

    work = {"from the pool": partial(allocate, True), "from the driver": partial(allocate, False)}
    for name, took in seconds(work, repeats).items():
        yield f"4 MiB {name}", f"{took / count * 1e6:.1f} us"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This loader repeats the shuffle")
    folder = workload("tabular", args.rows)
    with gs.Loader(folder, 1, columns=["key"], device="cuda") as loader:
        device = next(iter(loader))["key"].device
    stored = pq.read_table(folder).sort_by("key")
    table = {name: torch.tensor(stored[name].to_numpy(), device=device) for name in stored.column_names}
    print(f"The tabular workload, {args.rows:,} rows; medians of {args.repeats}. Bytes are those of the batches.")
    for measured in (
        epochs(folder, table, args.repeats),
        loading(folder, table, args.repeats),
        allocating(args.repeats),
    ):
        for name, figure in measured:
            print(f"{name:<42} {figure if device.type == 'cuda' else 'ran, but the device is simulated'}", flush=True)


if __name__ == "__main__":
    main()
