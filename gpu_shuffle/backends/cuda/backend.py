"""`Backend` on one NVIDIA GPU."""

import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from gpu_shuffle.backends.blocks import as_array, fitting_layout
from gpu_shuffle.backends.cuda import (
    counts,
    dictionaries,
    digests,
    draws,
    indices,
    jagged,
    libraries,
    lists,
    tokens,
    values,
)
from gpu_shuffle.backends.cuda import rows as row_kernels
from gpu_shuffle.backends.cuda import runs as run_kernels
from gpu_shuffle.backends.cuda.host_rows import PinnedRows
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.backends.cuda.memory import MemoryPools
from gpu_shuffle.backends.cuda.streams import Streams
from gpu_shuffle.backends.permutation import RowNumbers
from gpu_shuffle.backends.protocol import HostRows, ParquetDecoder
from gpu_shuffle.common import host
from gpu_shuffle.rows import Array, Block, Layout, Vector
from gpu_shuffle.rows.arrow import release_host_memory
from gpu_shuffle.rows.jagged import KeyedRows, KeyMajor

_MAX_DECODE_THREADS = 8


class CudaBackend:
    gather_threads = 0  # A gather is only queued.
    chunk_bytes = 64 << 20

    runs = staticmethod(indices.runs)
    invert = staticmethod(indices.invert)
    permute = staticmethod(indices.permute)
    mix = staticmethod(indices.mix)
    sort_runs = staticmethod(run_kernels.sort_runs)
    cut_runs = staticmethod(run_kernels.cut_runs)
    sampler = staticmethod(draws.sampler)
    race = staticmethod(draws.race)
    smallest = staticmethod(draws.smallest)
    list_offsets = staticmethod(lists.list_offsets)
    copy_lists = staticmethod(lists.copy_lists)
    batch_offsets = staticmethod(lists.batch_offsets)
    longest = staticmethod(lists.longest)
    repeat = staticmethod(lists.repeat)
    token_matrices = staticmethod(tokens.token_matrices)
    cast_to_float = staticmethod(values.cast_to_float)
    hash_items = staticmethod(values.hash_items)
    look_up = staticmethod(values.look_up)
    pack_mask = staticmethod(values.pack_mask)
    unpack_mask = staticmethod(values.unpack_mask)

    def __init__(self, gpu: int, local_ranks: int = 1, *, serving: bool = False) -> None:
        self.device, self._gpu = f"cuda:{gpu}", gpu
        self.xp: Any = cp.module
        self.decode_threads = min(host.cores(local_ranks), _MAX_DECODE_THREADS)
        self._memory, self._streams = MemoryPools(gpu), Streams(gpu, serving)

    @cached_property
    def decoder(self) -> ParquetDecoder | None:
        if why_no_decoder():
            return None
        from gpu_shuffle.backends.cuda.decoder import Decoder  # noqa: PLC0415 - It needs pylibcudf.

        return Decoder(self._memory, self.decode_threads)

    @contextmanager
    def background(self) -> Iterator[None]:
        with self._streams.background(), self._memory.in_use():
            yield

    @contextmanager
    def foreground(self, stream: Any = None) -> Iterator[None]:
        with self._streams.foreground(stream), self._memory.in_use():
            yield

    def fence(self) -> None:
        self._streams.fence()

    def memory(self) -> host.Memory:
        return self._memory.available()

    def trim(self) -> None:
        self._memory.trim()
        release_host_memory()

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return cp.empty(shape, dtype)

    def slab(self, nbytes: int) -> Array:
        return cp.empty(nbytes, np.uint8)

    def host_empty(self, nbytes: int) -> NDArray[np.uint8]:
        return self._memory.host_empty(nbytes)

    def upload(self, array: NDArray[Any]) -> Array:
        return self._memory.upload(array)

    def upload_all(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        return self._memory.upload_all(arrays)

    def download(self, array: Array) -> NDArray[Any]:
        result: NDArray[Any] = array.get()
        return result

    def pin(self, block: Block) -> HostRows | None:
        return PinnedRows.of(self, self._gpu, block)

    def dictionary_encode(self, items: Vector, type: pa.DataType) -> tuple[Array, pa.Array]:
        return dictionaries.dictionary_encode(self, items, type)

    def digest(self, *arrays: Array) -> str:
        return digests.digest_arrays(self._memory, arrays)

    def pack(self, layout: Layout, inputs: Sequence[Array], words: Array) -> None:
        row_kernels.pack(self._memory, layout, inputs, words)

    def try_pack(self, layout: Layout, inputs: Sequence[Array], words: Array) -> bool:
        if fits := fitting_layout(layout, inputs) == layout:
            self.pack(layout, inputs, words)
        return fits

    def gather(self, layout: Layout, words: Array, rows: RowNumbers, *, once: bool = False) -> Array:
        slab = self.slab(layout.slab_bytes(len(rows)))
        if once or not row_kernels.try_generated_gather(self._memory, layout, words, rows, slab):
            row_kernels.gather(self._memory, layout, words, as_array(self, rows), slab)
        return slab

    def take_rows(self, words: Array, rows: Array) -> Array:
        taken = self.empty((len(rows), words.shape[1]), np.uint64)
        row_kernels.take_rows(words, rows, taken)
        return taken

    def counter(self) -> counts.SortingCounter:
        return counts.SortingCounter(self)

    def key_major(self, tables: Sequence[KeyedRows], bounds: NDArray[np.int64]) -> KeyMajor:
        return jagged.key_major(self, tables, bounds)

    def to_frame(self, columns: Mapping[str, Vector], schema: pa.Schema, categories: Mapping[str, Any]) -> Any:
        return _frames().to_frame(self, columns, schema, categories)

    def category_type(self, categories: pa.Array, ordered: bool) -> Any:
        return _frames().category_type(self, categories, ordered)


def why_no_decoder() -> str | None:
    """Why pyarrow decodes everything, if it does."""
    wanted = os.environ.get("GPU_SHUFFLE_DECODER", "")
    if wanted not in ("", "cudf", "pyarrow"):
        raise ValueError(f'GPU_SHUFFLE_DECODER must be "cudf", "pyarrow" or unset, got {wanted!r}.')
    if wanted == "pyarrow":
        return "GPU_SHUFFLE_DECODER is pyarrow"
    problem = libraries.problem_with("pylibcudf")
    if problem and wanted:
        raise RuntimeError(f"GPU_SHUFFLE_DECODER is cudf, but {problem}. Unset it, or run {libraries.INSTALL}.")
    return problem


def _frames() -> Any:
    # Only for ShufflingDataset, since importing cudf replaces CuPy's allocator for the whole process.
    return importlib.import_module("gpu_shuffle.backends.cuda.frames")
