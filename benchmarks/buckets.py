"""The bucket engine on the tabular workload: its memory as the data grows, and its speed through spill files."""

import argparse
import multiprocessing
import os
import tempfile
import time
import warnings
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gpu_shuffle as gs
from benchmarks.common import BUILD, machine, spread, workload
from benchmarks.contest.contestants import Task, torch_one_matrix
from benchmarks.contest.memory import reset_peak, status_bytes
from gpu_shuffle.common.checks import byte_count

BATCH_SIZE = 25_000
PACKED_ROW, SPILLED_ROW, DECODED_ROW = 40, 44, 168


def loader_for(folder: Path, limit: str, batch_size: int = BATCH_SIZE, cache_dir: Path | None = None) -> gs.Loader:
    engine = gs.Buckets(memory_limit=limit, spill_dir=BUILD / "spill")
    return gs.Loader(folder, batch_size, device="cpu", engine=engine, cache_dir=cache_dir)


def within_limit(folder: Path, limit: str, batch_size: int, cache_dir: Path | None, epochs: int) -> str:
    """Run in a fresh process. Idle means with the libraries and kernels loaded."""
    with loader_for(workload("tabular", 1000), limit, batch_size) as small:
        deque(small, maxlen=0)
    reset_peak()
    idle, seconds = status_bytes("VmRSS"), []
    with loader_for(folder, limit, batch_size, cache_dir) as loader:
        rows = loader.num_rows
        for _ in range(epochs):
            began, total = time.perf_counter(), sum(int(batch["key"].numpy().sum()) for batch in loader)
            seconds.append(time.perf_counter() - began)
            if total != rows * (rows - 1) // 2:
                raise AssertionError("The keys of an epoch do not add up.")
    peak, allowed = status_bytes("VmHWM") - idle, byte_count("limit", limit)
    later = [1e9 * one / rows for one in seconds[1:]]
    return (
        f"{rows:>12,} rows, {rows * DECODED_ROW / 1e9:4.1f} GB decoded, packed {rows * PACKED_ROW / allowed:6.1f} x "
        f"the limit: peak {peak / 1e6:4.0f} MB ({peak / allowed:.2f} x), first epoch {seconds[0]:5.1f} s, "
        f"later {sum(later) / len(later):.0f} ns a row ({min(later):.0f}-{max(later):.0f})"
    )


def disk_alone(rows: int) -> str:
    """What an epoch spills, written in sequence and synced, and then read back in sequence."""
    piece, pieces = bytearray(os.urandom(4 << 20)), rows * SPILLED_ROW // (4 << 20)
    with tempfile.TemporaryFile(dir=BUILD / "spill", buffering=0) as file:
        began = time.perf_counter()
        for _ in range(pieces):
            file.write(piece)
        os.fsync(file.fileno())
        written = time.perf_counter()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        while file.readinto(piece):
            pass
        writing, reading = (1e9 * seconds / rows for seconds in (written - began, time.perf_counter() - written))
    return f"The disk alone, for what {rows:,} rows spill: {writing:.0f} ns a row to write, {reading:.0f} to read"


def speed(limit: str, repeats: int) -> None:
    folder = workload("tabular")
    with loader_for(folder, limit) as loader:
        names = list(next(iter(loader)))
        by_hand = torch_one_matrix(Task(str(folder), BATCH_SIZE, {name: name for name in names}))
        ours, theirs, run = [], [], 8
        for _ in range(repeats):
            # Timed over several epochs from one on which nothing was done ahead, so no map pass is free.
            began = time.perf_counter()
            loader.set_epoch(loader.epoch + 100)
            for _ in range(run):
                deque(loader, maxlen=0)
            ours.append(run * loader.num_rows / (time.perf_counter() - began) / 1e6)
            time.sleep(0.5)  # The epoch that was begun ahead must not slow the other loop.
            began = time.perf_counter()
            deque(by_hand(0), maxlen=0)
            theirs.append(loader.num_rows / (time.perf_counter() - began) / 1e6)
        for label, speeds in (("Buckets, through spill files", ours), ("hand-written, in memory", theirs)):
            print("{:>30}: {median:.1f} M rows/s ({min:.1f}-{max:.1f})".format(label, **spread(speeds)))
    step_seconds = 2 * BATCH_SIZE / (spread(theirs)["median"] * 1e6)
    with loader_for(folder, limit) as loader:
        for _ in range(10):
            for _ in loader:
                time.sleep(step_seconds)  # As a trainer does while its GPU works.
        print(f"A trainer at half the hand-written pace waits {loader.stats()['wait_fraction']:.2%} of 10 epochs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", default="64MB")
    parser.add_argument("--rows", type=int, nargs="*", default=[18_000_000], help="180000000 is 30 GB decoded")
    parser.add_argument("--batch-size", type=int, default=BATCH_SIZE, help="for --rows")
    parser.add_argument("--cache-dir", type=Path, help="for --rows")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5, help="of the speed comparison; 0 leaves it out")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    warnings.filterwarnings("ignore", "This loader repeats the shuffle")
    print(f"{machine()}, memory_limit {arguments.limit}")
    if arguments.repeats:
        speed(arguments.limit, arguments.repeats)
    for rows in arguments.rows:
        folder = workload("tabular", rows)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            settings = arguments.limit, arguments.batch_size, arguments.cache_dir, arguments.epochs
            print(fresh.submit(within_limit, folder, *settings).result(), flush=True)
    if arguments.rows:
        print(disk_alone(max(arguments.rows)))


if __name__ == "__main__":
    main()
