"""A source's tokens, from `cache_dir` if it has them."""

import os
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpu_shuffle.common import caching
from gpu_shuffle.common.digests import digest, digest_bytes
from gpu_shuffle.common.folders import writing_to
from gpu_shuffle.common.threads import NEVER, Stop
from gpu_shuffle.sharing.raw_files import Folder, RawFile
from gpu_shuffle.sources.tokens.building import tokenize
from gpu_shuffle.sources.tokens.documents import Documents
from gpu_shuffle.sources.tokens.store import VERSION, Segment, TokenFile, TokenStore


def open_tokens(documents: Documents, cache_dir: Path | None, stop: Stop = NEVER) -> TokenStore:
    if cache_dir is None or documents.key is None:
        file, workspace = tokenize(documents, cache_dir, stop)
        return TokenStore(file, held=workspace)  # A rank that comes late then finds the work done.
    entry = _Entry(documents, cache_dir)
    with suppress(*caching.DAMAGE):
        return TokenStore(file := entry.read(), partial(entry.verify, file))
    return TokenStore(entry.keep(stop))


def is_cached(documents: Documents, cache_dir: Path) -> bool:
    return _Entry(documents, cache_dir).index.exists()


def other_tokens(path: Path) -> OSError:
    return OSError(
        f"The source had to be tokenized again, and gave other tokens than {path} had: the tokenizer is random, or "
        "was changed. Make the source and the loader again."
    )


class _Entry:
    """The segments end to end, and an index of them."""

    def __init__(self, documents: Documents, cache_dir: Path) -> None:
        self._documents, self._folder = documents, Folder(cache_dir, "cache_dir")
        self._path = cache_dir / f"tokens-v{VERSION}-{documents.key}"
        self.index = self._path.with_suffix(".index.json")

    def read(self, *, whole: bool = False, stop: Stop = NEVER) -> TokenFile:
        return self._open(caching.read_json(self.index), whole, stop)

    def keep(self, stop: Stop) -> TokenFile:
        """A file that is whole. All who miss it tokenize together, and one of them then writes it."""
        with suppress(*caching.DAMAGE):
            return self.read(whole=True, stop=stop)
        file, workspace = tokenize(self._documents, self._folder.path, stop)
        with closing(workspace):
            verify = partial(self._open, whole=True, stop=stop)
            return self._open(caching.keep_json(self.index, partial(self._write, file), verify, stop), False, stop)

    def verify(self, opened: TokenFile, stop: Stop) -> TokenFile:
        """Rows have been counted and planned by the one that was `opened`."""
        file = self.keep(stop)
        is_the_same = file.segments == opened.segments and _lengths_hash(file) == _lengths_hash(opened)
        if not (is_the_same or (file.stream == opened.stream and np.array_equal(file.offsets(), opened.offsets()))):
            raise other_tokens(self._path)
        return file

    def _open(self, found: dict[str, Any], whole: bool, stop: Stop) -> TokenFile:
        segments = [Segment.from_json(*segment) for segment in found["segments"]]
        size = sum(segment.nbytes for segment in segments)
        caching.expect(f"the size of {self._path.name}", self._path.stat().st_size, size)
        file = TokenFile(RawFile(os.open(self._path, os.O_RDONLY), self._folder), segments)
        caching.expect(f"the hash of the lengths in {self._path.name}", _lengths_hash(file), found["lengths"])
        if whole:
            caching.expect(f"the checksum of {self._path.name}", caching.checksum(self._path, stop), found["checksum"])
        return file

    def _write(self, file: TokenFile) -> dict[str, Any]:
        with caching.drafted(self._path) as draft:
            with writing_to(*self._folder), draft.open("xb") as stream:
                stream.writelines(data.data for data in file.contents())
            checksum = caching.checksum(draft)
        return {"segments": file.end_to_end(), "lengths": _lengths_hash(file), "checksum": checksum}


def _lengths_hash(file: TokenFile) -> str:
    return digest([digest_bytes(file.stored_lengths(segment)) for segment in file.segments])
