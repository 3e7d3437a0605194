"""Measure what shuffling is worth, by training skip-gram embeddings on ordered text in four ways.

    python examples/shuffling_matters.py [FILE] [--plot shuffling.png]

Pairs of nearby words are written to Parquet in reading order. For each seed, every run starts from the same
weights and draws the same negative samples; only the order of the pairs differs. The default file is
Shakespeare (public domain, collected by Andrej Karpathy). The pairs must fit in memory.
"""

import argparse
import math
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader

import gpu_shuffle as gs

SHAKESPEARE = Path(__file__).parents[2] / "shared" / "data" / "text" / "shakespeare.txt"
WINDOW, MIN_COUNT, WIDTH, NEGATIVES = 2, 5, 16, 5
BATCH_SIZE, LEARNING_RATE = 2048, 0.02
ROW_GROUPS, CHECKS_PER_EPOCH = 20, 8


def word_pairs(path):
    """(centre, context) ids in reading order: those for training, and those of every tenth line, held out."""
    with gs.Loader(gs.Text(path), 10_000, order=gs.Sequential(), device="cpu") as loader:
        lines = [re.findall(r"[\w']+", line.lower()) for batch in loader for line in batch["text"]]
    words = gs.vocabulary(pa.table({"words": lines}), "words", min_count=MIN_COUNT)
    ids = {word: index for index, word in enumerate(words)}
    train, held_out = [], []
    for number, line in enumerate(lines):
        known = [ids[word] for word in line if word in ids]
        pairs = held_out if number % 10 == 9 else train
        for place, centre in enumerate(known):
            near = known[max(0, place - WINDOW) : place] + known[place + 1 : place + 1 + WINDOW]
            pairs += [(centre, context) for context in near]
    if len(train) < BATCH_SIZE or not held_out:
        raise SystemExit(f"{path} gives only {len(train):,} pairs of words. Use a longer text, with many lines.")
    return torch.tensor(train), torch.tensor(held_out), len(words)


# Each of these returns a function that gives one more epoch of (batch, 2) tensors whenever it is called.


def this_loader(path, seed, order=None):
    columns = {"pairs": gs.Stack(["centre", "context"])}
    loader = gs.Loader(path, BATCH_SIZE, columns=columns, order=order, seed=seed, device="cpu")
    return lambda: (batch["pairs"] for batch in loader)


def in_memory(path, seed):
    pairs, generator = as_tensor(pq.read_table(path)), torch.Generator().manual_seed(seed)
    loader = DataLoader(range(len(pairs)), BATCH_SIZE, shuffle=True, generator=generator)
    return lambda: (pairs[rows] for rows in loader)


def row_group_shuffle(path, seed):
    """Row groups in random order, and the rows inside each too: the most that holding one at a time allows."""
    file, rng = pq.ParquetFile(path), np.random.default_rng(seed)

    def epoch():
        groups = [as_tensor(file.read_row_group(group)) for group in rng.permutation(file.num_row_groups)]
        return torch.cat([group[rng.permutation(len(group))] for group in groups]).split(BATCH_SIZE)

    return epoch


def as_tensor(table):
    return torch.from_numpy(np.column_stack([column.to_numpy() for column in table.columns]))


METHODS = {
    "gpu_shuffle": this_loader,
    "DataLoader(shuffle=True)": in_memory,
    "row-group shuffle": row_group_shuffle,
    "no shuffle": lambda path, seed: this_loader(path, seed, gs.Sequential()),
}


