"""Disjoint random parts of a source."""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from gpu_shuffle.backends.blocks import as_array
from gpu_shuffle.backends.choice import host_backend
from gpu_shuffle.backends.permutation import Permutation, Runs
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common import checks
from gpu_shuffle.common.digests import digest
from gpu_shuffle.sources.fragments import Fragment
from gpu_shuffle.sources.opening import open_source, open_unless_costly
from gpu_shuffle.sources.scan import Scan, Source
from gpu_shuffle.sources.selection_cache import selected

_STEP = 1 << 20


def split(source: Any, fractions: Sequence[float], *, seed: int = 0) -> list[Source]:
    """Disjoint random sources that together hold every row, for training, validation and test.

    Each has its fraction of the rows, rounded by largest remainder, in the source's order. Which rows
    go where depends only on `seed`, `fractions` and the number of rows.
    """
    seed = checks.integer("seed", seed, 0, checks.MAX_UINT64)
    whole = _Whole(open_unless_costly(source), _shares(fractions))
    if isinstance(whole.source, Scan):
        whole.draws(whole.source)
    return [_Split(whole, seed, part) for part in range(len(whole.shares))]


@dataclass
class _Whole:
    """What the parts share. All must see the same rows, or they would overlap."""

    source: Scan | Source
    shares: list[Fraction]
    num_rows: int | None = None

    def open(self, cache_dir: Path | None) -> Scan:
        scan = self.source if isinstance(self.source, Scan) else open_source(self.source, cache_dir)
        if self.num_rows not in (None, scan.num_rows):
            raise OSError(f"{scan.description} was changed after a part of its split was opened. Split it again.")
        self.num_rows = scan.num_rows
        return scan

    def draws(self, scan: Scan) -> list[range]:
        """For each part, where the permutation sends its rows."""
        exact = [share * scan.num_rows for share in self.shares]
        sizes = [math.floor(size) for size in exact]
        for index in sorted(range(len(sizes)), key=lambda i: sizes[i] - exact[i])[: scan.num_rows - sum(sizes)]:
            sizes[index] += 1
        if 0 in sizes:
            raise ValueError(
                f"A fraction of {float(self.shares[sizes.index(0)]):g} gets none of the {scan.num_rows} rows in "
                f"{scan.description}. Use a larger one."
            )
        return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


class _Split(Source):
    reads_rows_to_open = True

    def __init__(self, whole: _Whole, seed: int, part: int) -> None:
        self._whole, self._seed, self._part = whole, seed, part

    def __repr__(self) -> str:
        source = self._whole.source
        return self._description(source) if isinstance(source, Scan) else f"part {self._part} of a split of {source!r}"

    def _description(self, scan: Scan) -> str:
        return f"a split with {len(self._whole.draws(scan)[self._part]):,} rows of {scan.description}"

    def open(self, cache_dir: Path | None = None) -> Scan:
        return self.open_for(lambda: None, cache_dir)

    def open_for(self, gpu: Callable[[], Backend | None], cache_dir: Path | None) -> Scan:
        scan, backend = self._whole.open(cache_dir), gpu()
        draws = self._whole.draws(scan)[self._part]
        permutation = Permutation.keyed(scan.num_rows, self._seed, 0, "split")
        starts = accumulate((fragment.num_rows for fragment in scan.fragments), initial=0)
        firsts = {fragment.first_row: first for fragment, first in zip(scan.fragments, starts, strict=False)}

        def draw(fragment: Fragment, gpu: Backend | None = None) -> Fragment:
            rows = Runs(firsts[fragment.first_row], fragment.num_rows, permutation=permutation)
            return _drawn(fragment, rows, draws, gpu if gpu and fragment.decodes_on(gpu) else None)

        def draw_all() -> list[Fragment]:
            return [drawn for fragment in scan.fragments if (drawn := draw(fragment, backend)).num_rows]

        identity = scan.identity and digest(scan.identity, "split", self._seed, draws.start, draws.stop)
        return replace(
            scan,
            description=self._description(scan),
            shared=True,
            splits=(*scan.splits, (self._seed, draws.start, draws.stop)),
            fragments=selected(cache_dir, identity, scan.fragments, draw_all, draw),
            identity=identity,
        )


def _drawn(fragment: Fragment, rows: Runs, draws: range, gpu: Backend | None) -> Fragment:
    backend, kept = gpu or host_backend(), []
    with backend.background():
        for start in range(0, len(rows), _STEP):
            drawn = as_array(backend, replace(rows, first=rows.first + start, length=min(_STEP, len(rows) - start)))
            kept.append((drawn >= draws.start) & (drawn < draws.stop))
        return fragment.keep(backend.xp.concatenate(kept), gpu)


def _shares(fractions: Any) -> list[Fraction]:
    given = list(fractions) if isinstance(fractions, Sequence | np.ndarray) else []
    positive = all(isinstance(share, numbers.Real) and float(share) > 0 for share in given)
    if not positive or not math.isclose(sum(given), 1, abs_tol=1e-6):
        raise ValueError(f"fractions must be positive numbers that sum to 1, such as [0.9, 0.1], got {fractions!r}.")
    shares = [Fraction(str(float(share))) for share in given]
    return [share / sum(shares) for share in shares]
