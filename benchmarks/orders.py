"""What orders cost, and what they save.

planning  An epoch's rows under each order, beside NumPy's permutation. Target: at most 5 times as long.
batches   ByLength beside a DataLoader with pools and pad_sequence. Target: at least 20 times as fast.
padding   The share of cells that are padding. It does not depend on the machine.
"""

import argparse
import gc
import re
import statistics
import time
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import gpu_shuffle as gs
from gpu_shuffle.backends.cpu.backend import CpuBackend
from gpu_shuffle.cli.options import table
from gpu_shuffle.orders.schedule import Batching
from gpu_shuffle.rows import from_arrow

POOL = 100
BATCH_SIZE = 64
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def log_normal(rng, rows, sigma=0.7):
    """With the default sigma, the lengths of the `tokens` workload."""
    return rng.lognormal(3.5, sigma, rows).astype(np.int64).clip(1, 512)


def lists_of(lengths, rng):
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return pa.LargeListArray.from_arrays(offsets, rng.integers(1, 50_000, offsets[-1], np.int32))


def timed(clock, function, *arguments):
    gc.collect()  # So that no run pays for the objects of the one before.
    began = clock()
    result = function(*arguments)
    return clock() - began, result


class DecodedRows:
    """Columns that are already in memory, so that only planning is timed."""

    def __init__(self, num_rows):
        rng = np.random.default_rng(0)
        self.num_rows = num_rows
        self.columns = {
            "rare": (rng.random(num_rows) < 0.02).astype(np.int64),
            "skewed": (1001 ** rng.random(num_rows)).astype(np.int64),
            "weight": rng.lognormal(0, 1, num_rows),
            "source": log_normal(rng, num_rows),
        }
        self.columns["target"] = (self.columns["source"] * rng.uniform(0.7, 1, num_rows)).astype(np.int64)

    def type_of(self, column):
        return pa.from_numpy_dtype(self.columns[column].dtype)

    def backend(self, positions=0):
        return CpuBackend(1)

    def vectors(self, backend, projection):
        pieces = np.array_split(self.columns[projection.column], 1 + self.num_rows // 2**21)
        return (from_arrow(pa.array(piece)) for piece in pieces)

    def lengths(self, key):
        return self.columns[key]

    def padding(self, key):
        return 1

    def padded_keys(self):
        return []


ORDERS = {  # Each with whether it gives every row once.
    "Shuffle": (gs.Shuffle(), True),
    "Sequential": (gs.Sequential(), True),
    "Lanes": (gs.Lanes(), True),
    "Stratified, 2 classes": (gs.Stratified("rare"), True),
    "Stratified, 2 classes, odd shares": (gs.Stratified("rare", shares={0: 1, 1: 2**0.5}), False),
    "Stratified, 1,000 skewed classes": (gs.Stratified("skewed"), True),
    "Stratified, 1,000 balanced": (gs.Stratified("skewed", shares="balanced"), False),
    "Weighted": (gs.Weighted("weight"), False),
    "Weighted, no replacement": (gs.Weighted("weight", replacement=False), True),
    "ByLength": (gs.ByLength("source"), True),
    "ByLength, 2 keys, max_tokens": (gs.ByLength(["source", "target"], max_tokens=2048), True),
}


def planning(args):
    clock, backend, batching = CLOCKS[args.clock], CpuBackend(1), Batching(BATCH_SIZE, 1, False)
    size = args.rows // BATCH_SIZE * BATCH_SIZE
    rows, seconds = DecodedRows(size), defaultdict(list)

    def epoch_rows(planner, epoch):
        plan = planner(epoch, batching)
        plan.schedule(batching)
        # In pieces, as engines ask: closed-form plans do their work only now.
        starts = range(0, plan.size, 2**16)
        return [plan.rows_at(backend, np.arange(first, min(first + 2**16, plan.size))) for first in starts]

    for name, (order, every_row_once) in ORDERS.items():
        epoch_rows(order.planner(DecodedRows(1000), 0), 0)  # Compiles its kernels.
        seconds[name, "once"], planner = timed(clock, order.planner, rows, 0)
        for epoch in range(args.repeats):
            seconds[name, "numpy"].append(timed(clock, np.random.default_rng(epoch).permutation, size)[0])
            took, pieces = timed(clock, epoch_rows, planner, epoch)
            seconds[name, "epoch"].append(took)
        index, seen = np.concatenate(pieces), np.zeros(size, np.bool_)
        seen[index] = True
        assert (len(index), seen.all()) == (size, every_row_once), name

    lines = [("order", "NumPy (s)", "an epoch (s)", "ratio", "set-up, once (s)", "ratio with set-up")]
    for name in ORDERS:
        numpy, epoch = (statistics.median(seconds[name, part]) for part in ("numpy", "epoch"))
        figures = numpy, epoch, epoch / numpy, seconds[name, "once"], (seconds[name, "once"] + epoch) / numpy
        lines.append((name, *(f"{figure:.2f}" for figure in figures)))
    print(f"Planning {size:,} rows ({args.clock} time)\n{table(lines, right=range(1, 6))}\n")


class Pools:
    """The usual bucketing batch sampler."""

    def __init__(self, lengths, batch_size):
        self.lengths, self.batch_size, self.rng = lengths.tolist(), batch_size, np.random.default_rng(0)

    def __iter__(self):
        rows, batches, size = self.rng.permutation(len(self.lengths)).tolist(), [], self.batch_size
        for first in range(0, len(rows), POOL * size):
            pool = sorted(rows[first : first + POOL * size], key=self.lengths.__getitem__, reverse=True)
            batches += [pool[start : start + size] for start in range(0, len(pool), size)]
        self.rng.shuffle(batches)
        return iter(batches)


def pad(rows):
    return {"tokens": (pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows]))}


