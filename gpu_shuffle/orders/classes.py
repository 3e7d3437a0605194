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

from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common import checks
from gpu_shuffle.orders.base import Rows
from gpu_shuffle.orders.indexes import PLACE_BITS, PLACE_MASK, slices, sorted_pairs
from gpu_shuffle.rows import Array
from gpu_shuffle.sources.fragments import Projection

Shares: TypeAlias = Literal["balanced"] | Mapping[Any, float] | None

_FINEST = 2**48  # Shares are exact to one part in this many.


@dataclass(frozen=True, eq=False)
class Classes:
    """Numbered as they first appear. Nulls and NaN, if there are any, are the last class."""

    column: str
    labels: pa.Array
    members: Array
    """The rows, class by class, as uint32 on the device."""
    bounds: NDArray[np.int64]
    digest: str

    @classmethod
    def read(cls, rows: Rows, backend: Backend, column: str) -> "Classes":
        xp, (codes, labels) = backend.xp, _read_codes(rows, backend, column)
        with backend.background():
            digest, pairs = backend.digest(codes), sorted_pairs(codes, xp)
            del codes
            bounds = backend.download(xp.searchsorted(pairs, xp.arange(len(labels) + 1) << PLACE_BITS))
            pairs &= PLACE_MASK
            return cls(column, labels, pairs.astype(np.uint32), bounds, digest)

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


def _read_codes(rows: Rows, backend: Backend, column: str) -> tuple[Array, pa.Array]:
    """Each row's class, as int32, and the classes' labels. Only each piece's distinct values come to the host."""
    type, pieces, dictionaries = rows.type_of(column), [], []
    for vector in rows.vectors(backend, Projection(column)):
        with backend.background():
            own, dictionary = backend.dictionary_encode(vector, type)
        pieces.append(own)
        dictionaries.append(_encoded(dictionary))
    unified = pa.chunked_array(dictionaries).unify_dictionaries()
    labels, first = unified.chunk(0).dictionary, 0
    with backend.background():
        codes = backend.xp.empty(rows.num_rows, np.int32)
        for own, dictionary in zip(pieces, unified.chunks, strict=True):
            classes = backend.upload(dictionary.indices.fill_null(len(labels)).to_numpy())
            for part in slices(len(own), backend.xp):
                codes[first:][part] = classes.take(own[part])
            first += len(own)
    return codes, pa.concat_arrays([labels, pa.nulls(min(1, unified.null_count), labels.type)])


def _encoded(distinct: pa.Array) -> pa.DictionaryArray:
    """Of values that differ in their bits, with any null last."""
    if pa.types.is_floating(distinct.type):
        floats = pc.add(distinct.cast(pa.float64()), 0.0)  # Makes -0.0 the same class as 0.0.
        return pc.if_else(pc.is_nan(floats), None, floats).dictionary_encode()
    places, count = np.arange(len(distinct), dtype=np.int32), len(distinct) - distinct.null_count
    return pa.DictionaryArray.from_arrays(pa.array(places, mask=places == count), distinct[:count])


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
