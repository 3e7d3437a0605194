"""The side of `launch` that runs on a worker."""

import asyncio
import ctypes
import gc
import os
import pickle
import socket
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import distributed
import psutil  # type: ignore[import-untyped]
import torch
import torch.distributed as dist
from distributed.comm import get_address_host

GRACE_SECONDS = 10.0
"""How long a rank has to stop, once told to."""


class Enlisted(NamedTuple):
    process: tuple[str, int]
    gpu: tuple[str, str] | None
    """The host, and the first GPU that the worker sees there."""
    meeting: tuple[str, int]
    """Where it listens for the other ranks, if it is the first."""


class Seat(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    own_gpu: bool
    meeting_host: str
    meeting_port: int


class _Stopped(BaseException):
    """Raised in a rank's thread because another rank has failed."""


@dataclass
class _Rank:
    listener: socket.socket | None
    store: Any = None
    """Rank 0's serves the others, so it is kept until all have finished."""
    thread: int | None = None
    """While it may be interrupted."""
    running: bool = False
    dismissed: bool = False
    changed: threading.Condition = field(default_factory=threading.Condition)


_ranks: dict[str, _Rank] = {}
_in_use = threading.Lock()


def enlist(name: str, first: bool) -> Enlisted:
    _check_free()
    host, machine = get_address_host(distributed.get_worker().address), socket.gethostname()
    # torch would listen on every interface, where the worker may be on one for a reason.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family) if first else None
    _ranks[name] = _Rank(listener)
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    gpu = (machine, first_gpu) if torch.cuda.is_available() else None
    return Enlisted((f"{machine} {host}", os.getpid()), gpu, (host, listener.getsockname()[1] if listener else 0))


def run(name: str, seat: Seat, program: bytes) -> Any:
    distributed.secede()  # The worker's thread is needed for the tasks that feed the ranks.
    distributed.get_client()  # From now on it is the default one, in any thread.
    rank = _ranks[name]
    try:
        with _running(rank), _environment(seat):
            try:
                _allow_interrupt(rank, True)
                _join_group(rank, seat)
                result = _call(program)
            finally:
                _allow_interrupt(rank, False)
            _leave_group()
            return result
    except _Stopped:
        return None
    except BaseException as error:
        # The group is left only on dismissal, so that the caller hears of this before any peer fails too.
        where = f"rank {seat.rank}, on the worker {distributed.get_worker().address}"
        if not isinstance(error, Exception):  # Dask would shut the worker down.
            raise RuntimeError(f"The function raised {error!r} in {where}.") from error
        error.add_note(f"Raised in {where}.")
        raise


async def dismiss(name: str) -> bool:
    """Stop the rank if it runs, and tidy up. False if it does not stop."""
    return await asyncio.to_thread(_dismiss, name)


def _dismiss(name: str) -> bool:
    rank = _ranks.get(name)
    if rank is None:
        return True
    with rank.changed:
        rank.dismissed = True
        if rank.thread is not None:
            _raise_in(rank.thread, _Stopped)
            _abort_nccl()
        if not rank.changed.wait_for(lambda: not rank.running, GRACE_SECONDS):
            return False
    if rank.store is not None:
        _leave_group()  # This frees any peer that waits for this rank in a collective.
    if rank.listener:
        rank.listener.close()
    _ranks.pop(name, None)
    return True


def _call(program: bytes) -> Any:
    fn, args = pickle.loads(program)
    return fn(*args)


def _check_free() -> None:
    for name, rank in list(_ranks.items()):
        if rank.store is not None and not rank.running:  # Its caller died before it could dismiss it.
            _dismiss(name)
    if _in_use.locked() or dist.is_initialized():
        raise _busy()


def _busy() -> RuntimeError:
    return RuntimeError(
        f"The worker {distributed.get_worker().address} is in a torch process group already. Wait for the other "
        "launch to end, or call client.restart()."
    )


@contextmanager
def _running(rank: _Rank) -> Iterator[None]:
    if not _in_use.acquire(blocking=False):
        raise _busy()
    try:
        with rank.changed:
            if rank.dismissed:
                raise _Stopped
            rank.running = True
        yield
    except BaseException as error:
        # Dask keeps the exception, and its frames would keep the model, the loaders and their rows.
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        _in_use.release()
        with rank.changed:
            rank.running = False
            rank.changed.notify_all()


def _allow_interrupt(rank: _Rank, allowed: bool) -> None:
    with rank.changed:
        rank.thread = threading.get_ident() if allowed else None
        if not allowed:
            _raise_in(threading.get_ident(), None)
        elif rank.dismissed:
            raise _Stopped


def _raise_in(thread: int, kind: type[BaseException] | None) -> None:
    """As Ctrl-C does for the main thread: at its next line of Python. None withdraws what is pending."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind) if kind else None)


@contextmanager
def _environment(seat: Seat) -> Iterator[None]:
    """torchrun's variables, which libraries read."""
    variables = {
        "RANK": seat.rank,
        "WORLD_SIZE": seat.world_size,
        # Programs take it for their GPU's number, and a dask-cuda worker sees its own GPU as 0.
        "LOCAL_RANK": 0 if seat.own_gpu else seat.local_rank,
        "LOCAL_WORLD_SIZE": seat.local_size,
        "MASTER_ADDR": seat.meeting_host,
        "MASTER_PORT": seat.meeting_port,
    }
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _worker_interface()):
        variables["GLOO_SOCKET_IFNAME"] = interface
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _worker_interface() -> str | None:
    """Gloo would go by the host's name, which need not lead to the network that the workers share."""
    host = get_address_host(distributed.get_worker().address)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(one.address == host for one in addresses)), None)


def _join_group(rank: _Rank, seat: Seat) -> None:
    descriptor = rank.listener.detach() if rank.listener else None
    rank.store = dist.TCPStore(  # type: ignore[attr-defined]
        seat.meeting_host,
        seat.meeting_port,
        seat.world_size,
        is_master=seat.rank == 0,
        wait_for_workers=False,
        master_listen_fd=descriptor,
    )
    if seat.own_gpu:
        torch.cuda.set_device(0)
    backend = "cpu:gloo,cuda:nccl" if seat.own_gpu else "gloo"
    dist.init_process_group(backend, store=rank.store, rank=seat.rank, world_size=seat.world_size)
    dist.all_reduce(torch.zeros(1))  # A rank that left at once could cut off one that is still connecting.


def _leave_group() -> None:
    gc.collect()  # Loaders that were left open, and models that hold the group's connections.
    if dist.is_initialized():
        dist.destroy_process_group()


def _abort_nccl() -> None:
    """Unlike Gloo's, an NCCL collective need not notice that its peer has left."""
    with suppress(RuntimeError, ValueError):  # The rank may be leaving the group just now.
        if dist.is_initialized() and "nccl" in dist.get_backend():
            dist.distributed_c10d._abort_process_group()
