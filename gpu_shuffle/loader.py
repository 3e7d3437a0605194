"""The loader."""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset

from gpu_shuffle import wrappers
from gpu_shuffle.backends.choice import Device
from gpu_shuffle.columns.binding import specs_of
from gpu_shuffle.columns.recipe import Recipe
from gpu_shuffle.columns.specs import Spec
from gpu_shuffle.common.digests import digest
from gpu_shuffle.core.passes import Binding, Pass
from gpu_shuffle.core.router import Dealing
from gpu_shuffle.core.runtime import Runtime
from gpu_shuffle.core.stream import BatchStream
from gpu_shuffle.engines.base import Engine
from gpu_shuffle.orders.base import Order, Shuffle
from gpu_shuffle.orders.route import Route
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.tensors import TensorAssembler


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
        wrappers.check_data_loaders(self, self._dealing)
        return BatchStream.__iter__(self)

    @property
    def device(self) -> torch.device:
        """Where batches live."""
        return torch.device(self._runtime.device_name)

    def _bind(self, new_pass: Pass) -> Binding | None:
        wrappers.check_not_in_worker()
        return super()._bind(new_pass)


class Loader(TorchStream):
    """Batches of a source's rows, globally shuffled each epoch, as dicts of tensors.

    Parameters
    ----------
    source
        A path, folder, glob or URL, a list of them, a frame, or `Parquet`, `Csv`, `Text` or `Windows`.
    batch_size
        Rows in each rank's batch.
    columns
        None for all, a list of names, or a dict of key to name or spec.
    order
        `Shuffle()` by default.
    transform
        `transform(batch, info)` runs on each batch, in the caller's thread, and may return anything.
    seed
        The same on every rank.
    drop_last
        Leave out the incomplete last step, instead of sharing its rows out.
    rank, world_size
        By default those of the process group, or else of the launcher's variables.
    device
        By default a GPU if CuPy can use one. "cuda" never falls back to the CPU.
    engine
        By default `Resident()` if the packed rows fit easily, else `Buckets()`.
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
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        device: str | torch.device | None = None,
        engine: Engine | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        dealing = Dealing(batch_size, Shuffle() if order is None else order, seed, drop_last, rank, world_size)
        _check_transform(transform)
        self._user_transform = transform
        chosen, cache = Device.choose(device), _cache_folder(cache_dir)
        scan = open_source(source, cache)
        recipe = Recipe(specs_of(columns, scan), scan)
        super().__init__(Runtime(scan, recipe, chosen, engine, cache), dealing, TensorAssembler(recipe))

    def _transform(self, route: Route, first_step: int) -> Callable[[Any, int], Any] | None:
        transform, seed, device = self._user_transform, self._dealing.seed, self.device
        if transform is None:
            return None
        epoch, steps, rank = route.epoch, first_step + route.steps, route.rank
        return lambda batch, step: transform(batch, BatchInfo(epoch, first_step + step, steps, rank, seed, device))


def _check_transform(transform: Any) -> None:
    if transform is None:
        return
    try:
        inspect.signature(transform).bind("batch", "info")
    except TypeError:
        raise TypeError(f"transform must be a function of (batch, info), got {transform!r}.") from None
    except ValueError:
        pass  # A built-in may have no signature to check.


def _cache_folder(cache_dir: object) -> Path | None:
    if cache_dir is None:
        return None
    if not isinstance(cache_dir, str | os.PathLike) or "://" in str(cache_dir):
        raise TypeError("cache_dir must be the path of a local folder, not a URL or another object.")
    folder = Path(cache_dir).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise type(error)(f"cache_dir {folder} cannot be made: {error.strerror}. Choose another folder.") from None
    return folder
