"""Running a transform in the trainer's thread, or on others ahead of it."""

import contextlib
import contextvars
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from gpu_shuffle.common.threads import Pool

_AHEAD = 2  # Batches for each thread, so that a slow one holds none of the others up.


class Transform(NamedTuple):
    apply: Callable[[Any, int], Any]
    """Takes a batch and its step in the rank plan."""
    threads: int
    for_thread: Callable[[Callable[[], Any]], Callable[[], Any]]
    """Makes a call act on any thread as it would on this one."""


class Transforming(NamedTuple):
    lists: Iterator[list[Any]]
    finish: Callable[[Any, int], Any] | None
    """From an item of those lists and its step to what the trainer gets, unless that is the item itself."""
    close: Callable[[], None]
    """A finalizer holds this. So it does not refer to the transform, which may refer to the loader."""


def transforming(chunks: Generator[list[Any], None, None], transform: Transform | None) -> Transforming:
    if transform is None or not transform.threads:
        return Transforming(chunks, transform.apply if transform else None, partial(_close, chunks, None))
    pool = Pool("transform", transform.threads)
    futures = _ahead(chain.from_iterable(chunks), transform, pool)
    return Transforming(futures, lambda future, _: future.result(), partial(_close, chunks, pool))


def _ahead(batches: Iterator[Any], transform: Transform, pool: Pool) -> Iterator[list[Future[Any]]]:
    pending: deque[Future[Any]] = deque()

    def drain(left: int) -> Iterator[list[Future[Any]]]:
        while len(pending) > left:
            yield [pending.popleft()]

    try:
        for step, batch in enumerate(batches):
            call = transform.for_thread(partial(transform.apply, batch, step))
            pending.append(pool.submit(contextvars.copy_context().run, call))
            del batch, call
            yield from drain(_AHEAD * transform.threads)
    except Exception:
        yield from drain(0)  # The batches before a failure are handed out first.
        raise
    yield from drain(0)


def _close(chunks: Generator[Any, None, None], pool: Pool | None) -> None:
    if pool:
        pool.close()
    with contextlib.suppress(ValueError):  # Another thread is inside it, and will close it.
        chunks.close()
