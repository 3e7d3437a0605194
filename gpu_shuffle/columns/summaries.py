"""Columns' counts, extremes, means and deviations, from one pass."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.choice import host_backend
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.columns.base import Context
from gpu_shuffle.columns.host_steps import as_numbers
from gpu_shuffle.columns.numbers import Numbers, default_dtype
from gpu_shuffle.columns.passes import kept_items, map_pieces
from gpu_shuffle.common import arrow_types, dtypes
from gpu_shuffle.rows import Array, Vector
from gpu_shuffle.sources.fields import field_names
from gpu_shuffle.sources.fragments import Projection
from gpu_shuffle.sources.scan import Scan


class Summary(NamedTuple):
    """Pieces add up as exact fractions, so a mean that is far larger than the deviation costs that no digits."""

    nulls: int = 0
    values: int = 0
    low: float = math.inf
    high: float = -math.inf
    total: Fraction = Fraction()
    squares: Fraction = Fraction()

    def plus(self, other: "Summary") -> "Summary":
        counts = self.nulls + other.nulls, self.values + other.values
        extremes = min(self.low, other.low), max(self.high, other.high)
        return Summary(*counts, *extremes, self.total + other.total, self.squares + other.squares)

    def figures(self) -> dict[str, Any]:
        mean = std = None
        if self.values and (math.isinf(self.low) or math.isinf(self.high)):
            mean, std = self.low + self.high, math.nan
        elif self.values:
            scale = Fraction(max(abs(self.low), abs(self.high)) or 1)  # A variance may be too large for a float.
            variance = self.squares / self.values - (self.total / self.values) ** 2
            mean, std = float(self.total / self.values), math.sqrt(max(0.0, float(variance / scale**2))) * scale
        low, high = (self.low, self.high) if self.values else (None, None)
        return {"count": self.values, "nulls": self.nulls, "min": low, "max": high, "mean": mean, "std": std}


def summarized_numbers(scan: Scan, column: str) -> Numbers:
    """In the units that a batch has."""
    stored = scan.type_of(column)
    projection = as_numbers(column, stored, None)
    if not arrow_types.is_number(leaf := arrow_types.innermost(projection.result_type(stored))):
        fields = field_names(pa.field(column, stored))
        remedy = (
            f"Name its fields, such as {fields[0]!r}" if fields else "Count its values with vocabulary(counts=True)"
        )
        raise ValueError(f"statistics takes numbers and times, but column {column!r} holds {stored}. {remedy}.")
    whole = "uint64" if leaf == pa.uint64() else "int64"
    return Numbers(projection, leaf, ("float64" if default_dtype(leaf) in dtypes.FLOATS else whole,))


def summarize(columns: Sequence[Numbers], scan: Scan, gpu: Backend | None) -> list[Summary]:
    backend = gpu or host_backend()

    def of_piece(vectors: Mapping[Projection, Vector], where: str) -> list[Summary]:
        return [_of_vector(Context(backend, where), column, vectors[column.projection]) for column in columns]

    return reduce(add_up, map_pieces(scan, backend, [column.projection for column in columns], of_piece))


def add_up(some: Sequence[Summary], others: Sequence[Summary]) -> list[Summary]:
    return list(map(Summary.plus, some, others))


def _of_vector(context: Context, column: Numbers, items: Vector) -> Summary:
    while items.children:
        (items,) = items.children
    nulls = 0 if items.valid is None else items.size - int(items.valid.sum())
    items = kept_items(context.backend, items)
    return _of_values(column.encode(context, items))._replace(nulls=nulls) if items.size else Summary(nulls)


def _of_values(values: Array) -> Summary:
    low, high, count = values.min().item(), values.max().item(), len(values)
    if math.isinf(low) or math.isinf(high):
        return Summary(0, count, low, high)
    if values.dtype.kind == "f":
        # A power of two changes no digit, and keeps the squares from overflowing or vanishing.
        exponent = max(-1000, min(1000, math.frexp(max(abs(low), abs(high)))[1]))
        origin, scale, scaled = 0, Fraction(2) ** exponent, values * 2.0**-exponent
    else:
        origin, scale, scaled = low, Fraction(1), (values.view(np.uint64) - np.uint64(low % 2**64)).astype(np.float64)
    middle = float(scaled.sum()) / count
    scaled -= middle
    drift = Fraction(float(scaled.sum())) * scale
    scaled *= scaled
    centre, spread = origin + Fraction(middle) * scale, Fraction(float(scaled.sum())) * scale**2
    return Summary(0, count, low, high, count * centre + drift, spread + 2 * centre * drift + count * centre**2)
