"""List columns as matrices and as `Ragged`, beside the other ways to get the same batches.

    python -m benchmarks.columns [--megabytes 512] [--repeats 9]

Figures are medians of interleaved epochs on the CPU, with the data already loaded and a consumer that
does no work. Each contender's values are checked once before it is timed.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import gpu_shuffle as gs

Epoch = Callable[[], Iterable[Any]]

BATCH_SIZES = {2: 25_000, 64: 4096, 768: 1024}
RAGGED_BATCH_SIZE = 4096


def loader_of(folder: Path, table: pa.Table, batch_size: int, columns: Any = None) -> Any:
    path = Path(tempfile.mkdtemp(dir=folder)) / "data.parquet"
    pq.write_table(table, path, row_group_size=250_000, use_dictionary=False, compression="none")
    return gs.Loader(path, batch_size, columns=columns, device="cpu", engine=gs.Resident())


def first_order(rows: int) -> torch.Tensor:
    """The rows that a loader's first epoch gives."""
    loader = gs.Loader(pa.table({"row": np.arange(rows)}), rows, device="cpu")
    return next(iter(loader))["row"]


def check(name: str, got: torch.Tensor, want: torch.Tensor) -> None:
    if not torch.equal(got, want):
        raise AssertionError(f"{name} gave the wrong values.")


def compare(title: str, rows: int, contenders: dict[str, Epoch], repeats: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, epoch in contenders.items():
            time.sleep(0.3)  # torch's threads spin for a while after their work.
            began = time.perf_counter()
            for _ in epoch():
                pass
            seconds[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    ours = next(iter(medians.values()))
    print(f"\n{title}")
    for name, median in medians.items():
        print(f"  {name:<36}{rows / median / 1e6:9.2f} M rows/s   the first is {median / ours:6.2f} times as fast")


def matrices(folder: Path, width: int, nbytes: int, repeats: int) -> None:
    rows, batch_size = nbytes // (4 * width), BATCH_SIZES[width]
    values = np.random.default_rng(0).random((rows, width), np.float32)
    matrix, names = torch.from_numpy(values), [f"x{i}" for i in range(width)]
    lists = pa.table({"x": pa.LargeListArray.from_arrays(np.arange(rows + 1) * width, values.reshape(-1))})
    columns = pa.table(list(np.ascontiguousarray(values.T)), names)
    loaders = {
        "list column": loader_of(folder, lists, batch_size),
        "separate columns, as a Stack": loader_of(folder, columns, batch_size, {"x": gs.Stack(names)}),
        "separate columns, a tensor each": loader_of(folder, columns, batch_size),
    }
    want = matrix[first_order(rows)]
    for name, loader in loaders.items():
        check(name, torch.cat([torch.column_stack(list(batch.values())) for batch in loader]), want)

    def index_select() -> Iterator[torch.Tensor]:
        return (matrix.index_select(0, batch) for batch in torch.randperm(rows).split(batch_size))

    contenders: dict[str, Epoch] = {name: loader.__iter__ for name, loader in loaders.items()}
    title = f"{width} float32 a row, {rows:,} rows, batches of {batch_size:,}"
    compare(title, rows, contenders | {"randperm and index_select": index_select}, repeats)
    for loader in loaders.values():
        loader.close()


def ragged(folder: Path, nbytes: int, repeats: int) -> None:
    rng = np.random.default_rng(0)
    rows = nbytes // (4 * 42)
    offsets = np.concatenate([[0], np.cumsum(rng.lognormal(3.5, 0.7, rows).astype(int).clip(1, 512))])
    lists = pa.LargeListArray.from_arrays(offsets, rng.integers(0, 50_000, offsets[-1], np.int32))

    def take(order: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for first in range(0, rows, RAGGED_BATCH_SIZE):
            batch = lists.take(order[first : first + RAGGED_BATCH_SIZE])
            # Arrow's buffers are read-only, so a tensor that the caller may change needs a copy.
            yield torch.from_numpy(batch.values.to_numpy().copy()), torch.from_numpy(batch.offsets.to_numpy().copy())

    with loader_of(folder, pa.table({"x": lists}), RAGGED_BATCH_SIZE, {"x": gs.Ragged("x")}) as loader:
        for batch, want in zip(loader, take(first_order(rows).numpy()), strict=True):
            check("Ragged", torch.cat(batch["x"]), torch.cat(want))
        contenders = {"Ragged": loader.__iter__, "pyarrow take and conversion": lambda: take(rng.permutation(rows))}
        title = f"About 42 int32 a row, {rows:,} rows, batches of {RAGGED_BATCH_SIZE:,}"
        compare(title, rows, contenders, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=512, help="of values in each comparison")
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for width in BATCH_SIZES:
            matrices(Path(folder), width, arguments.megabytes * 10**6, arguments.repeats)
        ragged(Path(folder), arguments.megabytes * 10**6, arguments.repeats)


if __name__ == "__main__":
    main()
