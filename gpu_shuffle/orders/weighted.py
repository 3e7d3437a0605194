"""Rows drawn by weight."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpu_shuffle.common import checks
from gpu_shuffle.orders.base import Order, Planner, Rows
from gpu_shuffle.orders.indexes import check_indexable, digest_arrays, sample_count, stream_key
from gpu_shuffle.orders.plan import IndexPlan

_TOTAL_BITS = 61


@dataclass
class Weighted(Order):
    """Rows drawn afresh each epoch, in proportion to a column of weights.

    Parameters
    ----------
    column
        A source column of finite, non-negative numbers, which need not be in `columns=`. A row of
        weight 0 never comes.
    num_samples
        The rows in an epoch, over all ranks. By default as many as the source has or, without
        replacement, as many as have a positive weight.
    replacement
        Whether a row can come more than once in an epoch.
    """

    column: str
    _: KW_ONLY
    num_samples: int | None = None
    replacement: bool = True

    def __post_init__(self) -> None:
        checks.column_name("Weighted's column", self.column)
        self.num_samples = sample_count(self.num_samples)
        self.replacement = checks.boolean("replacement", self.replacement)

    def check(self, rows: Rows) -> None:
        check_indexable("Weighted", rows.num_rows)
        type = rows.type_of(self.column)
        numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
        if not any(is_kind(type) for is_kind in numeric):
            raise ValueError(
                f"Weighted needs a column of numbers, but {self.column!r} holds {type}. To resample by "
                "class, use Stratified."
            )
        self._check_enough(rows.num_rows, "rows")

    def known_size(self, rows: Rows) -> int | None:
        return self.num_samples or (rows.num_rows if self.replacement else None)

    def index_bytes(self, rows: Rows) -> int:
        return 8 * (self.num_samples or rows.num_rows) + (14 if self.replacement else 8) * rows.num_rows

    def fingerprint(self) -> str:
        return f"Weighted({self.column!r}, num_samples={self.num_samples}, replacement={self.replacement})"

    def planner(self, rows: Rows, seed: int) -> Planner:
        from gpu_shuffle.orders.kernels import draws  # noqa: PLC0415 - Numba is slow to import.

        weights = _read_weights(rows, self.column)
        digest = digest_arrays(weights)
        if self.replacement:
            count, totals = self.num_samples or len(weights), _running_totals(weights)
            guide = draws.guide_to(totals)
            return lambda epoch, _: IndexPlan(
                draws.with_replacement(totals, guide, count, stream_key(seed, epoch, "weighted")), None, digest
            )
        positive = int(np.count_nonzero(weights))
        self._check_enough(positive, f"rows with a positive weight in {self.column!r}")
        count, least = self.num_samples or positive, weights.min(where=weights > 0, initial=np.inf)
        octaves = range(math.frexp(least)[1], math.frexp(weights.max())[1] + 1)
        return lambda epoch, _: IndexPlan(
            draws.without_replacement(weights, octaves, count, stream_key(seed, epoch, "weighted")), None, digest
        )

    def _check_enough(self, available: int, what: str) -> None:
        if not self.replacement and (self.num_samples or 0) > available:
            raise ValueError(
                f"num_samples={self.num_samples} cannot be drawn without replacement from {available} {what}. "
                "Ask for fewer, or pass replacement=True."
            )


def _read_weights(rows: Rows, column: str) -> NDArray[np.float64]:
    weights, first = np.empty(rows.num_rows), 0
    for piece in rows.read(column):
        own = weights[first : first + len(piece)]
        own[:] = piece.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        if not 0 <= own.min() <= own.max() < np.inf:
            row = int(np.argmin((own >= 0) & (own < np.inf)))
            negative = f"negative ({own[row]})" if own[row] < 0 else "infinite"
            fault = "null" if not piece[row].is_valid else "NaN" if np.isnan(own[row]) else negative
            raise ValueError(
                f"The weight of row {first + row} in column {column!r} is {fault}. Weights must be finite and "
                "at least 0: mend the column, or leave such rows out with filters=."
            )
        first += len(piece)
    if not weights.max():
        raise ValueError(f"The weights in column {column!r} are all zero, so no row can be drawn. Make one positive.")
    return weights


def _running_totals(weights: NDArray[np.float64]) -> NDArray[np.int64]:
    """Of the weights as integers. Scaling by a power of two is exact, and rounding up keeps every row in.

    A first scale makes the sum safe to take; the second then uses all the bits that it left free.
    """
    scaled, totals = np.empty_like(weights), np.empty(len(weights), np.int64)
    exponent = _TOTAL_BITS - len(weights).bit_length() - math.frexp(weights.max())[1]
    for _ in range(2):
        with np.errstate(under="ignore"):
            # In two factors, since the power itself may be too large for a float.
            np.multiply(weights, math.ldexp(1, exponent // 2), out=scaled)
            scaled *= math.ldexp(1, exponent - exponent // 2)
        np.ceil(scaled, out=totals, casting="unsafe")
        exponent += _TOTAL_BITS - int(totals.sum()).bit_length()
    return np.cumsum(totals, out=totals)
