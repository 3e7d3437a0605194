"""The cluster engine beside Dask's own shuffle on a random key, and its tasks as data and workers grow.

Both run on one LocalCluster of single-threaded worker processes, from rows that are already in the
workers' memory. Dask only shuffles, which leaves each partition's rows in their input order; the loader
also puts every row in its place and makes the batches. Each epoch's keys are added up and checked.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import torch.distributed as dist
from distributed import Client, LocalCluster, SchedulerPlugin, wait

import gpu_shuffle as gs
from benchmarks.common import machine, workload

BATCH_SIZE = 25_000
EPOCHS = 3


class Counting(SchedulerPlugin):
    """Counts the engine's tasks that workers finish: those that load, and those of epochs."""

    name = "counting"
    loads = takes = 0

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if (start, finish) == ("processing", "memory"):
            self.loads += str(key).startswith("gpu_shuffle_shard")
            self.takes += str(key).startswith("gpu_shuffle_take")


@contextmanager
def cluster_of(workers: int) -> Iterator[tuple[Client, Counting]]:
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=1, memory_limit=None, **local) as cluster,
        Client(cluster) as client,
    ):
        client.register_plugin(Counting())
        yield client, cluster.scheduler.plugins[Counting.name]


def check(total: int, rows: int) -> None:
    if total != rows * (rows - 1) // 2:
        raise AssertionError("The keys of an epoch do not add up.")


def time_epochs(folder: Path) -> tuple[float, list[int]]:
    """On each rank: the seconds of a later epoch, and every epoch's sum of keys."""
    with gs.Loader(folder, BATCH_SIZE, device="cpu", engine=gs.Cluster()) as loader:
        sums = [sum(int(batch["key"].sum()) for batch in loader)]
        dist.barrier()
        began = time.perf_counter()
        sums += [sum(int(batch["key"].sum()) for batch in loader) for _ in range(EPOCHS)]
        dist.barrier()
        return (time.perf_counter() - began) / EPOCHS, sums


def ours(client: Client, folder: Path, rows: int) -> float:
    seconds, sums = zip(*gs.launch(client, time_epochs, folder), strict=True)
    for by_rank in zip(*sums, strict=True):
        check(sum(by_rank), rows)
    return max(seconds)


def with_random_key(frame: pd.DataFrame, seed: int, partition_info: Any = None) -> pd.DataFrame:
    rng = np.random.default_rng([seed, max(0, partition_info["number"])])
    return frame.assign(random=rng.integers(0, 2**62, len(frame)))


def sum_of_keys(frame: pd.DataFrame) -> pd.Series:
    return pd.Series([frame["key"].sum()])


def theirs(frame: dd.DataFrame, method: str, seed: int, rows: int) -> float:
    began = time.perf_counter()
    keyed = frame.map_partitions(with_random_key, seed, meta=frame._meta.assign(random=0))
    shuffled = keyed.shuffle("random", shuffle_method=method, ignore_index=True)
    check(int(shuffled.map_partitions(sum_of_keys, meta=(None, "int64")).compute().sum()), rows)
    return time.perf_counter() - began


def speed(rows: int, workers: int, repeats: int) -> None:
    folder, seconds = workload("tabular", rows), {"gpu_shuffle": [], "Dask, p2p": [], "Dask, tasks": []}
    with cluster_of(workers) as (client, _):
        frame = dd.read_parquet(folder).persist()
        wait(frame)
        for repeat in range(repeats + 1):
            seconds["gpu_shuffle"].append(ours(client, folder, rows))
            for method in ("p2p", "tasks"):
                seconds[f"Dask, {method}"].append(theirs(frame, method, repeat, rows))
    print(f"\n{rows:,} tabular rows on {workers} workers; millions of rows a second, median (least to most):")
    rates = {name: [rows / one / 1e6 for one in times[1:]] for name, times in seconds.items()}  # The first warms up.
    for name, values in rates.items():
        print(f"  {name:<12} {statistics.median(values):6.2f} ({min(values):.2f} to {max(values):.2f})")
    own, *others = map(statistics.median, rates.values())
    print(f"  {own / max(others):.1f} times the faster of Dask's methods")


def one_epoch(folder: Path) -> int:
    with gs.Loader(folder, BATCH_SIZE, device="cpu", engine=gs.Cluster(max_concurrent_epochs=1)) as loader:
        total = sum(int(batch["key"].sum()) for batch in loader)
        dist.barrier()
    return total


def tasks(rows: int, most_workers: int) -> None:
    print(f"\n{'workers':>7} {'rows':>12} {'row groups':>10} {'load tasks':>10} {'tasks an epoch':>14}")
    for workers in range(1, most_workers + 1):
        with cluster_of(workers) as (client, counts):
            for size in (rows // 2, rows, 2 * rows):
                folder, before = workload("tabular", size), (counts.loads, counts.takes)
                check(sum(gs.launch(client, one_epoch, folder)), size)
                groups = sum(pq.ParquetFile(path).num_row_groups for path in folder.glob("*.parquet"))
                loads, takes = counts.loads - before[0], counts.takes - before[1]
                print(f"{workers:>7} {size:>12,} {groups:>10} {loads:>10} {takes:>14}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "tasks"])
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--workers", type=int, default=2, help="tasks are counted for up to one more")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"On {machine()}, with no GPU.")
    if options.only != "tasks":
        speed(options.rows, options.workers, options.repeats)
    if options.only != "speed":
        tasks(options.rows, options.workers + 1)


if __name__ == "__main__":
    main()
