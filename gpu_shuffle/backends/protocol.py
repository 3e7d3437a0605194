"""What the layers above may ask of a device."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from gpu_shuffle.backends.layout import Layout
from gpu_shuffle.backends.permutation import Permutation
from gpu_shuffle.backends.vectors import Array, Lookup, Vector
from gpu_shuffle.common.host import Memory


class ParquetDecoder(Protocol):
    """Decodes Parquet on the device."""

    def accepts(self, type: pa.DataType, codecs: frozenset[str]) -> bool:
        """Whether it decodes a top-level column of this stored type as pyarrow does."""

    def call_bytes(self) -> int:
        """How many decoded bytes one call should ask for."""

    def decode(
        self, files: Sequence[tuple[str, Sequence[int]]], columns: Mapping[str, pa.DataType]
    ) -> dict[str, Vector]:
        """The given row groups of local files with one schema, joined in the order given."""


class Backend(Protocol):
    """Arrays are C-contiguous and indices are int64, unless a method says otherwise.

    All device work happens inside `background()` or `foreground()`, downloads and `int(array)` included.
    What background work made can be used anywhere once its block has ended, and by other background work
    at once. What foreground work made can be used by later foreground work, and by the rest after `fence`.
    """

    device: str
    """Either "cpu" or "cuda:N"."""
    xp: Any
    """NumPy or CuPy, for scans, sorts, reductions and element-wise work on integers."""
    decode_threads: int
    gather_threads: int
    """0 gathers in the consumer's own thread."""
    chunk_bytes: int
    """The most that one gather should write, unless a single batch is larger."""

    @property
    def decoder(self) -> ParquetDecoder | None: ...

    # Streams and memory

    def background(self) -> AbstractContextManager[None]:
        """Work beside training, from any thread. It has finished on the device when the block ends."""

    def foreground(self, stream: Any = None) -> AbstractContextManager[None]:
        """Work queued on the consumer's `stream` (None: the default one), never waited for."""

    def fence(self) -> None:
        """Call before dropping arrays that background work made and foreground work read."""

    def memory(self) -> Memory:
        """This rank's share of the device's memory."""

    def trim(self) -> None:
        """Give spare memory back to the system."""

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array: ...

    def slab(self, nbytes: int) -> Array:
        """Bytes for a short-lived array, such as a batch. They are reused once no view of them is left."""

    def host_empty(self, nbytes: int) -> NDArray[np.uint8]:
        """Host memory that the device copies to and from at full speed."""

    def upload(self, array: NDArray[Any]) -> Array:
        """`array` on the device. On the CPU it is the same array, so change neither afterwards."""

    def upload_all(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        """`upload` for many arrays, through one pinned buffer."""

    def download(self, array: Array) -> NDArray[Any]:
        """`array` on the host, after waiting for it. On the CPU it is the same array."""

    # Indices

    def runs(self, first: int, length: int, stride: int, count: int) -> Array:
        """`count` runs of `length` consecutive numbers, whose starts are `stride` apart."""

    def permute(self, permutation: Permutation, indices: Array, *, inverse: bool = False) -> None:
        """Replace each index, which must be below the permutation's size, by its image."""

    def group(self, keys: Array, bounds: NDArray[np.int64]) -> tuple[Array, NDArray[np.int64]]:
        """An order that groups `keys` by the interval of `bounds` they lie in, and each group's size."""

    # Rows

    def pack(self, layout: Layout, lanes: Sequence[Array], words: Array) -> None:
        """Fill `words`, of shape (rows, layout.words), from lanes whose values lie in their ranges."""

    def try_pack(self, layout: Layout, lanes: Sequence[Array], words: Array) -> bool:
        """`pack` for any values, of their slots' own types. False, and `words` spoilt, if one is out of range."""

    def gather(self, layout: Layout, words: Array, rows: Array) -> Array:
        """The given rows, unpacked into a fresh slab of bytes that `layout.groups` describes."""

    def take_rows(self, words: Array, rows: Array) -> Array:
        """The given rows, still packed."""

    def list_offsets(self, offsets: Array, rows: Array) -> tuple[Array, Array]:
        """Where the given rows' lists start, and offsets from 0 for those lists laid end to end."""

    def copy_lists(
        self, source: Array, starts: Array, offsets: Array, total: int, target: Array, targets: Array
    ) -> None:
        """Copy list i, of `offsets[i + 1] - offsets[i]` items, from `starts[i]` to `targets[i]`.

        Items lie along the first axis, and `total` is the last offset.
        """

    # Values

    def cast_to_float(self, values: Array, source: str, target: str) -> Array:
        """Round to the nearest `target`, ties to even, keeping denormals. NaN becomes `NAN_BITS`.

        The 16-bit types are reached through float32, as in torch.
        """

    def hash_items(self, items: Vector) -> Array:
        """XXH64 with seed 0, as uint64, of each string's bytes or each int64's little-endian bytes."""

    def look_up(self, lookup: Lookup, items: Vector, hashes: Array) -> Array:
        """Each item's place in the vocabulary plus 1, or 0."""

    def to_frame(self, columns: Mapping[str, Vector], schema: pa.Schema) -> Any:
        """A pandas or cuDF DataFrame. An integer or bool field marked nullable gets a type with nulls."""

    def category_type(self, categories: pa.Array, ordered: bool) -> Any:
        """The frame library's `CategoricalDtype`."""

    def to_categorical(self, places: Any, category_type: Any) -> Any:
        """A frame's column of places among the categories, nulls included, as a categorical column."""
