"""Packed rows in `cache_dir`: a folder with a file for each buffer, and a manifest."""

import json
import mmap
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from gpu_shuffle.common import caching, callers, dtypes
from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.folders import writing_to
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.rows import Array, Block, DeferredWarning
from gpu_shuffle.rows.layout import layout_of
from gpu_shuffle.storage.buffers import AppendBuffer, FileBuffer
from gpu_shuffle.storage.loading import Load
from gpu_shuffle.storage.tables import ListBuffers, StoredTable, store_table

VERSION = 1
_MANIFEST = "manifest.json"
_UPLOAD_BYTES = 64 << 20


@dataclass(frozen=True)
class Cache:
    load: Load
    entry: Path

    @classmethod
    def of(cls, load: Load) -> "Cache | None":
        """None if there is no `cache_dir`, or nothing to tell these rows from others by."""
        if load.cache_dir is None:
            return None
        encoder = load.encoder.fingerprint()
        if load.scan.identity is None or encoder is None:
            cause = f"{load.scan.description} has" if load.scan.identity is None else "a tokenizer has"
            callers.warn(
                f"cache_dir is not used, because {cause} nothing that would show it to have changed. Only "
                "files, and tokenizers that can be identified, are cached."
            )
            return None
        return cls(load, load.cache_dir / f"rows-v{VERSION}-{digest(load.scan.identity, encoder)}")

    def explain(self) -> str:
        found = "are read from" if (self.entry / _MANIFEST).exists() else "will be written to"
        return f"The packed rows {found} the cache at {self.entry}."

    def stored(self, stop: Stop, limit: int = sys.maxsize) -> StoredTable:
        return caching.keep(self.entry, partial(self._read, stop), partial(self._write, stop, limit), stop)

    def block(self, stop: Stop) -> Block:
        """Every row on the device. On the CPU the files are mapped, so that ranks share one copy."""
        table = self.stored(stop)
        arrays = [self._array(table.words, np.uint64, (table.num_rows, table.layout.words), stop)]
        for kind, offsets, values in table.lists:
            arrays.append(self._array(values, dtypes.carrier(kind.dtype), (-1, *kind.shape), stop))
            arrays.append(self._array(offsets, np.int64, (-1,), stop))
        return Block.from_arrays(table.layout, arrays, table.warnings)

    def _array(self, buffer: AppendBuffer, dtype: DTypeLike, shape: tuple[int, ...], stop: Stop) -> Array:
        backend, data = self.load.backend, np.empty(0, np.uint8)
        if buffer.size and isinstance(buffer, FileBuffer):
            data = np.frombuffer(mmap.mmap(buffer.file.descriptor, buffer.size, access=mmap.ACCESS_READ), np.uint8)
        if backend.device == "cpu":
            return data.view(dtype).reshape(shape)
        with backend.background():
            copy = backend.empty(len(data), np.uint8)
        for first in range(0, len(data), _UPLOAD_BYTES):
            stop.check()
            with backend.background():
                copy[first : first + _UPLOAD_BYTES] = backend.upload(data[first : first + _UPLOAD_BYTES])
        return copy.view(dtype).reshape(shape)

    def _read(self, stop: Stop) -> StoredTable:
        manifest, encoder = json.loads((self.entry / _MANIFEST).read_bytes()), self.load.encoder
        caching.expect("its manifest's checksum", manifest.pop("checksum"), digest(self.entry.name, manifest))
        buffers = [FileBuffer(self.entry / Path(name).name) for name, _ in manifest["files"]]
        for buffer, (name, checksum) in zip(buffers, manifest["files"], strict=True):
            caching.expect(f"the checksum of {name}", caching.checksum(buffer.path, stop), checksum)
        return StoredTable(
            layout_of(encoder.guess.slots, tuple(span and (span[0], span[1]) for span in manifest["ranges"])),
            manifest["rows"],
            buffers[0],
            list(map(ListBuffers, encoder.list_kinds, buffers[1::2], buffers[2::2])),
            frozenset(DeferredWarning(*warning) for warning in manifest["notes"]),
        )

    def _write(self, stop: Stop, limit: int, draft: Path) -> StoredTable:
        def new_buffer(name: str, _: int) -> FileBuffer:
            with writing_to(draft.parent, "cache_dir"):
                draft.mkdir(exist_ok=True)
                return FileBuffer(draft / name, create=True)

        table = store_table(self.load, stop, limit, new_buffer)
        buffers = [table.words, *(buffer for _, *pair in table.lists for buffer in pair)]
        manifest = {
            "version": VERSION,
            "rows": table.num_rows,
            "ranges": table.layout.ranges,
            "notes": sorted(table.warnings),
            "files": [
                (one.path.name, caching.checksum(one.path, stop)) for one in buffers if isinstance(one, FileBuffer)
            ],
        }
        with writing_to(draft.parent, "cache_dir"):
            (draft / _MANIFEST).write_text(json.dumps({**manifest, "checksum": digest(self.entry.name, manifest)}))
        return table
