"""One pass over an epoch."""

import contextlib
import os
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpu_shuffle.core.state import Cursor, Standing
from gpu_shuffle.orders.route import Route


@dataclass(slots=True)
class Counters:
    rows: int = 0
    batches: int = 0
    wait_seconds: float = 0.0
    first_wait_seconds: float = 0.0
    pass_seconds: float = 0.0


class Binding(NamedTuple):
    """What a pass settles at its first `next()`."""

    cursor: Cursor
    route: Route
    first_step: int
    chunks: Generator[list[Any], None, None]
    counters: Counters
    transform: Callable[[Any, int], Any] | None
    """Takes a batch and its step."""


class Pass:
    """The iterator over a loader. It is no generator, since one that failed would then seem exhausted."""

    def __init__(self, bind: "Callable[[Pass], Binding | None]") -> None:
        self._bind = bind
        self._binding: Binding | None = None
        self._ready: list[Any] = []
        self._sizes: list[int] = []
        self._done = 0
        self._ended: str | None = None
        self._exhausted = False
        self._pid = 0
        self._clock = 0.0

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        binding = self._binding
        if binding is None or not self._ready or self._pid != os.getpid():
            binding = self._refill()
        cursor, route, first_step, _, counters, transform = binding
        batch, done = self._ready.pop(), self._done
        if transform is not None:
            try:
                batch = transform(batch, first_step + done)
            except BaseException as error:
                self.end("its transform failed")
                if isinstance(error, StopIteration):
                    raise RuntimeError(
                        "The transform raised StopIteration, which would cut the epoch short."
                    ) from error
                raise
        self._done = done = done + 1
        counters.batches += 1
        counters.rows += self._sizes.pop()
        cursor.standing, cursor.step = Standing.USED, first_step + done
        cursor.position = route.schedule.position(done)
        if not self._ready and done == route.steps:
            # Callers that know the length never ask again, so the last batch must do the tidying.
            cursor.position, cursor.finished = route.plan.size, True
            self._release()
        return batch

    @property
    def epoch(self) -> int | None:
        """The epoch that it is in, from its first `next()` to its `StopIteration`."""
        live = self._binding is not None and self._ended is None and not self._exhausted
        return self._binding.route.epoch if self._binding and live else None

    @property
    def delivering(self) -> bool:
        return self._binding is not None and self.epoch is not None and self._done < self._binding.route.steps

    def end(self, reason: str) -> None:
        """Release the pass. If it had batches left, asking for one is an error that gives `reason`."""
        if self.delivering:
            self._ended = reason
            self._release()
        elif self._ended is None:
            self._exhausted = True
        self._binding = None

    def _refill(self) -> Binding:
        if self._ended is not None:
            raise RuntimeError(f"This pass cannot go on, because {self._ended}. Iterate over the loader again.")
        if self._exhausted or (self._binding is not None and not self.delivering):
            self._exhausted, self._binding = True, None
            raise StopIteration
        began = time.perf_counter()
        if self._binding is None:
            self._binding, self._pid, self._clock = self._bind(self), os.getpid(), began
            if self._binding is None:
                self._exhausted = True
                raise StopIteration
        if self._pid != os.getpid():
            raise RuntimeError("This pass began in another process. Make the loader in the process that uses it.")
        _, route, _, chunks, counters, _ = binding = self._binding
        try:
            self._ready = next(chunks)[::-1]
        except BaseException as error:
            self.end(f"it was stopped by {type(error).__name__}")
            if isinstance(error, StopIteration):
                raise RuntimeError(f"The engine gave {self._done} of {route.steps} batches.") from None
            raise
        self._sizes = route.sizes(range(self._done, self._done + len(self._ready)))[::-1]
        now = time.perf_counter()
        if counters.batches:
            counters.wait_seconds += now - began
            counters.pass_seconds += now - self._clock
        else:
            counters.first_wait_seconds += now - began
        self._clock = now
        return binding

    def _release(self) -> None:
        self._ready = []
        if self._binding is not None and self._pid == os.getpid():
            self._binding.counters.pass_seconds += time.perf_counter() - self._clock
            # Another thread may be inside it; that one gets an error from the closed session.
            with contextlib.suppress(ValueError):
                self._binding.chunks.close()
