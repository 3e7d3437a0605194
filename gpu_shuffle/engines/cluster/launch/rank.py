"""The side of `launch` that runs on a worker."""

import asyncio
import ctypes
import gc
import os
import pickle
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import distributed
import psutil  # type: ignore[import-untyped]
import torch
import torch.distributed as dist

# DDP imports this, and its default arguments would then keep that launch's group, and its connections, for ever.
import torch.distributed.nn.functional
from distributed.comm import get_address_host

GRACE_SECONDS = 10.0
"""How long a rank has to stop, once told to."""
_STARTING_SECONDS = 1.0


class WorkerInfo(NamedTuple):
    process: tuple[str, int]
    gpu: tuple[str, str] | None
    """The host, and the first GPU that the worker sees there."""
    store_address: tuple[str, int]
    """Where it listens for the other ranks, if it is the first."""


class RankInfo(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    own_gpu: bool
    master_host: str
    master_port: int


class _Stopped(BaseException):
    """Raised in a rank's thread because another rank has failed."""


@dataclass
class _Rank:
    listener: socket.socket | None = None
    store: Any = None
    """Rank 0's serves the others, so it is kept until all have finished."""
    thread: int | None = None
    """While it may be interrupted."""
    running: bool = False
    cancelled: bool = False
    changed: threading.Condition = field(default_factory=threading.Condition)


_ranks: dict[str, _Rank] = {}
_in_use = threading.Lock()


def register(name: str, first: bool) -> WorkerInfo:
    _check_free()
    host, machine = get_address_host(distributed.get_worker().address), socket.gethostname()
    # torch would listen on every interface, where the worker may be on one for a reason.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family) if first else None
    rank = _ranks.setdefault(name, _Rank())  # Workers that share a process both come here before they are refused.
    if listener:
        rank.listener = listener
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    gpu = (machine, first_gpu) if torch.cuda.is_available() else None
    return WorkerInfo((f"{machine} {host}", os.getpid()), gpu, (host, listener.getsockname()[1] if listener else 0))


def run(name: str, info: RankInfo, program: bytes) -> Any:
    distributed.secede()  # The worker's thread is needed for the tasks that feed the ranks.
    distributed.get_client()  # From now on it is the default one, in any thread.
    rank = _ranks[name]
    try:
        with _running(rank), _environment(info):
            try:
                _allow_interrupt(rank, True)
                _join_group(rank, info)
                result = _call(program)
            finally:
                _allow_interrupt(rank, False)
            _leave_group()
            return result
    except _Stopped:
        return None
    except BaseException as error:
        # The group is left only when the caller says so, so that the caller hears of this before any peer fails too.
        where = f"rank {info.rank}, on the worker {distributed.get_worker().address}"
        if not isinstance(error, Exception):  # Dask would shut the worker down.
            raise RuntimeError(f"The function raised {error!r} in {where}.") from error
        error.add_note(f"Raised in {where}.")
        raise


async def stop(name: str) -> bool:
    """Stop the rank if it runs, and tidy up. False if it does not stop."""
    return await asyncio.to_thread(_stop, name)


def _stop(name: str) -> bool:
    rank = _ranks.get(name)
    if rank is None:
        return True
    with rank.changed:
        rank.cancelled = True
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
        if rank.store is not None and not rank.running:  # Its caller died before stopping it.
            _stop(name)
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
            if rank.cancelled:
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
        elif rank.cancelled:
            raise _Stopped


def _raise_in(thread: int, kind: type[BaseException] | None) -> None:
    """As Ctrl-C does for the main thread: at its next line of Python. None withdraws what is pending."""
    # Python 3.11 would give it to a thread that this one is just starting, and would then wait for that for ever.
    deadline = time.monotonic() + _STARTING_SECONDS
    while kind and time.monotonic() < deadline and any(one.ident is None for one in threading.enumerate()):
        time.sleep(0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind) if kind else None)


@contextmanager
def _environment(info: RankInfo) -> Iterator[None]:
    """torchrun's variables, which libraries read."""
    variables = {
        "RANK": info.rank,
        "WORLD_SIZE": info.world_size,
        # Programs take it for their GPU's number, and a dask-cuda worker sees its own GPU as 0.
        "LOCAL_RANK": 0 if info.own_gpu else info.local_rank,
        "LOCAL_WORLD_SIZE": info.local_size,
        "MASTER_ADDR": info.master_host,
        "MASTER_PORT": info.master_port,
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


def _join_group(rank: _Rank, info: RankInfo) -> None:
    descriptor = rank.listener.detach() if rank.listener else None
    rank.store = dist.TCPStore(  # type: ignore[attr-defined]
        info.master_host,
        info.master_port,
        info.world_size,
        is_master=info.rank == 0,
        wait_for_workers=False,
        master_listen_fd=descriptor,
    )
    if info.own_gpu:
        torch.cuda.set_device(0)
    backend = "cpu:gloo,cuda:nccl" if info.own_gpu else "gloo"
    dist.init_process_group(backend, store=rank.store, rank=info.rank, world_size=info.world_size)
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