class SkipGram(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.centres, self.contexts = nn.Embedding(words, WIDTH), nn.Embedding(words, WIDTH)
        nn.init.normal_(self.centres.weight, std=0.1)
        nn.init.zeros_(self.contexts.weight)

    def forward(self, pairs, negatives):
        """The negative-sampling loss of a pair, on average."""
        candidates = self.contexts(torch.cat([pairs[:, 1:], negatives], dim=1))
        scores = (candidates * self.centres(pairs[:, :1])).sum(2)
        return (nn.functional.softplus(-scores[:, 0]).sum() + nn.functional.softplus(scores[:, 1:]).sum()) / len(pairs)


def train(next_epoch, seed, epochs, steps, words, noise, held_out):
    """The held-out loss at each check, with the epochs done by then."""
    torch.manual_seed(seed)
    model, draws = SkipGram(words), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, epochs * steps)  # As word2vec has it.
    checks, curve = {math.ceil(steps * (i + 1) / CHECKS_PER_EPOCH) for i in range(CHECKS_PER_EPOCH)}, []
    for epoch in range(epochs):
        for step, pairs in enumerate(next_epoch(), 1):
            optimizer.zero_grad()
            model(pairs, noise[torch.randint(len(noise), (len(pairs), NEGATIVES), generator=draws)]).backward()
            optimizer.step()
            schedule.step()
            if step in checks:
                with torch.no_grad():
                    curve.append((epoch + step / steps, float(model(*held_out))))
    return curve


def plot(curves, path):
    figure = Figure(figsize=(10, 4), layout="constrained")
    during, at_end = figure.subplots(1, 2, width_ratios=[3, 2])
    for row, (name, runs) in enumerate(curves.items()):
        epochs, losses, colour = runs[0, :, 0], runs[:, :, 1], f"C{row}"
        during.plot(epochs, losses.mean(0), "--" if row == 1 else "-", color=colour, label=name)
        during.fill_between(epochs, losses.min(0), losses.max(0), color=colour, alpha=0.2, linewidth=0)
        at_end.plot(losses[:, -1], [row] * len(losses), "o", color=colour, alpha=0.6)
    during.set(xlabel="epochs", ylabel="held-out loss", title=f"Mean and range of {len(losses)} seeds")
    during.legend(frameon=False)
    at_end.set(xlabel="held-out loss", title="Each seed at the end", ylim=(len(curves) - 0.5, -0.5))
    at_end.set_yticks(range(len(curves)), curves)
    at_end.locator_params(axis="x", nbins=5)
    for axes in (during, at_end):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", default=str(SHAKESPEARE))
    parser.add_argument("--plot", default="shuffling.png")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    if "://" not in args.file and not os.path.exists(args.file):
        parser.error(f"give a text file; there is no {args.file}")
    torch.set_num_threads(1)

    pairs, held_out, words = word_pairs(args.file)
    print(f"{words:,} words, {len(pairs):,} pairs in {ROW_GROUPS} row groups, {len(held_out):,} pairs held out")
    draws = torch.Generator().manual_seed(2**32)
    noise = torch.multinomial(pairs[:, 1].bincount(minlength=words) ** 0.75, 1_000_000, True, generator=draws)
    held_out = held_out, noise[torch.randint(len(noise), (len(held_out), NEGATIVES), generator=draws)]
    steps, curves = math.ceil(len(pairs) / BATCH_SIZE), {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pairs.parquet")
        table = pa.table({"centre": pairs[:, 0].numpy(), "context": pairs[:, 1].numpy()})
        pq.write_table(table, path, row_group_size=math.ceil(len(pairs) / ROW_GROUPS))
        print(f"{'held-out loss':<26}{'first epoch':>12}{'end':>9}  range of seeds at the end")
        for name, method in METHODS.items():
            runs = [
                train(method(path, seed), seed, args.epochs, steps, words, noise, held_out)
                for seed in range(args.seeds)
            ]
            curves[name] = np.array(runs)
            first, last = curves[name][:, len(runs[0]) // args.epochs - 1, 1], curves[name][:, -1, 1]
            print(
                f"{name:<26}{first.mean():>12.4f}{last.mean():>9.4f}  {last.min():.4f} to {last.max():.4f}", flush=True
            )
    plot(curves, args.plot)


if __name__ == "__main__":
    main()
