"""Background work that stops when asked, and at interpreter exit.

`ThreadPoolExecutor` will not do: at exit it finishes all queued work before any hook can cancel it.
"""

import _thread
import atexit
import contextlib
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from typing import Any, TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")

_CLOSED = "The loader was closed."
_FINALIZER_SECONDS = 1.0
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Stop(threading.Event):
    """A request to stop, which long tasks check between pieces of work."""

    def __init__(self, parent: "Stop | None" = None) -> None:
        super().__init__()
        self._parent = parent

    def check(self) -> None:
        if self.is_set():
            raise CancelledError(_CLOSED)
        if self._parent is not None:
            self._parent.check()


NEVER = Stop()
"""For work that only its caller's own thread can interrupt."""


class _Task(Future[R]):
    def result(self, timeout: float | None = None) -> R:
        try:
            # A Ctrl-C that lands as an untimed wait begins, or on another thread, is not seen until the wait ends.
            while timeout is None and not self.done():
                with contextlib.suppress(TimeoutError, CancelledError):
                    self.exception(0.2)
            if self.cancelled():
                raise CancelledError(_CLOSED)
            return super().result(timeout)
        finally:
            del self  # A traceback holds this frame, which would close a reference cycle.


class Pool:
    """Daemon threads, started on demand, that run tasks in the order given."""

    def __init__(self, name: str, size: int = 1, stop: Stop | None = None) -> None:
        self.stop = stop or Stop()
        self._name, self._size, self._pid = name, size, os.getpid()
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None]
        self._tasks = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = False
        self._lock = threading.RLock()
        _pools.add(self)

    def submit(self, function: Callable[..., R], *arguments: Any) -> Future[R]:
        future: Future[R] = _Task()
        with self._lock:
            if self._closed:
                raise CancelledError(_CLOSED)
            self._tasks.put((future, function, arguments))
            if len(self._threads) < self._size:
                thread = threading.Thread(target=self._work, name=f"gpu_shuffle-{self._name}", daemon=True)
                self._threads.append(thread)  # First, since Ctrl-C can interrupt start().
                thread.start()
        return future

    def map(
        self, function: Callable[[T], R], items: Iterable[T], *, ahead: int, first_here: bool = False
    ) -> Generator[R, None, None]:
        """Results in order, at most `ahead` beyond the one handed out. Closing it cancels tasks that wait.

        With `first_here` the caller computes the first itself, and so need not wait for a thread to get a core.
        """
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(Future() if first_here else self.submit(function, item))
                if first_here:
                    pending[0].set_result(function(item))
                    first_here = False
                del item
                if len(pending) > ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            while pending:
                pending.pop().cancel()

    def close(self) -> None:
        """Cancel waiting tasks, and wait for running ones."""
        if self._pid != os.getpid():
            return  # Threads do not survive a fork, but the locks that they held do.
        with self._lock:
            self._closed = True
            for _ in self._threads:
                self._tasks.put(None)
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                if thread.is_alive():
                    thread.join()

    def _work(self) -> None:
        while task := self._tasks.get():
            if self._closed:
                task[0].cancel()
            _run(*task)
            del task  # An idle thread must not hold the last task's data.


def _run(future: Future[R], function: Callable[..., R], arguments: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)
            del future  # The traceback holds this frame, which would close a reference cycle.


def result_if_ready(future: Future[R] | None) -> R | None:
    """None unless it has ended well."""
    ready = future is not None and future.done() and not future.cancelled() and not future.exception()
    return future.result() if future and ready else None


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], *, threads: int, ahead: int, name: str
) -> Generator[R, None, None]:
    """`map` on `threads` threads (0: the caller's), at most `ahead` results beyond the one handed out."""
    if threads == 0:
        yield from map(function, items)
        return
    with contextlib.closing(Pool(name, threads)) as pool:
        yield from pool.map(function, items, ahead=ahead)


def run_finalizer(release: Callable[[], None]) -> None:
    """Release what a dropped object held, on another thread, and wait for that only a while.

    The collector runs finalizers at any line of any thread. That thread may hold a lock that `release` needs, or be
    one of those that it waits for.
    """
    if not threading.main_thread().is_alive():  # The interpreter is exiting, and may refuse to start a thread.
        if threading.current_thread() is threading.main_thread():
            release()
        return
    pool = Pool("finalize")
    pool.submit(_release_and_close, release, pool)
    if not threading.current_thread().name.startswith("gpu_shuffle-"):
        try:
            pool._threads[0].join(_FINALIZER_SECONDS)
        except KeyboardInterrupt:  # Python would print it and go on, so it is raised again outside the finalizer.
            threading.Timer(_FINALIZER_SECONDS / 20, _thread.interrupt_main).start()


def in_finalizer() -> bool:
    """Whether this thread is one that `run_finalizer` started."""
    return threading.current_thread().name.startswith("gpu_shuffle-finalize")


def _release_and_close(release: Callable[[], None], pool: Pool) -> None:
    with contextlib.closing(pool):
        try:
            release()
        except Exception:  # Nobody is left to raise it to.
            log.exception("Releasing a dropped loader failed.")


@atexit.register
def _close_all() -> None:
    # A daemon thread still inside Arrow or a kernel when the interpreter goes can abort the process.
    pools = [pool for pool in _pools if pool._pid == os.getpid()]
    for pool in pools:
        pool.stop.set()
    for pool in pools:
        pool.close()
