"""Train an embedding model with DDP on a Dask cluster: a rank on each GPU, or on CPUs if there is none.

    python examples/ddp_cluster.py
    python examples/ddp_cluster.py --scheduler ucx://scheduler:8786 --workers 8 --folder /data/ratings

The ratings are made up from hidden tastes plus noise, so the loss that can be reached is known.
"""

import argparse
import importlib.util
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from distributed import Client, LocalCluster

import gpu_shuffle as gs

USERS, ITEMS, TASTES, NOISE = 2000, 500, 4, 0.3
FILES = 8


class Factors(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = torch.nn.Embedding(USERS, 2 * TASTES), torch.nn.Embedding(ITEMS, 2 * TASTES)
        for table in (self.users, self.items):
            torch.nn.init.normal_(table.weight, std=0.1)

    def forward(self, user: torch.Tensor, item: torch.Tensor) -> torch.Tensor:
        return (self.users(user) * self.items(item)).sum(1)


def write_ratings(folder: Path, rows: int) -> None:
    """Sorted by user, as logs often are, which is what makes a global shuffle matter."""
    rng = np.random.default_rng(0)
    users, items = (rng.standard_normal((count, TASTES)) / TASTES**0.25 for count in (USERS, ITEMS))
    user, item = np.sort(rng.integers(0, USERS, rows)), rng.integers(0, ITEMS, rows)
    rating = (users[user] * items[item]).sum(1) + NOISE * rng.standard_normal(rows)
    folder.mkdir(parents=True, exist_ok=True)
    for number, some in enumerate(np.array_split(np.arange(rows), FILES)):
        table = pa.table({"user": user[some], "item": item[some], "rating": rating[some].astype(np.float32)})
        pq.write_table(table, folder / f"part-{number}.parquet")


def train(folder: Path, epochs: int, device: str | None) -> tuple[list[float], float]:
    """Runs once on each worker. Returns each epoch's validation error, and a checksum of the weights."""
    train_rows, validation_rows = gs.split(folder, [0.95, 0.05])
    options = {"engine": gs.Cluster(), "device": device}
    with (
        gs.Loader(train_rows, 4096 // dist.get_world_size(), **options) as loader,
        gs.Loader(validation_rows, 4096, order=gs.Sequential(), **options) as validation,
    ):
        torch.manual_seed(0)
        model = Factors().to(loader.device)
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        optimizer, errors = torch.optim.Adam(model.parameters(), 0.02), []
        for epoch in range(epochs):
            loader.set_epoch(epoch)
            for batch in loader:
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(parallel(batch["user"], batch["item"]), batch["rating"]).backward()
                optimizer.step()
            with torch.no_grad():
                squares = sum((model(b["user"], b["item"]) - b["rating"]).square().sum() for b in validation)
            dist.all_reduce(squares)
            errors.append((squares.item() / validation.num_rows) ** 0.5)
    return errors, sum(weights.double().sum().item() for weights in model.parameters())


def start_cluster(workers: int | None, on_gpus: bool) -> LocalCluster:
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    if not on_gpus:
        return LocalCluster(n_workers=workers or 2, threads_per_worker=1, **local)
    from dask_cuda import LocalCUDACluster  # noqa: PLC0415 - Only the GPU extras bring it.

    return LocalCUDACluster(n_workers=workers, protocol="ucx", **local)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scheduler", help="a running cluster's address (default: start one here)")
    parser.add_argument("--workers", type=int, help="how many to start or wait for (default: one a GPU, or 2)")
    parser.add_argument("--folder", type=Path, help="where to write the data; every worker must see it there")
    parser.add_argument("--rows", type=int, default=400_000)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    on_gpus = torch.cuda.device_count() > 0 and importlib.util.find_spec("dask_cuda") is not None
    with ExitStack() as stack:
        folder = (options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))).absolute()
        write_ratings(folder, options.rows)
        cluster = options.scheduler or stack.enter_context(start_cluster(options.workers, on_gpus))
        client = stack.enter_context(Client(cluster))
        client.wait_for_workers(options.workers or 1)
        results = gs.launch(client, train, folder, options.epochs, None if options.scheduler or on_gpus else "cpu")
    errors, checksums = results[0][0], {checksum for _, checksum in results}
    for epoch, error in enumerate(errors):
        print(f"epoch {epoch}: validation RMSE {error:.3f} (the noise alone gives {NOISE})")
    print(f"{len(results)} ranks ended with {'the same' if len(checksums) == 1 else 'DIFFERENT'} weights.")


if __name__ == "__main__":
    main()
