"""The loader."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data import IterableDataset

from gpu_shuffle.backends.choice import Device
from gpu_shuffle.columns.base import Spec
from gpu_shuffle.columns.batches import BatchColumns
from gpu_shuffle.columns.encoder import specs_of
from gpu_shuffle.common import checks
from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.folders import make_folder
from gpu_shuffle.engines.base import Engine
from gpu_shuffle.iteration.iterator import ActivePass, BatchIterator
from gpu_shuffle.iteration.planner import Sampling
from gpu_shuffle.iteration.runtime import Runtime
from gpu_shuffle.iteration.stream import BatchStream
from gpu_shuffle.iteration.transforms import Transform
from gpu_shuffle.orders.base import Order, Shuffle
from gpu_shuffle.orders.rank_plan import RankPlan
from gpu_shuffle.outputs import data_loaders
from gpu_shuffle.outputs.tensors import TensorAssembler
from gpu_shuffle.outputs.thread_settings import with_callers_settings
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.storage.cache import cached_ranges

_MAX_TRANSFORM_THREADS = 1024


@dataclass(frozen=True)
class BatchInfo:
    """What a transform is told of its batch."""

    epoch: int
    step: int
    steps: int
    rank: int
    _seed: int = field(repr=False)
    _device: torch.device = field(repr=False)

    @cached_property
    def generator(self) -> torch.Generator:
        """On the batch's device, and seeded by the seed, epoch, step and rank alone."""
        seed = int(digest("transform", self._seed, self.epoch, self.step, self.rank)[:16], 16)
        return torch.Generator(self._device).manual_seed(seed)


class TorchStream(BatchStream, IterableDataset[Any]):
    """A stream of tensors, which `DataLoader(..., batch_size=None)` accepts."""

    def __iter__(self) -> Iterator[Any]:
        data_loaders.check_data_loaders(self, self._sampling)
        return BatchStream.__iter__(self)

    @property
    def device(self) -> torch.device:
        """Where batches live."""
        return torch.device(self._runtime.device_name)

    def _begin_pass(self, new_pass: BatchIterator) -> ActivePass | None:
        data_loaders.check_not_in_worker()
        return super()._begin_pass(new_pass)


class Loader(TorchStream):
    """Batches of a source's rows, globally shuffled each epoch, as dicts of tensors.

    Parameters
    ----------
    source
        A path, folder, glob or URL, a list of them, a frame, a dict of arrays, or a source such as `Parquet`,
        `Csv` or `join`.
    batch_size
        Rows in each rank's batch.
    columns
        None for all, a list of names, or a dict of key to name or spec.
    order
        `Shuffle()` by default.
    transform
        `transform(batch, info)` runs on each batch, and may return anything.
    transform_threads
        Threads that run `transform` ahead of the caller. With 0 it runs in the caller's own.
    seed
        The same on every rank.
    drop_last
        Leave out the incomplete last step, instead of sharing its rows out.
    rank, world_size
        By default those of the process group, or else of the launcher's variables.
    device
        By default a GPU if CuPy can use one. "cuda" never falls back to the CPU.
    engine
        By default `Resident()` if the packed rows fit easily on the device; `Shared()` for several CPU ranks, or
        if they fit only in RAM; and else `Buckets()`.
    cache_dir
        Where to keep the packed rows for later runs.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        *,
        columns: Sequence[str] | Mapping[Any, str | Spec] | None = None,
        order: Order | None = None,
        transform: Callable[[dict[Any, Any], BatchInfo], Any] | None = None,
        transform_threads: int = 0,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        device: str | torch.device | None = None,
        engine: Engine | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        sampling = Sampling(batch_size, Shuffle() if order is None else order, seed, drop_last, rank, world_size)
        if transform is not None:
            checks.function("transform", transform, "batch", "info")
        self._user_transform = transform
        self._transform_threads = checks.integer("transform_threads", transform_threads, 0, _MAX_TRANSFORM_THREADS)
        chosen, cache = Device.choose(device), None if cache_dir is None else make_folder("cache_dir", cache_dir)
        specs = {} if columns is None else specs_of(columns)
        named = (binder.column for spec in specs.values() for binder in spec.binders())
        scan = sampling.order.scan(source, partial(open_source, cache_dir=cache, gpu=chosen.open_if_settled), named)
        specs = specs or specs_of(scan.names)
        bound = BatchColumns(specs, scan, partial(cached_ranges, cache, scan) if cache else None)
        super().__init__(Runtime(scan, bound, chosen, engine, sampling, cache), sampling, TensorAssembler(bound))

    def _transform(self, rank_plan: RankPlan, first_step: int) -> Transform | None:
        transform, seed, device = self._user_transform, self._sampling.seed, self.device
        if transform is None:
            return None
        epoch, steps, rank = rank_plan.epoch, first_step + rank_plan.steps, rank_plan.rank

        def apply(batch: Any, step: int) -> Any:
            return transform(batch, BatchInfo(epoch, first_step + step, steps, rank, seed, device))

        return Transform(apply, self._transform_threads, partial(with_callers_settings, device))
