"""Keeping in `cache_dir` how many rows of each fragment a filter or a split chose."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.common import caching
from gpu_shuffle.common.digests import digest
from gpu_shuffle.sources.fragments import Fragment
from gpu_shuffle.sources.selections import DeferredSelection

F = TypeVar("F", bound=Fragment)


def selected(
    cache_dir: Path | None,
    key: object,
    fragments: Sequence[F],
    select_all: Callable[[], list[F]],
    select: Callable[[F], F],
) -> list[F]:
    """What `select_all` gives, which is `select` of each fragment less the empty ones. `key` is of JSON values."""
    if cache_dir is None or key is None:
        return select_all()
    found: list[list[F]] = []

    def count() -> list[Any]:
        found.append(select_all())
        return [(one.first_row, one.num_rows, one.selection and one.selection.digest) for one in found[0]]

    entry = cache_dir / f"{digest(key, [(one.first_row, one.num_rows) for one in fragments])}.selection.json"
    with suppress(OSError):  # The cache may be read-only.
        counts, by_row = caching.keep_json(entry, count), {one.first_row: one for one in fragments}
        if not found:
            return [_deferred(by_row[first_row], rows, bits, select, entry) for first_row, rows, bits in counts]
    return found[0] if found else select_all()


def _deferred(fragment: F, rows: int, bits: str, select: Callable[[F], F], entry: Path) -> F:
    if rows == fragment.num_rows:
        return fragment
    find_bits = partial(_bits, partial(select, fragment), bits, entry)
    return fragment.replace(num_rows=rows, selection=DeferredSelection(fragment.stored_rows, rows, bits, find_bits))


def _bits(select: Callable[[], Fragment], expected: str, entry: Path) -> NDArray[np.uint8]:
    fragment = select()
    if fragment.selection is None or fragment.selection.digest != expected:
        raise OSError(f"Other rows of {fragment.where} are chosen than when {entry} was written. Delete that file.")
    return fragment.selection.bits
