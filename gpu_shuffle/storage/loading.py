"""Decoding a source once, into packed blocks in row order."""

import logging
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpu_shuffle.backends.blocks import concatenate
from gpu_shuffle.backends.choice import Device
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.columns.base import Context
from gpu_shuffle.columns.encoder import RowEncoder
from gpu_shuffle.common import host, ranks
from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.host import Memory
from gpu_shuffle.common.threads import Stop, ordered_map
from gpu_shuffle.rows import Array, Block
from gpu_shuffle.sources.fragments import DecodeRequest, PageLimit, Piece
from gpu_shuffle.sources.scan import Scan

log = logging.getLogger(__name__)

_CPU_PIECE_BYTES = 4 << 20  # Packed while it is still in the cache.
_UPLOAD_PIECE_BYTES = 128 << 20  # Small pieces leave a GPU idle.
_COLUMN_BYTES = 64 << 10  # Below this, Python's work on a column costs as much as decoding it.
_MIN_PIECE_BYTES = 16 << 10
_MIN_PAGE_LIMIT = 2 << 20  # One usual column takes more.
_TASK_BYTES = 128 << 20
_THREAD_BYTES = 64 << 20  # The least of a memory limit that is worth a thread.
_PROGRESS_DELAY = 2.0


class Limit(NamedTuple):
    """On the memory that loading takes."""

    nbytes: int = sys.maxsize
    folder: Path | None = None
    """For what would not fit."""


NO_LIMIT = Limit()


def rows_key(scan: Scan, encoder_fingerprint: str | None) -> str | None:
    return scan.identity and encoder_fingerprint and digest(scan.identity, encoder_fingerprint)


@dataclass(frozen=True)
class Load:
    """The rows to load, and where."""

    scan: Scan
    encoder: RowEncoder
    backend: Backend
    cache_dir: Path | None = None
    show_progress: bool = False
    sharers: int = 1
    """The ranks of this machine that are expected to load the same rows."""

    @cached_property
    def key(self) -> str | None:
        """What identifies the packed rows, in any process and any run; or None if nothing does."""
        return rows_key(self.scan, self.encoder.fingerprint())

    @property
    def why_no_key(self) -> str:
        cause = self.scan.description if self.scan.identity is None else "a tokenizer"
        return f"{cause} has nothing that would show it to have changed"

    @property
    def is_shared(self) -> bool:
        return self.sharers > 1 and self.key is not None

    @cached_property
    def host(self) -> Backend:
        """For work on rows that are in host memory."""
        return self.backend if self.backend.device == "cpu" else Device.choose("cpu").open(1)

    def table_memory(self) -> Memory:
        """The RAM for a table on the host: the machine's if its ranks share one, and else this rank's share."""
        return host.memory(1 if self.is_shared else ranks.local_size())

    def trim(self) -> None:
        for backend in {self.backend, vars(self).get("host", self.backend)}:
            backend.trim()

    @property
    def packed_bytes(self) -> int:
        """An estimate."""
        return int(self.scan.num_rows * self.encoder.row_bytes)

    def request(self, limit: Limit = NO_LIMIT) -> DecodeRequest:
        """For one thread, within its own limit."""
        thread_bytes = limit.nbytes
        encoder, usual = self.encoder, _CPU_PIECE_BYTES if self.backend.device == "cpu" else _UPLOAD_PIECE_BYTES
        most = max(usual, _COLUMN_BYTES * len(encoder.projections))
        piece_bytes = int(max(_MIN_PIECE_BYTES, min(most, thread_bytes // 32)) / encoder.expansion)
        max_bytes = int(thread_bytes // 8 / encoder.expansion)
        pages = None
        if limit.folder and self.backend.device == "cpu":
            pages = PageLimit(max(_MIN_PAGE_LIMIT, 2 * thread_bytes // 5), limit.folder)
        return DecodeRequest(self.backend, encoder.projections, encoder.types, piece_bytes, max_bytes, pages)

    def blocks(
        self, stop: Stop, limit: Limit = NO_LIMIT, room: Array | None = None, parts: Iterable[range] | None = None
    ) -> Generator[Block, None, None]:
        """Of all the fragments, or of those in `parts`, which are drawn only as threads come free.

        `room` has words for all the rows in the guessed layout. Blocks that fit that layout are packed into it.
        """
        threads = max(1, min(self.backend.decode_threads, limit.nbytes // _THREAD_BYTES))
        began, rows, pack = time.perf_counter(), 0, partial(self._pack, Context(self.backend), stop, room)
        tasks = self._tasks(threads, limit._replace(nbytes=limit.nbytes // threads), parts, stop)
        with closing(ordered_map(pack, tasks, threads=threads, ahead=threads, name="decode")) as done:
            for blocks in done:
                rows += sum(map(len, blocks))
                blocks.reverse()
                while blocks:
                    yield blocks.pop()
        log.info("Decoded %d rows of %s in %.2f s.", rows, self.scan.description, time.perf_counter() - began)

    def joined(self, stop: Stop, limit: Limit = NO_LIMIT) -> Block:
        """Every row, in one block on the device."""
        backend, encoder, room, blocks, rows = self.backend, self.encoder, None, [], 0
        if encoder.guess_is_complete:
            with backend.background():
                room = backend.empty((self.scan.num_rows, encoder.guess.words), np.uint64)
        with self.progress() as advance:
            for block in self.blocks(stop, limit, room):
                blocks.append(block)
                advance(rows := rows + len(block))
                del block
        if any(block.layout != encoder.guess for block in blocks):
            room = None
        with backend.background():
            return concatenate(backend, blocks, room)

    def _tasks(
        self, threads: int, limit: Limit, parts: Iterable[range] | None, stop: Stop
    ) -> Iterator[tuple[Iterable[Piece], int]]:
        """Pieces for a thread to pack, and the rows before them."""
        request, first = replace(self.request(limit), stop=stop), 0
        task_rows = min(_TASK_BYTES, limit.nbytes // 8) / self.encoder.row_bytes
        parts = [range(len(self.scan.fragments))] if parts is None else parts
        for unit in (unit for part in parts for unit in self.scan.decodables(request, part)):
            if len(self.scan.fragments) >= threads and unit.num_rows <= task_rows:
                yield unit.decode(request), first
                first += unit.num_rows
            else:  # Too large to hold whole, or too few to go round: decode here, and pack on the threads.
                for piece in unit.decode(request):
                    yield [piece], first
                    first += piece.num_rows

    def _pack(self, context: Context, stop: Stop, room: Array | None, task: tuple[Iterable[Piece], int]) -> list[Block]:
        (pieces, first), blocks = task, []
        stop.check()
        for piece in pieces:
            words = None if room is None else room[first:][: piece.num_rows]
            with self.backend.background():
                blocks.append(self.encoder.pack(context, piece, words))
            first += piece.num_rows
            del piece
            stop.check()
        return blocks

    @contextmanager
    def progress(self) -> Iterator[Callable[[int], None]]:
        """It takes the row that loading has reached."""
        if not (self.show_progress and sys.stderr and sys.stderr.isatty()):
            yield lambda rows: None
            return
        from tqdm import tqdm  # noqa: PLC0415 - Only a terminal needs it.

        class Bar(tqdm):  # type: ignore[misc]
            monitor_interval = 0  # Its monitor thread would outlive the loader.

        options = {"unit": " rows", "unit_scale": True, "delay": _PROGRESS_DELAY, "leave": False}
        with Bar(total=self.scan.num_rows, desc="Loading", **options) as bar:
            yield lambda row: bar.update(max(0, row - bar.n))
