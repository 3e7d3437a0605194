"""Loaders that do and do not agree, on two ranks. Rank 0 finishes each case before rank 1 begins it."""

import os
from pathlib import Path

import numpy as np
import torch.distributed as dist

import gpu_shuffle as gs
from tests.support import data, processes
from tests.support.ranks import key_table

RANK = int(os.environ["RANK"])
FOLDER = data.keys(Path(f"copy-{RANK}"), 24, files=3)
TABLE = key_table(24)


def run(source=TABLE, batch_size=4, **options):
    return data.batches(gs.Loader(source, batch_size, **options))


def seeds_after_an_extra_loader():
    if RANK == 0:
        run(seed=9)
    return run(seed=RANK)


def custom_orders_in_a_later_epoch():
    loader = gs.Loader(TABLE, 4, order=gs.Custom(lambda rows, epoch, _: np.roll(np.arange(len(rows)), epoch * RANK)))
    return [data.batches(loader) for _ in range(2)]


def extra_loaders():
    if RANK == 0:
        run(seed=9)
        run(key_table(40))
    loaders = [gs.Loader(TABLE, 4, seed=seed) for seed in ([5, 0] if RANK == 0 else [0])]
    return data.batches(loaders[-1])


def a_peek():
    loader = gs.Loader(TABLE, 4)
    if RANK == 0:
        next(iter(loader))
    loader.set_epoch(0)
    return data.batches(loader)


def loaders_in_another_order():
    loaders = [gs.Loader(TABLE, 4, seed=seed) for seed in (0, 1)]
    return {seed: data.batches(loaders[seed]) for seed in (RANK, 1 - RANK)}[0]


CASES = {
    "seeds": lambda: run(seed=RANK),
    "seeds_with_ranks_given": lambda: run(seed=RANK, rank=RANK, world_size=2),
    "seeds_of_a_dataset": lambda: [len(frame) for frame in gs.ShufflingDataset(TABLE, 1, 2, 4, RANK, seed=RANK)],
    "batch_sizes": lambda: run(batch_size=4 + RANK),
    "orders": lambda: run(order=[gs.Shuffle(), gs.Sequential()][RANK]),
    "row_counts": lambda: run(key_table(24 + RANK)),
    "files_in_another_order": lambda: run(sorted(FOLDER.iterdir(), reverse=RANK == 1)),
    "splits": lambda: run(gs.split(FOLDER, [0.5, 0.5], seed=RANK)[0]),
    "frames": lambda: run(TABLE.take(np.roll(np.arange(24), RANK))),
    "alike": run,
    "copied_files": lambda: run(FOLDER),
    "another_layout": lambda: run(data.keys(Path(f"layout-{RANK}"), 24, files=2 + RANK)),
    "only_rank_0": lambda: [] if RANK else run(),
    "whole_data_on_each": lambda: run(seed=RANK, world_size=1),
} | {
    case.__name__: case
    for case in (
        seeds_after_an_extra_loader,
        custom_orders_in_a_later_epoch,
        extra_loaders,
        a_peek,
        loaders_in_another_order,
    )
}


def outcome(case):
    try:
        return case()
    except ValueError as error:
        return str(error)


dist.init_process_group("gloo")
outcomes = {}
for name, case in CASES.items():
    for turn in (0, 1):
        if turn == RANK:
            outcomes[name] = outcome(case)
        dist.barrier()
processes.report(RANK, outcomes)
dist.destroy_process_group()
