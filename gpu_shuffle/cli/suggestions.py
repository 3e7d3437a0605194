"""A spec that loads each column, both as an object and as the code that makes it."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from gpu_shuffle.cli.profiles import Profile
from gpu_shuffle.columns.base import Spec
from gpu_shuffle.columns.category import Category
from gpu_shuffle.columns.column import Column
from gpu_shuffle.columns.ragged import Ragged
from gpu_shuffle.common import arrow_types
from gpu_shuffle.sources.scan import Scan

_BUCKETS = 1_000_000
_MIN_ROWS_PER_LABEL = 2


class Suggestion(NamedTuple):
    name: str
    spec: Spec | None
    code: str = ""
    note: str = ""
    """Why there is no spec, or what the reader should decide."""


def suggest(scan: Scan, profiles: Sequence[Profile], rows_read: int) -> list[Suggestion]:
    suggestions = [_suggestion(scan, found, rows_read == scan.num_rows) for found in profiles]
    if not any(suggestion.spec for suggestion in suggestions):
        raise ValueError(f"No column of {scan.description} can be loaded. {suggestions[0].note}")
    return suggestions


def loader_code(paths: Sequence[str], suggestions: Sequence[Suggestion], batch_size: int) -> str:
    """A program that makes `loader`."""
    source = _quoted(paths[0]) if len(paths) == 1 else f"[{', '.join(map(_quoted, paths))}]"
    lines = ["import gpu_shuffle as gs", "", f"source = {source}"]
    lines.append(f"loader = gs.Loader(source, batch_size={batch_size}, columns={{")
    for name, spec, code, note in suggestions:
        comment = " ".join(note.split())
        entry = f"{_quoted(name)}: {code}," + (f"  # {comment}" if note else "")
        lines.append(f"    {entry}" if spec else f"    # {_quoted(name)} is left out. {comment}")
    return "\n".join([*lines, "})"])


def _suggestion(scan: Scan, found: Profile, complete: bool) -> Suggestion:
    if found.problem is not None:
        return Suggestion(found.name, None, note=found.problem)
    unseen_nulls = not complete and scan.statistics(found.name).has_nulls is not False
    suggestion = _by_contents(found, unseen_nulls)
    try:
        if suggestion.spec is not None:
            suggestion.spec.bind(scan)
    except ValueError as error:
        return Suggestion(found.name, None, note=str(error))
    return suggestion


def _by_contents(found: Profile, unseen_nulls: bool) -> Suggestion:
    name, quoted, leaf = found.name, _quoted(found.name), next(arrow_types.leaves(found.type), pa.null())
    as_it_is = Suggestion(name, Column(name), quoted)
    if arrow_types.is_text(leaf):
        if found.distinct is None or not 0 < len(found.distinct) * _MIN_ROWS_PER_LABEL <= found.items:
            return as_it_is._replace(note="stays text; Category or a tokenizer makes it a tensor")
        code = f"gs.Category({quoted}, vocabulary=gs.vocabulary(source, {quoted}))"
        return Suggestion(name, Category(name, vocabulary=found.distinct), code)
    if leaf == pa.uint64() and found.ends is not None and found.ends[1].as_py() >= 2**63:
        code = f"gs.Category({quoted}, buckets={_BUCKETS:_})"
        return Suggestion(name, Category(name, buckets=_BUCKETS), code, "hashed, since int64 cannot hold it")
    gaps, note = found.inner_nulls or found.nans or unseen_nulls, "choose what stands for a missing value"
    if any(ends is None or ends[0] != ends[1] for ends in found.lengths):
        if len(found.lengths) > 1:
            return Suggestion(name, None, note="It holds lists of lists of different lengths. Flatten it.")
        if gaps:
            return Suggestion(name, Ragged(name, fill=0), f"gs.Ragged({quoted}, fill=0)", note)
        return Suggestion(name, Ragged(name), f"gs.Ragged({quoted})")
    if gaps or found.nulls:
        return Suggestion(name, Column(name, fill=0), f"gs.Column({quoted}, fill=0)", note)
    return as_it_is


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)
