"""A Dask client whose waits can be stopped, and notice a lost worker or scheduler.

Tasks are pinned to workers, since ranks must know whom to ask for a shard's rows.
A task pinned to a dead worker waits for ever, so every wait here watches its workers.
"""

import asyncio
import contextvars
import pickle
import random
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent import futures as threaded
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

import dask
import distributed
from dask.task_spec import Task
from dask.utils import parse_timedelta
from distributed.comm import get_address_host, parse_address
from distributed.protocol.pickle import dumps
from distributed.protocol.serialize import ToPickle

from gpu_shuffle.common.digests import digest_bytes
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.cluster.messages import PLUGIN, Answer, LostError, MissingError, Request

T = TypeVar("T")

Remote: TypeAlias = Any
"""A `distributed.Future`."""
Pinned: TypeAlias = tuple[Task, str]
"""A task and its worker."""

_STOP_CHECK_SECONDS = 0.05
_ROLL_CALL_SECONDS = 1.0
_SETTLE_SECONDS = 2.0
_REQUESTS_AT_ONCE = 32  # A client has 512 connections, and needs one for the scheduler while these wait.
_MESSAGE_BYTES = 8 << 20  # Dask warns of any graph above 10 MB.


def check_client(client: object) -> None:
    if not (client is None or isinstance(client, str | distributed.Client)):
        raise TypeError(
            "client must be a distributed.Client or a scheduler's address, such as cluster.scheduler_address; "
            f"got {client!r}."
        )
    if isinstance(client, distributed.Client) and client.asynchronous:
        raise TypeError("client is asynchronous. Pass its scheduler's address, or a Client(asynchronous=False).")


def patience() -> float:
    """How many seconds a silent scheduler, or a cluster with no workers, is waited for."""
    return float(parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))


def unique_key(kind: str) -> str:
    return f"gpu_shuffle_{kind}-{uuid.uuid4().hex}"


def neighbours(worker: str, workers: Iterable[str]) -> list[str]:
    """Those of `workers` on the same host as `worker`."""
    return [other for other in workers if get_address_host(other) == get_address_host(worker)]


def in_any_order(items: Iterable[T]) -> list[T]:
    """Another on each rank, so that not all begin with the same worker. The program's generator is spared."""
    shuffled = list(items)
    random.Random().shuffle(shuffled)
    return shuffled


def pickled(value: object) -> bytes:
    """Bytes that the scheduler passes on unread. Lambdas and `__main__`'s functions go by value."""
    return bytes(dumps(value))


@contextmanager
def releasing(remotes: Sequence[Remote]) -> Iterator[Sequence[Remote]]:
    """Let go of results on leaving; left to themselves they would last as long as any traceback."""
    try:
        yield remotes
    finally:
        for remote in remotes:
            remote.release()


