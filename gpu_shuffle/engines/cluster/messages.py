"""What a rank asks of a worker's plugin, and what can go wrong."""

from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.orders.plan import Plan
from gpu_shuffle.orders.schedule import Schedule
from gpu_shuffle.rows import DeferredWarning, Layout

PLUGIN = "gpu_shuffle"
"""The name of the plugin, and of its handler."""
WORKER_GPU = "cuda:0"
"""dask-cuda shows each worker its own GPU first, and Dask puts all arrays that it receives there."""
ON_GPUS, IN_RAM, ON_DISKS = "in GPU memory", "in host memory", "on disk"


class Need(IntEnum):
    """Of a task, for its fragments."""

    NOT_RUNNING, WAITING, PROMISED, SUPPLIED = range(4)


class LostError(RuntimeError):
    """A worker, or something that it held, is gone. The scheduler is not."""


class MissingError(LostError):
    """A worker lacks shards that the scheduler may still take to be there."""


class Summary(NamedTuple):
    """Of a shard. It is all that Dask holds of one: the plugin has the rows."""

    layout: Layout
    warnings: frozenset[DeferredWarning]
    nbytes: int
    kept: str
    """`ON_GPUS`, `IN_RAM` or `ON_DISKS`."""


class Excerpt(NamedTuple):
    """One shard's part of a plan that is not closed-form."""

    rows: NDArray[np.uint32]
    """Numbered within the shard, ascending."""
    positions: NDArray[np.uint32]


class EpochTerms(NamedTuple):
    plan: Plan | Excerpt
    schedule: Schedule
    buckets: int
    """For each rank, with its steps cut evenly."""


class Lease(NamedTuple):
    """The epochs that a loader has in flight. Workers keep an epoch dealt for as long as any loader has."""

    loader: str
    serial: int
    """Requests can overtake each other, and the highest counts."""
    epochs: tuple[str, ...]


class FindTasks(NamedTuple):
    """Gives the keys of the tasks that run or hold shards there, and those of `cache_keys` that are cached."""

    cache_dir: Path | None
    cache_keys: Sequence[str]


class FindUnsupplied(NamedTuple):
    """Gives each task's `Need`."""

    keys: Sequence[str]
    offers: bool = False
    """Whether the asker will now supply those that are `WAITING`, so that no other rank should."""


class Supply(NamedTuple):
    key: str
    part: bytes


class Renew(NamedTuple):
    shards: Sequence[str]
    lease: Lease


class Deal(NamedTuple):
    """Announces an epoch. Gives, for each shard, whether it needs the terms first."""

    shards: Sequence[str]
    lease: Lease
    epoch: str
    terms: EpochTerms | None


class Take(NamedTuple):
    """Gives, for each shard, None if it needs the terms first, and else what `Dealt.take` does."""

    deal: Deal
    rank: int
    bucket: int
    to_device: bool
    """Whether the asker can be handed device memory."""


class Lengths(NamedTuple):
    """Gives, for each shard, one array: each row's length in one of the lists."""

    shards: Sequence[str]
    list_number: int


Request: TypeAlias = FindTasks | FindUnsupplied | Supply | Renew | Deal | Take | Lengths
Answer: TypeAlias = list[Any] | Exception


def items_of(answer: Answer) -> list[Any]:
    if isinstance(answer, Exception):
        try:
            raise answer
        finally:
            del answer  # The traceback holds this frame, which would close a reference cycle.
    return answer
