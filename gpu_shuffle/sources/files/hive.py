"""Columns that are stored in folder names, as `key=value`."""

import datetime
import re
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

_NULL = "__HIVE_DEFAULT_PARTITION__"

# Only plain spellings count, so that "007" stays text.
_KINDS: tuple[tuple[str, Callable[[str], Any], pa.DataType], ...] = (
    (r"0|-?[1-9][0-9]*", int, pa.int64()),
    (r"-?(0|[1-9][0-9]{0,14})|-?(0|[1-9][0-9]*)\.[0-9]+([eE][-+]?[0-9]+)?", float, pa.float64()),
    (r"[0-9]{4}-[0-9]{2}-[0-9]{2}", datetime.date.fromisoformat, pa.date32()),
    (r"[0-9]{4}-[0-9]{2}-[0-9]{2} [0-9:.]{8,15}", datetime.datetime.fromisoformat, pa.timestamp("us")),
    (r"[Tt]rue|[Ff]alse", lambda text: text.lower() == "true", pa.bool_()),
)


def partition_values(folders: Sequence[Sequence[str]]) -> list[dict[str, pa.Scalar]]:
    """For each file, the keys in its folders, with one type for each key across all files."""
    texts = [
        {unquote(key): unquote(value) for key, equals, value in (f.partition("=") for f in path) if key and equals}
        for path in folders
    ]
    typed = {
        key: _typed({keys[key] for keys in texts if key in keys}) for key in {key for keys in texts for key in keys}
    }
    return [{key: typed[key][text] for key, text in keys.items()} for keys in texts]


def _typed(texts: set[str]) -> dict[str, pa.Scalar]:
    values = texts - {_NULL}
    for pattern, parse, type in _KINDS:
        if values and all(re.fullmatch(pattern, text) for text in values):
            try:
                return {text: pa.scalar(parse(text) if text in values else None, type) for text in texts}
            except (ValueError, OverflowError):
                break
    return {text: pa.scalar(text if text in values else None, pa.large_string()) for text in texts}
