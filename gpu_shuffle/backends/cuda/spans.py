"""pylibcudf's buffers as CuPy arrays, with no copy."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.rows import Array


def view(span: Any, dtype: DTypeLike, first: int, count: int) -> Array:
    """Items of a buffer on the current GPU. The array keeps the buffer alive."""
    if not count:
        return cp.empty(0, dtype)  # An empty column may have no buffer.
    itemsize = np.dtype(dtype).itemsize
    memory = cp.cuda.UnownedMemory(span.ptr, (first + count) * itemsize, span, cp.cuda.runtime.getDevice())
    return cp.ndarray((count,), dtype, cp.cuda.MemoryPointer(memory, first * itemsize))
