"""What runs on the workers."""

import asyncio
import pickle
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import distributed
import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends import blocks
from gpu_shuffle.backends.choice import Device
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common import ranks
from gpu_shuffle.common.threads import NEVER
from gpu_shuffle.engines.cluster.client import LostError
from gpu_shuffle.rows import Array, Block, DeferredWarning, Layout
from gpu_shuffle.sources.scan import Scan
from gpu_shuffle.storage.loading import Load

WORKER_GPU = "cuda:0"
"""dask-cuda shows each worker its own GPU first, and Dask puts all arrays that it receives there."""

BlockArrays: TypeAlias = tuple[Array, tuple[Array, ...], Layout, frozenset[DeferredWarning], str]
"""A block's words, its other arrays, its layout and warnings, and where its arrays are.

Plain tuples that start with an array: only in those does Dask count, spill and send arrays as buffers.
"""

_one_load_at_a_time = threading.Lock()


class Summary(NamedTuple):
    layout: Layout
    warnings: frozenset[DeferredWarning]
    nbytes: int
    device: str


def wrap(block: Block, device: str, convert: Callable[[Array], Array] = lambda array: array) -> BlockArrays:
    words, *others = map(convert, block.arrays)
    return words, tuple(others), block.layout, block.warnings, device


def unwrap(wrapped: BlockArrays, backend: Backend) -> Block:
    """The block, copied to the back end's device if it came through the host."""
    words, others, layout, warnings, device = wrapped
    arrays = [array if device == backend.device else backend.upload(array) for array in (words, *others)]
    return Block.from_arrays(layout, arrays, warnings)


def fragments_prefix(name: str) -> str:
    return f"gpu_shuffle_fragments-{name}"


def load_shard(name: str, encoder: bytes, description: str, for_gpu: bool, workers_on_host: int) -> BlockArrays:
    """Decode and pack some fragments into a shard."""
    # Loading has threads of its own, and the fragments of a Dask frame wait for tasks that need this one's place.
    distributed.secede()
    on_gpu = for_gpu and Device.choose(None).kind == "cuda"
    # One for this shard alone, so that its memory returns to the device, not to a pool, when Dask drops it.
    backend = Device.choose(WORKER_GPU if on_gpu else "cpu").open(workers_on_host, serving=True)
    load = Load(Scan(description, (), (), pickle.loads(_pickled_fragments(name)), None), pickle.loads(encoder), backend)
    with _one_load_at_a_time:
        try:
            return wrap(load.joined(NEVER), backend.device)
        finally:
            backend.trim()


def summarize(shard: BlockArrays) -> Summary:
    backend, block = _opened(shard)
    return Summary(block.layout, block.warnings, block.nbytes, backend.device)


def take(shard: BlockArrays, rows: NDArray[Any], receiver: str, is_local: bool) -> BlockArrays:
    """Some of a shard's rows, for the device `receiver`, which `is_local` if it is this process's.

    Dask sends device memory only after waiting for the default stream. Where a rank trains, that stream may be waiting
    for the rank that asks, so the rows are brought to the host here.
    """
    receiver = receiver if is_local or ranks.process_group() is None else "cpu"
    backend, block = _opened(shard)
    with backend.background():
        taken = blocks.take(backend, block, backend.upload(rows).astype(np.int64))
        return wrap(taken, receiver) if receiver == backend.device else wrap(taken, "cpu", backend.download)


def lengths(shard: BlockArrays, index: int) -> NDArray[np.int64]:
    backend, block = _opened(shard)
    with backend.background():
        return np.diff(backend.download(block.lists[index].offsets))


def _pickled_fragments(name: str) -> bytes:
    """Any rank's copy. Fragments can hold rows, so each rank puts them here itself, past the scheduler.

    They are no dependency of the task: one that ranks share must be the same for all of them, and
    scattering twice under one key races with its release.
    """
    worker = distributed.get_worker()
    own_key = worker.get_current_task()

    async def find() -> bytes:  # On the event loop, so that the keys and the task's state are of one moment.
        for key in worker.state.tasks:
            if isinstance(key, str) and key.startswith(fragments_prefix(name)) and (data := worker.data.get(key)):
                return bytes(data)
        if worker.state.tasks[own_key].state == "cancelled":  # The next loader may take this run over.
            raise distributed.Reschedule
        raise LostError("the loader that first asked for a shard was closed")

    return asyncio.run_coroutine_threadsafe(find(), worker.loop.asyncio_loop).result()


def _opened(shard: BlockArrays) -> tuple[Backend, Block]:
    backend = _backend(shard[-1])
    return backend, unwrap(shard, backend)


@cache
def _backend(device: str) -> Backend:
    return Device.choose(device).open(1, serving=True)
