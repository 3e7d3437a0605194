"""What runs on the workers."""

import pickle
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import distributed
import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends import blocks
from gpu_shuffle.backends.blocks import Block, Note
from gpu_shuffle.backends.choice import Device
from gpu_shuffle.backends.layout import Layout
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.backends.vectors import Array, Lists
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.base import Job
from gpu_shuffle.engines.cluster.link import LostError
from gpu_shuffle.engines.loading import Loading
from gpu_shuffle.sources.scan import Scan

WORKER_GPU = "cuda:0"
"""dask-cuda shows each worker its own GPU first, and Dask puts all arrays that it receives there."""

Parcel: TypeAlias = tuple[Array, tuple[tuple[Array, Array], ...], Layout, frozenset[Note], str]
"""A block's words, lists, layout and notes, and where its arrays are.

Plain tuples that start with an array: only in those does Dask count, spill and send arrays as buffers.
"""

_one_load_at_a_time = threading.Lock()


class Summary(NamedTuple):
    layout: Layout
    notes: frozenset[Note]
    nbytes: int
    device: str


def wrap(block: Block, device: str, convert: Callable[[Array], Array] = lambda array: array) -> Parcel:
    lists = tuple((convert(values), convert(offsets)) for values, offsets in block.lists)
    return convert(block.words), lists, block.layout, block.notes, device


def unwrap(parcel: Parcel, backend: Backend) -> Block:
    """The block, copied to the back end's device if it came through the host."""
    words, lists, layout, notes, device = parcel
    arrays = [words, *(array for pair in lists for array in pair)]
    if device != backend.device:
        arrays = [backend.upload(array) for array in arrays]
    return Block(layout, arrays[0], tuple(map(Lists, arrays[1::2], arrays[2::2])), notes)


def parts_prefix(name: str) -> str:
    return f"gpu_shuffle_parts-{name}"


def load(name: str, recipe: bytes, description: str, for_gpu: bool, workers_on_host: int) -> Parcel:
    """Decode and pack some parts into a shard."""
    # Loading has threads of its own, and the parts of a Dask frame wait for tasks that need this one's place.
    distributed.secede()
    on_gpu = for_gpu and Device.choose(None).kind == "cuda"
    # One for this shard alone, so that its memory returns to the device, not to a pool, when Dask drops it.
    backend = Device.choose(WORKER_GPU if on_gpu else "cpu").open(workers_on_host)
    job = Job(Scan(description, (), (), pickle.loads(_pickled_parts(name)), None), pickle.loads(recipe), backend)
    with _one_load_at_a_time:
        try:
            loaded = list(Loading(job, Stop()).blocks())
            with backend.background():
                return wrap(blocks.concatenate(backend, loaded), backend.device)
        finally:
            backend.trim()


def summarize(shard: Parcel) -> Summary:
    backend, block = _opened(shard)
    return Summary(block.layout, block.notes, block.nbytes, backend.device)


def take(shard: Parcel, rows: NDArray[Any], receiver: str) -> Parcel:
    """Some of a shard's rows. They stay on the GPU if Dask can deliver them to the device `receiver`."""
    backend, block = _opened(shard)
    with backend.background():
        piece = blocks.take(backend, block, backend.upload(rows).astype(np.int64))
        return wrap(piece, receiver) if receiver == backend.device else wrap(piece, "cpu", backend.download)


def lengths(shard: Parcel, index: int) -> NDArray[np.int64]:
    backend, block = _opened(shard)
    with backend.background():
        return np.diff(backend.download(block.lists[index].offsets))


def _pickled_parts(name: str) -> bytes:
    """Any rank's copy. Parts can hold rows, so each rank puts them here itself, past the scheduler.

    They are no dependency of the task: one that ranks share must be the same for all of them, and
    scattering twice under one key races with its release.
    """
    worker = distributed.get_worker()
    for key in list(worker.state.tasks):
        if isinstance(key, str) and key.startswith(parts_prefix(name)) and (data := worker.data.get(key)):
            return bytes(data)
    raise LostError("the loader that first asked for a shard was closed")


def _opened(shard: Parcel) -> tuple[Backend, Block]:
    backend = _backend(shard[-1])
    return backend, unwrap(shard, backend)


@cache
def _backend(device: str) -> Backend:
    return Device.choose(device).open(1)
