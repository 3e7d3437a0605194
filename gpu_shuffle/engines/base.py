"""What an engine is given, and what it gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import Block
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.backends.vectors import Array
from gpu_shuffle.columns.recipe import Recipe
from gpu_shuffle.common import checks
from gpu_shuffle.common.threads import Pool
from gpu_shuffle.orders.route import Route
from gpu_shuffle.sources.scan import Scan

DEFAULT_CONCURRENT_EPOCHS = 2

Upcoming: TypeAlias = Callable[[int], Route | None]
"""From an epoch to its whole route, or None if it must not be prepared ahead. Any thread may call it."""


@dataclass(frozen=True)
class Job:
    """The rows to load, and where."""

    scan: Scan
    recipe: Recipe
    backend: Backend
    cache_dir: Path | None = None
    show_progress: bool = False

    @property
    def packed_bytes(self) -> int:
        """An estimate."""
        return int(self.scan.num_rows * self.recipe.row_bytes)


class Round(NamedTuple):
    """A block that holds the rows of some consecutive steps."""

    steps: range
    block: Block
    """Its layout and notes are those of the whole data."""
    rows: Callable[[range], Array]
    """For a run of those steps that `Route.cut` gave, the block's rows in order. Thread-safe."""


class Usage(NamedTuple):
    held: int = 0
    """Bytes of rows in memory."""
    spilled: int = 0
    """Bytes of rows written to spill files so far."""


class Session(ABC):
    """An engine at work for one loader. Making one starts nothing, and it never refers to the loader."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.chunk_bytes = job.backend.chunk_bytes
        self.gatherers: Pool | None = None
        """Threads for every pass to gather on. Otherwise each pass starts its own, which can take milliseconds."""

    @abstractmethod
    def start(self) -> None:
        """Begin loading in the background, if that has not begun."""

    def chunks_ahead(self, route: Route) -> int:
        """How many chunks may be gathered beyond the one handed out."""
        return self.job.backend.gather_threads + 1

    def prepare(self, route: Callable[[], Route], upcoming: Upcoming) -> None:  # noqa: B027 - Only a hint.
        """The next pass will take this route. It returns at once; planning can be slow."""

    @abstractmethod
    def rounds(self, route: Route, upcoming: Upcoming) -> Generator[Round, None, None]:
        """Rounds that cover the route's steps in order. Background failures are raised here."""

    @abstractmethod
    def lengths(self, index: int) -> NDArray[np.int64]:
        """Each row's length in the blocks' list number `index`, after waiting for the load."""

    @abstractmethod
    def explain(self) -> list[str]:
        """Sentences on how the engine will work."""

    @abstractmethod
    def usage(self) -> Usage: ...

    @abstractmethod
    def close(self) -> None:
        """Stop all work and release everything. Any thread may call it, more than once."""


class Engine(ABC):
    """Settings only, so that loaders can share one."""

    @abstractmethod
    def open(self, job: Job) -> Session: ...

    def check(self, cache_dir: Path | None) -> None:  # noqa: B027 - Most engines take any setting.
        """Refuse a setting of the loader that this engine cannot honour."""

    def with_reducers(self, num_reducers: int | None, max_concurrent_epochs: int | None) -> "Engine":
        """This engine with the settings of a `ShufflingDataset`, where they are not None and apply."""
        return self


@dataclass(frozen=True, kw_only=True)
class ReducingEngine(Engine):
    """An engine that deals each epoch into buckets of steps, and prepares epochs ahead."""

    num_reducers: int | None = None
    max_concurrent_epochs: int = DEFAULT_CONCURRENT_EPOCHS

    def __post_init__(self) -> None:
        checks.optional_integer("num_reducers", self.num_reducers, 1)
        checks.integer("max_concurrent_epochs", self.max_concurrent_epochs, 1)

    def with_reducers(self, num_reducers: int | None, max_concurrent_epochs: int | None) -> Self:
        settings = (
            ("num_reducers", num_reducers, self.num_reducers is not None),
            ("max_concurrent_epochs", max_concurrent_epochs, self.max_concurrent_epochs != DEFAULT_CONCURRENT_EPOCHS),
        )
        for name, value, set_here in settings:
            if value is not None and set_here:
                raise ValueError(f"{name} is set both on the dataset and on engine=. Set it in one place.")
        return replace(
            self,
            num_reducers=num_reducers or self.num_reducers,
            max_concurrent_epochs=max_concurrent_epochs or self.max_concurrent_epochs,
        )
