"""The GPU's speed beside its targets, which are for an H100.

python -m benchmarks.gpu_targets {gathers,training} [--rows N]
"""

import argparse
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

import gpu_shuffle as gs
from benchmarks.gpu import drain, seconds
from benchmarks.targets import MEASURED, TARGETS
from gpu_shuffle.backends.chunks import SlabChunk
from gpu_shuffle.backends.permutation import Permutation, Runs
from gpu_shuffle.cli.workloads import WORKLOADS

REPEATS = 5

Figures = Iterator[tuple[str, float]]


def table_of(workload: str, rows: int) -> pa.Table:
    return pa.table({"key": np.arange(rows), **WORKLOADS[workload].make(np.random.default_rng(0), rows)})


def gather_seconds(table: pa.Table, columns: Any = None) -> float:
    """Of one shuffled copy of the whole table, with no batches cut from it."""
    with gs.Loader(table, 1, columns=columns, device="cuda", engine=gs.Resident()) as loader:
        engine = loader._runtime.start()
        backend, block = engine.load.backend, engine.start().result()
        rows = Runs(0, len(block), permutation=Permutation.keyed(len(block), 0, 0))

        def gather() -> None:
            with backend.foreground():
                for lists in SlabChunk(backend, block, rows, [len(block)]).lists:
                    lists.values()

        return seconds({"gather": gather}, REPEATS)["gather"]


def gathers(rows: int) -> Figures:
    names = iter(TARGETS)
    tabular, embeddings, tokens = (
        table_of("tabular", rows),
        table_of("embeddings", rows // 40),
        table_of("tokens", rows // 4),
    )
    yield next(names), rows / gather_seconds(tabular) / 1e6
    yield next(names), len(embeddings) / gather_seconds(embeddings) / 1e6
    items = len(tokens["tokens"].combine_chunks().values)
    yield next(names), items / gather_seconds(tokens, {"tokens": gs.Ragged("tokens")}) / 1e6
    for engine in (gs.Resident(), gs.Shared()):
        with gs.Loader(tabular, 25_000, device="cuda", engine=engine) as loader:
            yield next(names), rows / seconds({"epoch": partial(drain, loader.__iter__)}, REPEATS)["epoch"] / 1e6


def training(rows: int) -> Figures:
    """A network learns from the loader, and is timed beside the same steps on one batch that is already there."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows // 4, 16), np.float32)
    source, batch_size = {"x": x, "y": x[:, :4].sum(axis=1)}, min(16_384, rows // 200)
    for name, engine in zip(list(TARGETS)[-2:], (gs.Resident(), gs.Shared()), strict=True):
        with gs.Loader(source, batch_size, device="cuda", engine=engine, drop_last=True) as loader:
            batch = next(iter(loader))
            trainer = Trainer(batch["x"].device)
            before, _, after = trainer.loss(batch).item(), trainer.fit(loader), trainer.loss(batch).item()
            if not after < before / 2:
                raise SystemExit(f"The loss went from {before:.3f} to {after:.3f}: the network did not learn.")
            print(f"{type(engine).__name__}: in one epoch the loss went from {before:.3f} to {after:.3f}.", flush=True)
            ready = [batch] * len(loader)
            took = seconds({"loader": partial(trainer.fit, loader), "none": partial(trainer.fit, ready)}, REPEATS)
        yield name, 100 * (took["loader"] / took["none"] - 1)


class Trainer:
    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        width = 1024 if device.type == "cuda" else 32
        hidden = torch.nn.Linear(16, width), torch.nn.ReLU(), torch.nn.Linear(width, width), torch.nn.ReLU()
        self.model = torch.nn.Sequential(*hidden, torch.nn.Linear(width, 1)).to(device)
        self.optimiser = torch.optim.Adam(self.model.parameters(), lr=0.1 / width**0.75)

    def loss(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.model(batch["x"])[:, 0], batch["y"])

    def fit(self, batches: Iterable[dict[str, torch.Tensor]]) -> None:
        for batch in batches:
            self.optimiser.zero_grad()
            self.loss(batch).backward()
            self.optimiser.step()


def main() -> None:
    parts = {"gathers": gathers, "training": training}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rows", type=int, default=16_000_000)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "This loader repeats the shuffle")
    with gs.Loader({"x": [0]}, 1, device="cuda") as loader:
        is_real = next(iter(loader))["x"].is_cuda
    for name, figure in parts[args.part](args.rows):
        print(f"{MEASURED}{name}: {f'{figure:,.1f}' if is_real else 'ran, but the device is simulated'}", flush=True)


if __name__ == "__main__":
    main()