def batches(args):
    clock, rng = CLOCKS[args.clock], np.random.default_rng(0)
    lengths = log_normal(rng, args.sequences)
    tokens = lists_of(lengths, rng)
    tensors = list(torch.tensor(tokens.values.to_numpy()).split(lengths.tolist()))
    expected = len(lengths), int(tokens.values.to_numpy().sum())

    def drain(loader):
        for _ in loader:
            pass

    lines = [("batch size", "DataLoader (rows/s)", "ByLength (rows/s)", "ratio")]
    for batch_size in (32, BATCH_SIZE, 256):
        theirs = DataLoader(tensors, batch_sampler=Pools(lengths, batch_size), collate_fn=pad)
        settings = {"columns": {"tokens": gs.Padded("tokens")}, "order": gs.ByLength("tokens"), "device": "cpu"}
        with gs.Loader(pa.table({"tokens": tokens}), batch_size, **settings) as ours:
            for loader in (theirs, ours):
                counts = [(len(values), int(values.sum())) for values, _ in (batch["tokens"] for batch in loader)]
                assert tuple(map(sum, zip(*counts, strict=True))) == expected
            runs = [[timed(clock, drain, loader)[0] for loader in (theirs, ours)] for _ in range(args.repeats)]
        slow, fast = np.median(runs, axis=0)
        rates = (f"{len(lengths) / seconds:,.0f}" for seconds in (slow, fast))
        lines.append((str(batch_size), *rates, f"{slow / fast:.1f}"))
    print(f"Padded batches of {len(lengths):,} sequences ({args.clock} time)\n{table(lines, right=range(4))}\n")


def waste(lengths, order, batch_size):
    """Of one epoch's real batches. `lengths` has an array for each column."""
    source = pa.table({key: lists_of(own, np.random.default_rng(0)) for key, own in lengths.items()})
    columns = {key: gs.Padded(key) for key in lengths}
    with gs.Loader(source, batch_size, columns=columns, order=order, device="cpu") as loader:
        cells = sum(column.values.numel() for batch in loader for column in batch.values())
    return f"{1 - sum(own.sum() for own in lengths.values()) / cells:.1%}"


def waste_on_ranks(lengths, order, world_size):
    """Each step lasts as long as its largest batch."""
    source, cells = pa.table({"a": lists_of(lengths, np.random.default_rng(0))}), []
    settings = {"columns": {"a": gs.Padded("a")}, "order": order, "world_size": world_size, "device": "cpu"}
    for rank in range(world_size):
        with gs.Loader(source, BATCH_SIZE, rank=rank, **settings) as loader:
            cells.append([batch["a"].values.numel() for batch in loader])
    return 1 - lengths.sum() / (world_size * np.max(cells, axis=0).sum())


def word_counts(texts):
    return np.array([len(re.findall(r"\w+|[^\w\s]", text)) for text in texts])


def padding(args):
    rng = np.random.default_rng(0)
    data = {f"log-normal, sigma {sigma}": {"a": log_normal(rng, 200_000, sigma)} for sigma in (0.3, 0.5, 0.7, 1.0)}
    if args.text.is_dir():
        plays = re.split(r"(?<=[.!?])\s+", (args.text / "shakespeare.txt").read_text("utf-8").strip())
        german, english = (
            word_counts((args.text / f"tatoeba.deu-eng.{side}").read_text("utf-8").splitlines())
            for side in ("deu", "eng")
        )
        data["Shakespeare's sentences"] = {"a": word_counts(plays)}
        data["Tatoeba, English"] = {"a": english}
        data["Tatoeba, German and English"] = {"a": german, "b": english}
    else:
        print(f"{args.text} is missing, so real sentences are left out.")
    lines = [("lengths", "rows", "Shuffle", "ByLength", "pool=1000", "max_tokens")]
    for name, lengths in data.items():
        keys, longest = list(lengths), np.maximum.reduce(list(lengths.values()))
        budget = int(BATCH_SIZE * longest.mean())  # About as many rows in a batch.
        wastes = (
            waste(lengths, gs.Shuffle(), BATCH_SIZE),
            waste(lengths, gs.ByLength(keys), BATCH_SIZE),
            waste(lengths, gs.ByLength(keys, pool=1000), BATCH_SIZE),
            waste(lengths, gs.ByLength(keys, max_tokens=budget), 4096),
        )
        lines.append((name, f"{len(longest):,}", *wastes))
    print(f"Padding, in batches of {BATCH_SIZE}\n{table(lines, right=range(1, 6))}\n")
    for aligned in (False, True):
        share = waste_on_ranks(data["log-normal, sigma 0.7"]["a"], gs.ByLength("a", align_ranks=aligned), 8)
        print(f"Padding and waiting on 8 ranks, sigma 0.7, align_ranks={aligned}: {share:.1%}")


def main():
    parts = {part.__name__: part for part in (planning, batches, padding)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rows", type=int, default=20_000_000, help="to plan")
    parser.add_argument("--sequences", type=int, default=200_000, help="to batch")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    parser.add_argument("--text", type=Path, default=Path("../shared/data/text"), help="the folder of real sentences")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This loader repeats the shuffle")
    for name in [args.only] if args.only else parts:
        parts[name](args)


if __name__ == "__main__":
    main()
