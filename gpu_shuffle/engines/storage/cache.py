"""Shelves kept in `cache_dir`.

An entry is a folder named by its key, with one file for each tape and a manifest. It is written under
another name and then renamed, so that it is either whole or absent.
"""

import contextlib
import json
import logging
import mmap
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpu_shuffle.backends.blocks import Block, Note
from gpu_shuffle.backends.layout import layout_of
from gpu_shuffle.backends.vectors import Array, Lists
from gpu_shuffle.common import callers, dtypes
from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.base import Job
from gpu_shuffle.engines.loading import Loading
from gpu_shuffle.engines.storage.shelf import ListTapes, Shelf, fill_shelf
from gpu_shuffle.engines.storage.tapes import FileTape, Tape, unwritable

log = logging.getLogger(__name__)

VERSION = 1
_MANIFEST = "manifest.json"
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError)  # What reading a torn entry can raise.
_CHECKSUM_BYTES = 1 << 20
_UPLOAD_BYTES = 64 << 20
_LOCK_PATIENCE = 0.1  # Seconds between looks at whether the loader was closed.


@dataclass(frozen=True)
class Cache:
    job: Job
    entry: Path

    @classmethod
    def of(cls, job: Job) -> "Cache | None":
        """None if there is no `cache_dir`, or nothing to tell these rows from others by."""
        if job.cache_dir is None:
            return None
        recipe = job.recipe.fingerprint()
        if job.scan.identity is None or recipe is None:
            cause = f"{job.scan.description} has" if job.scan.identity is None else "a tokenizer has"
            callers.warn(
                f"cache_dir is not used, because {cause} nothing that would show it to have changed. Only "
                "files, and tokenizers that can be identified, are cached."
            )
            return None
        return cls(job, job.cache_dir / f"rows-v{VERSION}-{digest(job.scan.identity, recipe)}")

    def explain(self) -> str:
        found = "are read from" if (self.entry / _MANIFEST).exists() else "will be written to"
        return f"The packed rows {found} the cache at {self.entry}."

    def shelf(self, stop: Stop, memory_limit: int | None = None) -> Shelf:
        """The entry, checked; or else built, by just one of the processes that want it."""
        with contextlib.suppress(*_DAMAGE):
            return self._open(stop)
        with self._locked(stop):
            try:
                return self._open(stop)  # Another process may have built it meanwhile.
            except _DAMAGE as error:
                if self.entry.exists():
                    log.warning("The cache at %s is damaged and will be built again: %r", self.entry, error)
            return self._build(stop, memory_limit)

    def table(self, stop: Stop) -> Block:
        """Every row on the device. On the CPU the files are mapped, so that ranks share one copy."""
        shelf = self.shelf(stop)
        lists = tuple(
            Lists(
                self._array(values, dtypes.carrier(kind.dtype), (-1, *kind.shape), stop),
                self._array(offsets, np.int64, (-1,), stop),
            )
            for kind, offsets, values in shelf.lists
        )
        words = self._array(shelf.words, np.uint64, (shelf.num_rows, shelf.layout.words), stop)
        return Block(shelf.layout, words, lists, shelf.notes)

    def _array(self, tape: Tape, dtype: DTypeLike, shape: tuple[int, ...], stop: Stop) -> Array:
        backend, data = self.job.backend, np.empty(0, np.uint8)
        if tape.size and isinstance(tape, FileTape):
            data = np.frombuffer(mmap.mmap(tape.file.descriptor, tape.size, access=mmap.ACCESS_READ), np.uint8)
        if backend.device == "cpu":
            return data.view(dtype).reshape(shape)
        with backend.background():
            copy = backend.empty(len(data), np.uint8)
        for first in range(0, len(data), _UPLOAD_BYTES):
            stop.check()
            with backend.background():
                copy[first : first + _UPLOAD_BYTES] = backend.upload(data[first : first + _UPLOAD_BYTES])
        return copy.view(dtype).reshape(shape)

    def _open(self, stop: Stop) -> Shelf:
        manifest = json.loads((self.entry / _MANIFEST).read_bytes())
        if manifest.pop("checksum") != digest(self.entry.name, manifest):
            raise ValueError("its manifest does not match its checksum")
        tapes = [FileTape(self.entry / Path(name).name) for name, _ in manifest["files"]]
        for tape, (name, checksum) in zip(tapes, manifest["files"], strict=True):
            if _checksum(tape, stop) != checksum:
                raise ValueError(f"{name} does not match its checksum")
        recipe = self.job.recipe
        return Shelf(
            layout_of(recipe.guess.slots, tuple(span and (span[0], span[1]) for span in manifest["ranges"])),
            manifest["rows"],
            tapes[0],
            list(map(ListTapes, recipe.list_kinds, tapes[1::2], tapes[2::2])),
            frozenset(Note(*note) for note in manifest["notes"]),
        )

    def _build(self, stop: Stop, memory_limit: int | None) -> Shelf:
        draft = self.entry.with_suffix(".draft")
        for stale in (draft, self.entry):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            with self._writing():
                draft.mkdir()
            with contextlib.closing(Loading(self.job, stop, memory_limit).blocks()) as blocks:
                shelf = fill_shelf(self.job, blocks, lambda name, _: self._new_tape(draft / name), stop)
            with self._writing():
                (draft / _MANIFEST).write_text(json.dumps(self._manifest(shelf, stop)))
                # No fsync: an entry that a power cut tears fails its checksums, and is built again.
                os.rename(draft, self.entry)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return shelf

    def _new_tape(self, path: Path) -> Tape:
        with self._writing():
            return FileTape(path, create=True)

    def _manifest(self, shelf: Shelf, stop: Stop) -> dict[str, Any]:
        tapes = [shelf.words, *(tape for part in shelf.lists for tape in (part.offsets, part.values))]
        manifest = {
            "version": VERSION,
            "rows": shelf.num_rows,
            "ranges": shelf.layout.ranges,
            "notes": sorted(shelf.notes),
            "files": [(tape.path.name, _checksum(tape, stop)) for tape in tapes if isinstance(tape, FileTape)],
        }
        return {**manifest, "checksum": digest(self.entry.name, manifest)}

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise unwritable(error, self.entry.parent, "cache_dir") from None

    @contextlib.contextmanager
    def _locked(self, stop: Stop) -> Iterator[None]:
        import filelock  # noqa: PLC0415 - Only a cache needs it.

        lock = filelock.FileLock(self.entry.with_suffix(".lock"))
        while not lock.is_locked:
            stop.check()
            with self._writing(), contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=_LOCK_PATIENCE)
        try:
            yield
        finally:
            lock.release()


def _checksum(tape: Tape, stop: Stop) -> str:
    import xxhash  # noqa: PLC0415 - Only a cache needs it.

    state, buffer = xxhash.xxh3_128(), np.empty(_CHECKSUM_BYTES, np.uint8)
    for first in range(0, tape.size, len(buffer)):
        stop.check()
        piece = buffer[: tape.size - first]
        tape.read_into(piece, first)
        state.update(piece.data)
    return state.hexdigest()
