"""Disjoint random parts of a source."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from gpu_shuffle.backends.permutation import Permutation
from gpu_shuffle.common import checks
from gpu_shuffle.common.digests import digest
from gpu_shuffle.sources.opening import open_source
from gpu_shuffle.sources.scan import Scan, Source

_STEP = 1 << 20


def split(source: Any, fractions: Sequence[float], *, seed: int = 0) -> list[Source]:
    """Disjoint random sources that together hold every row, for training, validation and test.

    Each has its fraction of the rows, rounded by largest remainder, in the source's order. Which rows
    go where depends only on `seed`, `fractions` and the number of rows.
    """
    seed = checks.integer("seed", seed, 0, checks.MAX_UINT64)
    shares = _shares(fractions)
    scan = open_source(source)
    exact = [share * scan.num_rows for share in shares]
    sizes = [math.floor(size) for size in exact]
    for index in sorted(range(len(sizes)), key=lambda i: sizes[i] - exact[i])[: scan.num_rows - sum(sizes)]:
        sizes[index] += 1
    if 0 in sizes:
        raise ValueError(
            f"A fraction of {fractions[sizes.index(0)]} gets none of the {scan.num_rows} rows in "
            f"{scan.description}. Use a larger one."
        )
    return [_Split(scan, seed, range(sum(sizes[:i]), sum(sizes[: i + 1]))) for i in range(len(sizes))]


class _Split(Source):
    """The rows that a keyed permutation sends into `draws`."""

    def __init__(self, scan: Scan, seed: int, draws: range) -> None:
        self._scan, self._seed, self._draws = scan, seed, draws

    def __repr__(self) -> str:
        return f"a split with {len(self._draws):,} rows of {self._scan.description}"

    def open(self, cache_dir: Path | None = None) -> Scan:
        from gpu_shuffle.backends.cpu.indices import permute  # noqa: PLC0415 - Numba is slow to import.

        scan, draws = self._scan, self._draws
        permutation = Permutation.keyed(scan.num_rows, self._seed, 0, "split")
        parts, first = [], 0
        for part in scan.parts:
            kept = np.empty(part.num_rows, np.bool_)
            for start in range(0, part.num_rows, _STEP):
                drawn = first + np.arange(start, min(start + _STEP, part.num_rows))
                permute(permutation, drawn)
                kept[start : start + _STEP] = (drawn >= draws.start) & (drawn < draws.stop)
            parts.append(part.keep(kept))
            first += part.num_rows
        return replace(
            scan,
            description=repr(self),
            parts=[part for part in parts if part.num_rows],
            identity=scan.identity and digest(scan.identity, "split", self._seed, draws.start, draws.stop),
        )


def _shares(fractions: Any) -> list[Fraction]:
    given = list(fractions) if isinstance(fractions, Sequence | np.ndarray) else []
    positive = all(isinstance(share, numbers.Real) and float(share) > 0 for share in given)
    if not positive or not math.isclose(sum(given), 1, abs_tol=1e-6):
        raise ValueError(f"fractions must be positive numbers that sum to 1, such as [0.9, 0.1], got {fractions!r}.")
    shares = [Fraction(str(float(share))) for share in given]
    return [share / sum(shares) for share in shares]
