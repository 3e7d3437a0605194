"""The ranks of one machine, as processes, on the tabular workload: one table, killed ranks, and a warm cache."""

import argparse
import logging
import multiprocessing
import random
import shutil
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import xxhash

import gpu_shuffle as gs
from benchmarks.buckets import BATCH_SIZE, PACKED_ROW, loader_for
from benchmarks.common import BUILD, machine, spread, workload

RANKS = 4
CACHE, SPILL = BUILD / "cache", BUILD / "spill"

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["benchmarks.buckets", "gpu_shuffle.loader", "gpu_shuffle.backends.cpu.backend"])


@contextmanager
def started(job: Callable[..., Any], *arguments: Any, ranks: int = RANKS) -> Iterator[list[tuple[Any, Connection]]]:
    """Processes with their imports done, which have just begun `job(rank, barrier, *arguments)` together."""
    ready, barrier, pairs = _context.Barrier(ranks + 1), _context.Barrier(ranks), []
    for rank in range(ranks):
        ours, theirs = _context.Pipe()
        pairs.append((_context.Process(target=_run, args=(theirs, ready, job, rank, barrier, *arguments)), ours))
        pairs[-1][0].start()
        theirs.close()
    ready.wait()
    try:
        yield pairs
    finally:
        for process, _ in pairs:
            process.kill()
            process.join()


def _run(pipe: Connection, ready: Barrier, job: Callable[..., Any], *arguments: Any) -> None:
    warnings.filterwarnings("ignore", "This loader repeats the shuffle")
    if job is not first_batches:
        with loader_for(workload("tabular", 1000), "64MB") as small:  # It loads the kernels.
            deque(small, maxlen=0)
    ready.wait()
    pipe.send(job(*arguments))
    pipe.recv()


def results(job: Callable[..., Any], *arguments: Any, ranks: int = RANKS) -> list[Any]:
    with started(job, *arguments, ranks=ranks) as pairs:
        return [pipe.recv() for _, pipe in pairs]


def counter(path: str, name: str) -> int:
    return next(int(line.split()[1]) for line in Path(path).read_text().splitlines() if line.startswith(f"{name}:"))


def proportional_bytes() -> int:
    return 1024 * sum(counter("/proc/self/smaps_rollup", name) for name in ("Pss_Anon", "Pss_Shmem"))


def hash_of(loader: gs.Loader) -> str:
    state = xxhash.xxh3_128()
    for batch in loader:
        for tensor in batch.values():
            state.update(tensor.numpy().data)
    return state.hexdigest()


def rank_of(folder: Path, rank: int, **options: Any) -> gs.Loader:
    return gs.Loader(folder, BATCH_SIZE, rank=rank, world_size=RANKS, device="cpu", **options)


class DecodedRows(logging.Handler):
    rows = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.rows += int(record.getMessage().split()[1]) if record.getMessage().startswith("Decoded") else 0


def train(rank: int, barrier: Barrier, folder: Path, engine: gs.Engine) -> dict[str, Any]:
    logger, idle = logging.getLogger("gpu_shuffle"), proportional_bytes()
    logger.setLevel(logging.INFO)
    logger.addHandler(decoded := DecodedRows())
    began = time.perf_counter()
    with rank_of(folder, rank, engine=engine) as loader:
        next(iter(loader))
        barrier.wait()
        first = time.perf_counter() - began
        loader.set_epoch(0)
        bits, epochs = hash_of(loader), []
        for _ in range(5):
            barrier.wait()
            began = time.perf_counter()
            deque(loader, maxlen=0)
            barrier.wait()
            epochs.append(time.perf_counter() - began)
        loader._runtime.start().load.trim()  # The slabs of batches are no part of the table.
        barrier.wait()
        held = proportional_bytes() - idle
        barrier.wait()
    return {"first": first, "epoch": spread(epochs)["median"], "held": held, "decoded": decoded.rows, "bits": bits}


def one_table(rows: int, repeats: int) -> None:
    folder, runs = workload("tabular", rows), {"Shared": [], "Resident": []}
    for _ in range(repeats):
        for name, own in runs.items():
            own.append(results(train, folder, getattr(gs, name)()))
    if len({tuple(rank["bits"] for rank in run) for own in runs.values() for run in own}) > 1:
        raise AssertionError("The engines' batches differ.")
    figures = {
        "Proportional set size of all ranks, in P": lambda run: sum(r["held"] for r in run) / (rows * PACKED_ROW),
        "Times that a row is decoded": lambda run: sum(r["decoded"] for r in run) / rows,
        "Seconds until all have a first batch": lambda run: run[0]["first"],
        "Seconds for an epoch": lambda run: run[0]["epoch"],
    }
    print(f"{RANKS} ranks, {rows:,} rows. The batches are equal bit for bit.")
    for label, figure in figures.items():
        shared, private = (spread(list(map(figure, own))) for own in runs.values())
        shown = ("{median:.2f} ({min:.2f}-{max:.2f})".format(**one) for one in (shared, private))
        print("{}: Shared {}, Resident {}: {:.2f} x".format(label, *shown, shared["median"] / private["median"]))


