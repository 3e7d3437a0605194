"""The `Cluster` engine's settings. Importing this needs no Dask."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_shuffle.engines.base import RunningEngine
from gpu_shuffle.engines.scheduler import ReducingEngine
from gpu_shuffle.storage.loading import Load


def require_dask(feature: str) -> None:
    if importlib.util.find_spec("distributed") is None:
        raise ModuleNotFoundError(
            f"{feature} needs Dask. Run: pip install 'gpu-shuffle[dask]' (for GPUs, 'gpu-shuffle[cu13]' or "
            "'gpu-shuffle[cu12]').",
            name="distributed",
        )


@dataclass(frozen=True)
class Cluster(ReducingEngine):
    """Spreads the packed rows over a Dask cluster's workers, giving the same batches as `Resident`.

    Parameters
    ----------
    client
        A `distributed.Client` or a scheduler's address. By default the worker's own client inside
        `launch`, and else the process's default client.
    num_reducers
        The least number of buckets in a rank's epoch.
    max_concurrent_epochs
        The epochs whose buckets may be in flight, the current one included.
    """

    client: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_dask("Cluster")
        from gpu_shuffle.engines.cluster.client import check_client  # noqa: PLC0415 - It imports Dask.

        check_client(self.client)

    def check(self, cache_dir: Path | None) -> None:
        if cache_dir is not None:
            raise ValueError(
                "cache_dir does nothing with Cluster, whose packed rows live on the workers. Leave it out, or "
                "use Resident or Buckets."
            )

    def open(self, load: Load) -> RunningEngine[Any]:
        from gpu_shuffle.engines.cluster.running import RunningCluster  # noqa: PLC0415 - It imports Dask.

        return RunningCluster(load, self, self.client)
