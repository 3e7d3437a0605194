"""Rows in host memory, which the GPU reads over the bus."""

import logging
from contextlib import ExitStack
from typing import Any

from numpy.typing import NDArray

from gpu_shuffle.backends.blocks import take
from gpu_shuffle.backends.cuda import jit, streams
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.rows import Array, Block

log = logging.getLogger(__name__)

_MAPPED, _READ_ONLY = 0x02, 0x08  # cudaHostRegister's flags, in driver_types.h.
# A read over the bus takes microseconds, and a full grid would hold every multiprocessor meanwhile. These blocks keep
# 64 KiB of reads in flight, which at 2 microseconds each is about what PCIe 4 carries.
_BLOCKS = 32


class PinnedRows:
    def __init__(self, backend: Backend, gpu: int, block: Block) -> None:
        self._backend, self._gpu = backend, gpu
        with backend.background(), ExitStack() as registered:
            arrays = [self._register(array, registered) for array in block.arrays]
            self._block, self._registered = (
                Block.from_arrays(block.layout, arrays, block.warnings),
                registered.pop_all(),
            )

    @classmethod
    def of(cls, backend: Backend, gpu: int, block: Block) -> "PinnedRows | None":
        try:
            return cls(backend, gpu, block)
        except RuntimeError as error:
            log.warning("The GPU cannot read the table in place, so the host copies its rows up: %s", error)
            return None

    def take(self, rows: Array) -> Block:
        with jit.small_grids(_BLOCKS):
            return take(self._backend, self._block, rows)

    def close(self) -> None:
        with streams.on_gpu(self._gpu):
            self._registered.close()

    def _register(self, array: NDArray[Any], registered: ExitStack) -> Array:
        if not array.size:
            return cp.empty(array.shape, array.dtype)
        runtime, start = cp.cuda.runtime, array.ctypes.data
        runtime.hostRegister(start, array.nbytes, _MAPPED | (0 if array.flags.writeable else _READ_ONLY))
        registered.callback(runtime.hostUnregister, start)
        # Where a GPU cannot use the host's own address, it is given another.
        memory = cp.cuda.UnownedMemory(
            runtime.pointerGetAttributes(start).devicePointer, array.nbytes, array, self._gpu
        )
        return cp.ndarray(array.shape, array.dtype, cp.cuda.MemoryPointer(memory, 0))