def first_epoch(rank: int, _: Barrier, folder: Path, options: dict[str, Any]) -> tuple[str, float]:
    began = time.perf_counter()
    with rank_of(folder, rank, **options) as loader:
        return hash_of(loader), time.perf_counter() - began


def kills(rows: int, repeats: int) -> None:
    folder, chance = workload("tabular", rows), random.Random(0)
    expected = [bits for bits, _ in results(first_epoch, folder, {"engine": gs.Resident()})]
    buckets = gs.Buckets(memory_limit="64MB", spill_dir=SPILL)
    kinds = {"Shared": {"engine": gs.Shared()}, "The cache": {"cache_dir": CACHE}, "Buckets": {"engine": buckets}}
    for name, options in kinds.items():
        shutil.rmtree(CACHE, ignore_errors=True)
        shared_before = counter("/proc/meminfo", "Shmem")
        seconds = max(seconds for _, seconds in results(first_epoch, folder, options))
        for _ in range(repeats):
            shutil.rmtree(CACHE, ignore_errors=True)
            with started(first_epoch, folder, options) as pairs:
                victims = chance.sample(range(RANKS), chance.randint(1, RANKS - 1))
                for victim in victims:
                    time.sleep(chance.random() * seconds / len(victims))
                    pairs[victim][0].kill()
                if any(pairs[rank][1].recv()[0] != expected[rank] for rank in range(RANKS) if rank not in victims):
                    raise AssertionError(f"With {name}, a rank that was left got other batches.")
        files = [*SPILL.iterdir(), *CACHE.glob("*.draft")]
        left = f"{len(files)} files and {counter('/proc/meminfo', 'Shmem') - shared_before} kB of shared memory"
        print(f"{name}: {repeats} runs with 1 to {RANKS - 1} ranks killed gave the right batches, and left {left}.")


def first_batches(_: int, __: Barrier, folder: Path) -> list[float]:
    """The seconds from making a loader to its first batch: as a new run, and then again with the kernels loaded."""
    seconds = []
    while len(seconds) < 2:
        began = time.perf_counter()
        with gs.Loader(folder, BATCH_SIZE, device="cpu", engine=gs.Shared(), cache_dir=CACHE) as loader:
            next(iter(loader))
            seconds.append(time.perf_counter() - began)
    return seconds


def warm_cache(sizes: list[int], repeats: int) -> None:
    runs = [
        [results(first_batches, workload("tabular", rows), ranks=1)[0] for rows in sizes] for _ in range(1 + repeats)
    ]
    for turn, label in enumerate(["A new run", "A second loader in that process"]):
        figures = [spread([run[size][turn] for run in runs[1:]]) for size in range(len(sizes))]
        for rows, figure in zip(sizes, figures, strict=True):
            shown, ratio = (
                "{median:.3f} s ({min:.3f}-{max:.3f})".format(**figure),
                figure["median"] / figures[0]["median"],
            )
            print(f"{label}, from a cache of {rows * PACKED_ROW / 1e9:.1f} GB: {shown}, {ratio:.2f} x")


def deal(rank: int, barrier: Barrier, folder: Path) -> tuple[int, int]:
    """The bytes that three epochs read and write."""
    engine = gs.Buckets(memory_limit="64MB", spill_dir=SPILL, max_concurrent_epochs=1)
    with rank_of(folder, rank, engine=engine) as loader:
        deque(loader, maxlen=0)
        read, spilled = counter("/proc/self/io", "rchar"), loader.stats()["bytes_spilled"]
        for _ in range(3):
            barrier.wait()
            deque(loader, maxlen=0)
        return counter("/proc/self/io", "rchar") - read, int(loader.stats()["bytes_spilled"] - spilled)


def dealing(rows: int) -> None:
    read, written = (
        sum(own) / (3 * rows * PACKED_ROW) for own in zip(*results(deal, workload("tabular", rows)), strict=True)
    )
    print(
        f"Buckets, {RANKS} ranks, {rows:,} rows: an epoch writes {written:.3f} P and reads {read:.3f} P, which is "
        f"{read - written:.3f} P beside reading back what was written."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["table", "kills", "cache", "dealing"])
    parser.add_argument("--rows", type=int, default=18_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    rows, repeats = arguments.rows, arguments.repeats
    parts = {
        "table": lambda: one_table(rows, repeats),
        "kills": lambda: kills(rows // 9 * 2, 4 * repeats),
        "cache": lambda: warm_cache([10_000_000, 100_000_000], repeats),
        "dealing": lambda: dealing(rows),
    }
    print(machine())
    workload("tabular", 1000)
    for part in arguments.parts:
        parts[part]()


if __name__ == "__main__":
    main()