class ClusterClient:
    """Make it in the thread that the user's code runs in; any thread may then use it."""

    def __init__(self, client: Any) -> None:
        self._owned = isinstance(client, str)
        self.client = _connect(client) if self._owned else client or _default_client()
        if self.client.status != "running":
            raise ConnectionError(f"The Dask client is {self.client.status}. Pass one that is connected.")
        self.scheduler: str = self.client.scheduler.address
        self.own_worker: str | None = None
        """The worker that this process is, if any."""
        self._context = contextvars.Context()
        self._calls: set[threaded.Future[Any]] = set()
        with suppress(ValueError):
            worker = distributed.get_worker()
            if worker.scheduler.address == self.scheduler:
                self.own_worker, self._worker = worker.address, worker
                # Where `get_worker` finds one, Dask hands that worker's data over without a copy.
                for variable, value in contextvars.copy_context().items():
                    if value is worker:
                        self._context.run(variable.set, value)

    @property
    def carries_device_memory(self) -> bool:
        return bool(parse_address(self.scheduler)[0].startswith("ucx"))

    @property
    def memory_limit(self) -> int | None:
        """Of the worker that this process is."""
        return self._worker.memory_manager.memory_limit if self.own_worker else None

    def workers(self, stop: Stop) -> list[str]:
        """The live workers' addresses, in the same order for every rank."""
        answer, deadline = self._begin(self.client.nthreads), time.monotonic() + patience()
        while not self._ends_soon(answer, stop):
            if time.monotonic() > deadline:
                raise self._disconnected(f"has not answered for {patience():g} s")
        workers, error = answer.result()
        if error is not None:
            raise self._disconnected("cannot be reached") from error
        return sorted(workers)

    def await_workers(self, stop: Stop, wanted: int = 1, seconds: float = 0.0) -> list[str]:
        """At least one worker, after waiting up to `seconds` for there to be `wanted`."""
        began = time.monotonic()
        while True:
            workers, waited = self.workers(stop), time.monotonic() - began
            if len(workers) >= wanted or (workers and waited > seconds):
                return workers
            if not workers and waited > patience():
                raise RuntimeError(
                    f"The Dask cluster at {self.scheduler} has had no workers for {patience():g} s. Start "
                    "some, and call client.wait_for_workers(n) first."
                )
            stop.wait(_ROLL_CALL_SECONDS / 4)

    def submit(self, tasks: Sequence[Pinned]) -> list[Remote]:
        """Start each task on its worker, in one message. Tasks whose keys exist already are shared."""
        self._check_connected()
        pins = {task.key: worker for task, worker in tasks}
        with dask.annotate(workers=pins.__getitem__):
            return list(self.client.get({task.key: task for task, _ in tasks}, list(pins), sync=False))

    def ship(self, key: str, data: bytes) -> Remote:
        """Leave `data` with the scheduler, once for all tasks, so that it outlives any worker."""
        self._check_connected()
        chunks: list[Any] = [data]
        if len(data) > _MESSAGE_BYTES:
            chunks = [data[first : first + _MESSAGE_BYTES] for first in range(0, len(data), _MESSAGE_BYTES)]
            chunks = [self.ship(f"gpu_shuffle_chunk-{digest_bytes(chunk)}", chunk) for chunk in chunks]
        return self.client.submit(_join, *chunks, key=key)

    def run(self, tasks: Sequence[Pinned], stop: Stop) -> list[Any]:
        with releasing(self.submit(tasks)) as remotes:
            return self.gather(remotes, {worker for _, worker in tasks}, stop)

    def gather(
        self,
        remotes: Sequence[Remote],
        workers: Collection[str],
        stop: Stop,
        meanwhile: Callable[[], None] | None = None,
    ) -> list[Any]:
        """Results straight from their workers, or the first error as it is. If stopped, it releases them."""
        gather = self._begin(lambda: self.client.gather(remotes, direct=True))
        try:
            return list(self._result(gather, workers, stop, meanwhile))
        except LostError as lost:
            if lost.__cause__ is None or not any(remote.status == "error" for remote in remotes):
                raise  # What the other workers have done stays. The gather ends when the lost results are released.
            error = lost.__cause__
        except BaseException:
            if not gather.done():
                self._end_gather(gather, remotes)
            raise
        raise error

    def ask(self, requests: Mapping[str, Request], stop: Stop) -> dict[str, Answer]:
        """Each worker's answer to its request, past the scheduler."""
        waiting, answers = in_any_order(requests), {}

        async def in_turn() -> None:
            while waiting:
                worker = waiting.pop()
                answers[worker] = await self._ask(worker, requests[worker])

        try:
            self.call(lambda: asyncio.gather(*(in_turn() for _ in waiting[:_REQUESTS_AT_ONCE])), requests, stop)
        finally:
            waiting.clear()
        return answers

    def tell(self, requests: Mapping[str, Request]) -> None:
        """`ask`, with no wait and no error."""
        with suppress(ConnectionError):
            for worker, request in requests.items():
                self._begin(partial(self._tell, worker, request))

    def call(self, operation: Callable[[], Any], workers: Collection[str], stop: Stop) -> Any:
        """Run one of the client's methods, unless one of `workers` leaves first."""
        return self._result(self._begin(operation), workers, stop)

    def check_present(self, workers: Collection[str], stop: Stop) -> None:
        if gone := set(workers) - set(self.workers(stop)):
            raise LostError(f"the worker {min(gone)} left the cluster")

    def close(self) -> None:
        if self._owned:
            threaded.wait(list(self._calls), _SETTLE_SECONDS)
            self.client.close()

    async def _ask(self, worker: str, request: Request) -> Answer:
        if worker == self.own_worker:  # With no copy, so device memory stays where it is.
            answer: Answer = await self._worker.plugins[PLUGIN].answer(request, local=True)
            return answer
        reply = await getattr(self.client.rpc(worker), PLUGIN)(request=ToPickle(request))
        if reply is None:  # No such handler.
            return MissingError(f"the worker {worker} was restarted")
        return pickle.loads(reply["error"]) if "error" in reply else list(reply["items"])

    async def _tell(self, worker: str, request: Request) -> None:
        await asyncio.wait_for(self._ask(worker, request), _SETTLE_SECONDS)

    def _begin(self, operation: Callable[[], Any]) -> "threaded.Future[tuple[Any, BaseException | None]]":
        """Calls are abandoned, never cancelled: a client's gathers share one task, which would die too."""

        async def outcome() -> tuple[Any, BaseException | None]:
            try:
                return await operation(), None  # On its event loop, a client's methods are coroutines.
            except (Exception, asyncio.CancelledError) as error:
                return None, error

        self._check_connected()
        call = self._context.copy().run(asyncio.run_coroutine_threadsafe, outcome(), self.client.loop.asyncio_loop)
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call

    def _result(
        self,
        call: "threaded.Future[Any]",
        workers: Collection[str],
        stop: Stop,
        meanwhile: Callable[[], None] | None = None,
    ) -> Any:
        roll_call = time.monotonic() + _ROLL_CALL_SECONDS
        while not self._ends_soon(call, stop):
            if meanwhile:
                meanwhile()
            if time.monotonic() > roll_call:
                self.check_present(workers, stop)
                roll_call = time.monotonic() + _ROLL_CALL_SECONDS
        value, error = call.result()
        if error is None:
            return value
        self.check_present(workers, stop)  # A worker that leaves in mid-call can cause any error, even a KeyError.
        if isinstance(error, OSError | threaded.CancelledError | asyncio.CancelledError):
            raise LostError(f"Dask lost a result or a connection ({error!r})") from error
        raise error

    def _end_gather(self, gather: "threaded.Future[Any]", remotes: Sequence[Remote]) -> None:
        """Cancel unfinished tasks, but let finished ones' results arrive, or Dask logs them as lost."""

        async def end() -> None:  # On the event loop, so that no task finishes between the check and the release.
            if all(remote.done() for remote in remotes):
                await asyncio.wrap_future(gather)
            for remote in remotes:
                remote.release()

        with suppress(ConnectionError):
            threaded.wait([self._begin(end)], _SETTLE_SECONDS)

    def _ends_soon(self, call: "threaded.Future[Any]", stop: Stop) -> bool:
        stop.check()
        ended = bool(threaded.wait([call], _STOP_CHECK_SECONDS).done)
        self._check_connected()
        return ended

    def _check_connected(self) -> None:
        if self.client.status != "running":
            raise self._disconnected("is gone, or the client was closed")

    def _disconnected(self, how: str) -> ConnectionError:
        return ConnectionError(
            f"The Dask scheduler at {self.scheduler} {how}. Connect to a running cluster and make a new "
            "loader; load_state_dict resumes it."
        )


def _connect(address: str) -> Any:
    try:
        return distributed.Client(address, set_as_default=False, name="gpu_shuffle")
    except OSError as error:
        raise ConnectionError(
            f"No Dask scheduler answered at {address} within {patience():g} s. Check the address, and that it runs."
        ) from error


def _default_client() -> Any:
    try:
        return distributed.get_client()
    except ValueError:
        raise ValueError(
            "There is no Dask client in this process. Pass one, or a scheduler's address, as in "
            'Cluster("tcp://scheduler:8786"), or make the loader inside launch().'
        ) from None


def _join(*chunks: bytes) -> bytes:
    return b"".join(chunks)
