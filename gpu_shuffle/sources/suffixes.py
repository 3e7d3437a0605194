"""Which kind of source bare paths stand for."""

import os
from collections.abc import Sequence
from pathlib import Path

from gpu_shuffle.sources.files import list_files
from gpu_shuffle.sources.parquet import Parquet
from gpu_shuffle.sources.remote import public
from gpu_shuffle.sources.scan import Scan, Source
from gpu_shuffle.sources.text.csv import Csv
from gpu_shuffle.sources.text.decoding import COMPRESSED_SUFFIXES
from gpu_shuffle.sources.text.lines import Text

_Kind = type[Csv] | type[Text] | type[Parquet]
_KINDS: dict[str, _Kind] = {".csv": Csv, ".tsv": Csv, ".tab": Csv, ".txt": Text}


def source_for_paths(paths: Sequence[str]) -> Source:
    """Csv for .csv and .tsv files and Text for .txt files, compressed or not, and otherwise Parquet."""
    kinds = {_kind(public(path)) for path in paths}
    return kinds.pop()(paths) if len(kinds) == 1 and Parquet not in kinds else _ParquetOrText(paths)


class _ParquetOrText(Source):
    """Paths that may be folders. Parquet is tried first, so that a large store of it is listed only once."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths

    def open(self, cache_dir: Path | None = None) -> Scan:
        try:
            return Parquet(self._paths).open(cache_dir)
        except (FileNotFoundError, PermissionError):
            raise
        except (OSError, ValueError) as error:
            try:
                examples = {_kind(file.name): file.name for file, _ in reversed(list_files(self._paths))}
            except (OSError, ValueError):
                examples = {}
            if examples.keys() <= {Parquet}:
                raise error
        if len(examples) > 1:
            one, other, *_ = sorted(examples.values())
            raise ValueError(
                f"{one} and {other} are files of different kinds. Choose one kind with a glob, such as "
                '"folder/*.csv", or say how to read them all with Parquet(...), Csv(...) or Text(...).'
            )
        return next(iter(examples))(self._paths).open(cache_dir)


def _kind(path: str) -> _Kind:
    stem, suffix = os.path.splitext(path.lower())
    return _KINDS.get(os.path.splitext(stem)[1] if suffix in COMPRESSED_SUFFIXES else suffix, Parquet)
