"""`Padded`: a list of numbers for each row, in a matrix."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpu_shuffle.backends.chunks import Chunk
from gpu_shuffle.columns.base import Feature, Member, Output, Spec, Splitter
from gpu_shuffle.columns.host_steps import Tokenize
from gpu_shuffle.columns.numbers import bits_of, check_fits
from gpu_shuffle.columns.ragged import Ragged, RaggedFeature
from gpu_shuffle.common import checks, dtypes
from gpu_shuffle.rows import offsets_of
from gpu_shuffle.sources.scan import Scan

if TYPE_CHECKING:
    from torch import Tensor


class PaddedBatch(NamedTuple):
    """Row i is `values[i, : lengths[i]]`."""

    values: "Tensor"
    lengths: "Tensor"


@dataclass(frozen=True)
class Padded(Spec):
    """A list column as a named tuple of `values` (B, longest rounded up to `multiple_of`) and `lengths`.

    `max_length` truncates rows. `value` pads; it defaults to the tokenizer's pad id, else 0.
    """

    name: str
    _: KW_ONLY
    value: Any = None
    max_length: int | None = None
    multiple_of: int = 1
    dtype: Any = None
    fill: Any = None
    tokenizer: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        checks.column_name("Padded's name", self.name)
        checks.assign(self, max_length=checks.optional_integer("max_length", self.max_length, 1))
        checks.assign(self, multiple_of=checks.integer("multiple_of", self.multiple_of, 1))
        self._check_values(self.dtype, fill=self.fill, value=self.value)

    def whole_columns(self) -> Iterable[str]:
        return [self.name] if self.dtype in dtypes.INTEGERS else []

    def bind(self, scan: Scan) -> Feature:
        item = Ragged(self.name, dtype=self.dtype, fill=self.fill, tokenizer=self.tokenizer).bind_items(scan, "Padded")
        step, value = item.projection.step, self.value
        if value is None:
            value = (step.tokenizer.pad_id or 0) if isinstance(step, Tokenize) else 0
        check_fits(value, item.dtype, f"The padding value of column {self.name!r}")
        return PaddedFeature(item, self.max_length, self.multiple_of, value)


@dataclass(frozen=True)
class PaddedFeature(RaggedFeature):
    """Rows are packed ragged, and padded by the gather, so the padding is not in the cache key."""

    pads = True

    value: Any = 0

    def assemble(self, chunk: Chunk, member: Member, output: Output) -> Splitter:
        backend, lists, sizes, dtype = chunk.backend, chunk.lists[member.lists.start], chunk.sizes, self.item.dtype
        longest = backend.download(backend.longest(lists.offsets, lists.bounds))
        # Where a width was asked for, a batch of empty rows has it too.
        longest = np.maximum(longest, self.length_multiple > 1 or self.max_length == 1)
        widths = -(-longest // self.length_multiple) * self.length_multiple
        edges = offsets_of(widths * sizes).tolist()
        cells = lists.allocate(edges[-1])
        dtypes.as_bits(cells).fill(bits_of(self.value, dtype))
        row_widths = backend.repeat(backend.upload(widths), lists.bounds, chunk.bounds[-1])
        lists.copy_to(cells, offsets_of(row_widths, backend.xp))
        flat = output.split(cells, dtype, edges)
        lengths = output.split(lists.offsets[1:] - lists.offsets[:-1], "int64", chunk.bounds)

        def split(first: int, stop: int) -> list[PaddedBatch]:
            values = map(output.reshape, flat(first, stop), sizes[first:stop], widths[first:stop].tolist())
            return list(map(PaddedBatch, values, lengths(first, stop)))

        return split
