"""A column's classes, and their shares as whole numbers."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpu_shuffle.backends.arrow import offsets_of
from gpu_shuffle.common import checks
from gpu_shuffle.orders.base import Rows
from gpu_shuffle.orders.indexes import PLACE_MASK, digest_arrays, sorted_pairs

Shares: TypeAlias = Literal["balanced"] | Mapping[Any, float] | None

_FINEST = 2**48  # Shares are exact to one part in this many.


@dataclass(frozen=True, eq=False)
class Classes:
    """Numbered as they first appear. Nulls and NaN, if there are any, are the last class."""

    column: str
    labels: pa.Array
    members: NDArray[np.uint32]
    """The rows, class by class."""
    bounds: NDArray[np.int64]
    digest: str

    @classmethod
    def read(cls, rows: Rows, column: str) -> "Classes":
        pieces = pa.chunked_array([_encoded(piece) for piece in rows.read(column)]).unify_dictionaries().chunks
        labels = pieces[0].dictionary
        codes = np.concatenate([piece.indices.fill_null(len(labels)).to_numpy() for piece in pieces])
        del pieces
        sizes = np.bincount(codes)
        if len(sizes) > len(labels):
            labels = pa.concat_arrays([labels, pa.nulls(1, labels.type)])
        members = np.bitwise_and(sorted_pairs(codes), PLACE_MASK, out=np.empty(len(codes), np.uint32), casting="unsafe")
        return cls(column, labels, members, offsets_of(sizes), digest_arrays(codes))

    def parts(self, shares: Shares) -> NDArray[np.int64]:
        """Whole numbers with no common factor, in the ratio of checked `shares`."""
        if shares is None:
            parts = np.diff(self.bounds)
        elif isinstance(shares, str):
            parts = np.ones(len(self.labels), np.int64)
        else:
            parts = np.array(_whole_numbers(self._each_share(shares)), np.int64)
        return parts // np.gcd.reduce(parts)  # type: ignore[no-any-return]

    def _each_share(self, shares: Mapping[Any, float]) -> list[float]:
        labels = dict.fromkeys(self.labels.to_pylist())
        for label, share in shares.items():
            if share and label not in labels:
                names = [name for name in labels if isinstance(name, str)]
                remedy = checks.suggestion(str(label), names) if names else f"Its classes are {_some(list(labels))}."
                raise ValueError(f"shares has the class {label!r}, but no row of column {self.column!r} does. {remedy}")
        if missing := [label for label in labels if label not in shares]:
            raise ValueError(
                f"shares lacks {_some(missing)} of the classes in column {self.column!r}. Give every class a "
                "share; 0 leaves it out."
            )
        return [shares[label] for label in labels]


def checked_shares(shares: object, name: str) -> Shares:
    """`shares` with any mapping copied, as plain Python values."""
    if shares is None:
        return None
    accepted = f'{name} must be None, "balanced" or a mapping of class to share, got {shares!r}.'
    if isinstance(shares, str):
        if shares != "balanced":
            raise ValueError(accepted)
        return "balanced"
    if not isinstance(shares, Mapping):
        raise TypeError(accepted)
    for label, share in shares.items():
        if not isinstance(share, numbers.Real):
            raise TypeError(f"{name} gives class {label!r} the share {share!r}, which is not a number.")
        if not 0 <= float(share) < math.inf:
            raise ValueError(f"{name} gives class {label!r} the share {share}. Shares must be finite and at least 0.")
    if not any(shares.values()):
        raise ValueError(f"{name} must give some class a positive share, got {shares!r}.")
    return {_plain(label): float(share) for label, share in shares.items()}


def _plain(label: Any) -> Any:
    label = label.item() if isinstance(label, np.generic) else label
    return None if isinstance(label, float) and math.isnan(label) else label


def _encoded(piece: pa.Array) -> pa.DictionaryArray:
    if pa.types.is_floating(piece.type):
        piece = pc.add(piece.cast(pa.float64()), 0.0)  # Makes -0.0 the same class as 0.0.
        piece = pc.if_else(pc.is_nan(piece), None, piece)
    return piece.dictionary_encode()


def _whole_numbers(shares: list[float]) -> list[int]:
    """Shares such as 0.3 or 1/6 stand for the simple fractions next to them, so that they give round counts."""
    total = sum(map(Fraction, shares))
    exact, whole = [Fraction(share) / total for share in shares], 1
    for share in exact:
        simple = share.limit_denominator(2**20)
        whole = math.lcm(whole, simple.denominator)
        if whole > _FINEST or abs(simple - share) * _FINEST > share:
            return [math.ceil(share * _FINEST) for share in exact]
    return [int(share.limit_denominator(2**20) * whole) for share in exact]


def _some(labels: list[Any]) -> str:
    more = f" and {len(labels) - 10:,} more" if len(labels) > 10 else ""
    return ", ".join(map(repr, labels[:10])) + more
