"""Compiling and launching the kernels in this folder's .cu files."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import resources
from typing import Any

import numpy as np

from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.rows import Array

OPTIONS = ("--std=c++17",)
_HELPERS = "jit.cu", "permutation.cu"
_KERNELS = (
    "digests.cu",
    "draws.cu",
    "indices.cu",
    "lists.cu",
    "jagged.cu",
    "rows.cu",
    "runs.cu",
    "tokens.cu",
    "values.cu",
)
_BLOCK = 256
_MAX_BLOCKS = 1 << 14  # Many times what any GPU runs at once. Each thread then takes several elements.
_MAX_LAYERS = 65535

_max_blocks: ContextVar[int | None] = ContextVar("max_blocks", default=None)


def source(generated: str | None = None) -> str:
    """The helpers, and then the `generated` kernels or else those of this folder."""
    files = _HELPERS + (() if generated else _KERNELS)
    return "\n".join([*((resources.files(__package__) / name).read_text() for name in files), generated or ""])


def launch(name: str, elements: int, *arguments: Array | int, layers: int = 1, generated: str | None = None) -> None:
    """Queue a kernel on the current stream, with a thread for each element of each layer.

    CuPy checks no argument against the signature. So every scalar parameter is 64 bits wide, and every
    scalar is passed that way.
    """
    if elements and layers:
        blocks = -(-elements // _BLOCK)
        grid = blocks if generated else min(blocks, _max_blocks.get() or _MAX_BLOCKS), min(layers, _MAX_LAYERS)
        _kernel(name, generated)(grid, (_BLOCK,), tuple(map(_argument, arguments)))


@contextmanager
def small_grids(blocks: int) -> Iterator[None]:
    """Within it, this thread's launches of the kernels in this folder have no more blocks than that."""
    before = _max_blocks.set(blocks)
    try:
        yield
    finally:
        _max_blocks.reset(before)


def address(array: Array) -> int:
    """Where a contiguous array starts. The caller keeps the array alive until its kernel is queued."""
    return int(_argument(array).data.ptr)


def _argument(value: Array | int) -> Any:
    if isinstance(value, int | np.integer):
        return np.uint64(int(value) % 2**64)
    if not value.flags.c_contiguous:
        raise ValueError("A kernel was given an array that is not contiguous.")
    return value


@cache
def _kernel(name: str, generated: str | None) -> Any:
    return _module(generated).get_function(name)


@cache
def _module(generated: str | None) -> Any:
    return cp.RawModule(code=source(generated), options=OPTIONS)  # CuPy compiles for each GPU, and caches on disk.
