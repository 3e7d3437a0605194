"""Decoding a source once, into packed blocks in row order."""

import logging
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.columns.base import Context
from gpu_shuffle.columns.encoder import RowEncoder
from gpu_shuffle.common.threads import Stop, ordered_map
from gpu_shuffle.rows import Array, Block
from gpu_shuffle.sources.fragments import DecodeRequest, Piece
from gpu_shuffle.sources.scan import Scan

log = logging.getLogger(__name__)

_CPU_PIECE_BYTES = 4 << 20  # Packed while it is still in the cache.
_UPLOAD_PIECE_BYTES = 128 << 20  # Small pieces leave a GPU idle.
_COLUMN_BYTES = 64 << 10  # Below this, Python's work on a column costs as much as decoding it.
_MIN_PIECE_BYTES = 16 << 10
_TASK_BYTES = 128 << 20
_THREAD_BYTES = 64 << 20  # The least of a memory limit that is worth a thread.
_PROGRESS_DELAY = 2.0


@dataclass(frozen=True)
class Load:
    """The rows to load, and where."""

    scan: Scan
    encoder: RowEncoder
    backend: Backend
    cache_dir: Path | None = None
    show_progress: bool = False

    @property
    def packed_bytes(self) -> int:
        """An estimate."""
        return int(self.scan.num_rows * self.encoder.row_bytes)

    def request(self, thread_bytes: int = sys.maxsize) -> DecodeRequest:
        """For a thread that may use `thread_bytes`."""
        encoder, usual = self.encoder, _CPU_PIECE_BYTES if self.backend.device == "cpu" else _UPLOAD_PIECE_BYTES
        most = max(usual, _COLUMN_BYTES * len(encoder.projections))
        piece_bytes = int(max(_MIN_PIECE_BYTES, min(most, thread_bytes // 32)) / encoder.expansion)
        max_bytes = int(thread_bytes // 8 / encoder.expansion)
        return DecodeRequest(self.backend, encoder.projections, encoder.types, piece_bytes, max_bytes)

    def blocks(self, stop: Stop, limit: int = sys.maxsize, room: Array | None = None) -> Generator[Block, None, None]:
        """`room` has words for all the rows in the guessed layout. Blocks that fit that layout are packed into it."""
        began, threads = time.perf_counter(), max(1, min(self.backend.decode_threads, limit // _THREAD_BYTES))
        pack = partial(self._pack, Context(self.backend), stop, room)
        done = ordered_map(pack, self._tasks(threads, limit // threads), threads=threads, ahead=threads, name="decode")
        with closing(done), self._progress() as advance:
            for blocks in done:
                advance(sum(map(len, blocks)))
                blocks.reverse()
                while blocks:
                    yield blocks.pop()
        log.info("Decoded %s in %.2f s.", self.scan.description, time.perf_counter() - began)

    def _tasks(self, threads: int, thread_bytes: int) -> Iterator[tuple[Iterable[Piece], int]]:
        """Pieces for a thread to pack, and their first row."""
        request, first = self.request(thread_bytes), 0
        task_rows = min(_TASK_BYTES, thread_bytes // 8) / self.encoder.row_bytes
        for unit in self.scan.decodables(request):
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
    def _progress(self) -> Iterator[Callable[[int], object]]:
        if not (self.show_progress and sys.stderr and sys.stderr.isatty()):
            yield lambda rows: None
            return
        from tqdm import tqdm  # noqa: PLC0415 - Only a terminal needs it.

        class Bar(tqdm):  # type: ignore[misc]
            monitor_interval = 0  # Its monitor thread would outlive the loader.

        options = {"unit": " rows", "unit_scale": True, "delay": _PROGRESS_DELAY, "leave": False}
        with Bar(total=self.scan.num_rows, desc="Loading", **options) as bar:
            yield bar.update
