"""Rows drawn by weight."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common import checks
from gpu_shuffle.orders.base import EpochPlanner, Order, Rows, on_current_backend
from gpu_shuffle.orders.indexes import check_indexable, sample_count, slices, stream_key
from gpu_shuffle.orders.plan import IndexPlan
from gpu_shuffle.orders.races import race_sampler
from gpu_shuffle.orders.schedule import Batching
from gpu_shuffle.rows import Array, Vector
from gpu_shuffle.sources.fragments import HostStep, Projection

_TOTAL_BITS = 61


@dataclass(frozen=True)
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
        checks.assign(self, num_samples=sample_count(self.num_samples))
        checks.assign(self, replacement=checks.boolean("replacement", self.replacement))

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

    def planner(self, rows: Rows, seed: int) -> EpochPlanner:
        return on_current_backend(rows, self.num_samples or 0, lambda backend: self._planner(rows, backend, seed))

    def _planner(self, rows: Rows, backend: Backend, seed: int) -> EpochPlanner:
        weights = _read_weights(rows, backend, self.column)
        with backend.background():
            if not (positive := int(backend.xp.count_nonzero(weights > 0))):
                raise ValueError(
                    f"The weights in column {self.column!r} are all zero, so no row can be drawn. Make one positive."
                )
            self._check_enough(positive, f"rows with a positive weight in {self.column!r}")
            digest = backend.digest(weights)
            if self.replacement:
                count, draw = self.num_samples or len(weights), backend.sampler(_running_totals(weights, backend.xp))
            else:
                count, draw = self.num_samples or positive, race_sampler(backend, weights)

        def plan(epoch: int, _: Batching) -> IndexPlan:
            with backend.background():
                return IndexPlan(draw(count, stream_key(seed, epoch, "weighted")), None, digest, backend=backend)

        return plan

    def _check_enough(self, available: int, what: str) -> None:
        if not self.replacement and (self.num_samples or 0) > available:
            raise ValueError(
                f"num_samples={self.num_samples} cannot be drawn without replacement from {available} {what}. "
                "Ask for fewer, or pass replacement=True."
            )


class _ArrowFloats(HostStep):
    """Decimals as Arrow rounds them, which orders and their digests depend on."""

    def key(self) -> None:
        return None

    def result_type(self, type: pa.DataType) -> pa.DataType:
        return pa.float64()

    def __call__(self, array: pa.Array) -> pa.Array:
        return array.cast(pa.float64(), safe=False)


def _read_weights(rows: Rows, backend: Backend, column: str) -> Array:
    projection = Projection(column, _ArrowFloats() if pa.types.is_decimal(rows.type_of(column)) else None)
    with backend.background():
        weights, first = backend.xp.empty(rows.num_rows, np.float64), 0
    for vector in rows.vectors(backend, projection):
        with backend.background():
            stored: Array = vector.values
            for part in slices(vector.size, backend.xp):
                some, dtype = stored[part], stored.dtype.name
                weights[first:][part] = some if dtype == "float64" else backend.cast_to_float(some, dtype, "float64")
            _check_weights(
                Vector(vector.size, vector.valid, weights[first : first + vector.size]), first, column, backend.xp
            )
        first += vector.size
    return weights


def _check_weights(piece: Vector, first: int, column: str, xp: Any) -> None:
    weights: Array = piece.values
    good = weights >= 0
    good &= weights < np.inf
    if piece.valid is not None:
        good &= piece.valid
    if not good.all():
        row = int(xp.flatnonzero(~good)[0])
        weight, null = float(weights[row]), piece.valid is not None and not piece.valid[row]
        negative = f"negative ({weight})" if weight < 0 else "infinite"
        fault = "null" if null else "NaN" if math.isnan(weight) else negative
        raise ValueError(
            f"The weight of row {first + row} in column {column!r} is {fault}. Weights must be finite and "
            "at least 0: mend the column, or leave such rows out with filters=."
        )


def _running_totals(weights: Array, xp: Any) -> Array:
    """Of the weights as integers. Scaling by a power of two is exact, and rounding up keeps every row in.

    A first scale makes the sum safe to take; the second then uses all the bits that it left free.
    """
    scaled = xp.empty(len(weights), np.int64)
    exponent = _TOTAL_BITS - len(weights).bit_length() - math.frexp(float(weights.max()))[1]
    for _ in range(2):
        # In two factors, since the power itself may be too large for a float.
        one, other = math.ldexp(1, exponent // 2), math.ldexp(1, exponent - exponent // 2)
        with np.errstate(under="ignore"):
            for part in slices(len(weights), xp):
                scaled[part] = xp.ceil(weights[part] * one * other).astype(np.int64)
        exponent += _TOTAL_BITS - int(scaled.sum()).bit_length()
    return xp.cumsum(scaled)
