"""Decoding a source once, into packed blocks in row order."""

import logging
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from gpu_shuffle.backends.blocks import Block
from gpu_shuffle.backends.vectors import Array, Vector
from gpu_shuffle.columns.features import Input
from gpu_shuffle.common.threads import Stop, ordered_map
from gpu_shuffle.engines.base import Job
from gpu_shuffle.engines.device_decoding import DeviceRead, plan_reads
from gpu_shuffle.sources.scan import Part

log = logging.getLogger(__name__)

_CPU_PIECE_BYTES = 4 << 20  # Packed while it is still in the cache.
_UPLOAD_PIECE_BYTES = 128 << 20  # Small pieces leave a GPU idle.
_COLUMN_BYTES = 64 << 10  # Below this, Python's work on a column costs as much as decoding it.
_MIN_PIECE_BYTES = 16 << 10
_TASK_BYTES = 128 << 20
_PROGRESS_DELAY = 2.0

Task = Callable[[], list[Block]]


@dataclass(frozen=True)
class Loading:
    job: Job
    stop: Stop
    memory_limit: int | None = None
    room: Array | None = None
    """Words for all the rows in the guessed layout. Blocks that fit that layout are packed into it."""

    @property
    def threads(self) -> int:
        affordable = self.memory_limit // (64 << 20) if self.memory_limit else sys.maxsize
        return max(1, min(self.job.backend.decode_threads, affordable))

    def blocks(self) -> Generator[Block, None, None]:
        began, threads = time.perf_counter(), self.threads
        done = ordered_map(lambda task: task(), self._tasks(), threads=threads, ahead=threads, name="decode")
        try:
            with closing(done), _progress(self.job) as advance:
                for blocks in done:
                    advance(sum(map(len, blocks)))
                    blocks.reverse()
                    while blocks:
                        yield blocks.pop()
        finally:
            self.job.recipe.release()
        log.info("Decoded %s in %.2f s.", self.job.scan.description, time.perf_counter() - began)

    def _share(self, most: int, fraction: int) -> int:
        """At most `most` bytes, and at most a fraction of one thread's part of the limit."""
        return most if self.memory_limit is None else min(most, self.memory_limit // (fraction * self.threads))

    @property
    def _piece_bytes(self) -> int:
        most = _CPU_PIECE_BYTES if self.job.backend.device == "cpu" else _UPLOAD_PIECE_BYTES
        most = max(most, _COLUMN_BYTES * len(self.job.recipe.inputs))
        return int(max(_MIN_PIECE_BYTES, self._share(most, 32)) / self.job.recipe.expansion)

    def _tasks(self) -> Iterator[Task]:
        recipe, parts, first = self.job.recipe, self.job.scan.parts, 0
        call_bytes = int(self._share(sys.maxsize, 8) / recipe.expansion)
        for read in plan_reads(parts, recipe, self.job.backend.decoder, call_bytes):
            if isinstance(read, DeviceRead):
                yield partial(self._pack_device_read, read, first)
            elif len(parts) >= self.threads and read.num_rows * recipe.row_bytes <= self._share(_TASK_BYTES, 8):
                yield partial(self._pack_pieces, read, read.read(recipe.types, self._piece_bytes), first)
            else:
                # Too large to hold whole, or too few to go round: decode here, and pack on the threads.
                start = first
                for piece in read.read(recipe.types, self._piece_bytes):
                    self.stop.check()
                    yield partial(self._pack_pieces, read, [piece], start)
                    start += len(next(iter(piece.values())))
            first += read.num_rows

    def _pack_pieces(self, part: Part, pieces: Iterable[Mapping[str, pa.Array]], first: int) -> list[Block]:
        backend, where, blocks = self.job.backend, part.segment.where, []
        self.stop.check()
        for piece in pieces:
            with backend.background():
                blocks.append(self._pack(self.job.recipe.upload(backend, piece, where), where, first))
            first += len(blocks[-1])
            del piece
            self.stop.check()
        return blocks

    def _pack_device_read(self, read: DeviceRead, first: int) -> list[Block]:
        self.stop.check()
        with self.job.backend.background():
            return [self._pack(read.decode(self.job.backend, self.job.recipe), read.where, first)]

    def _pack(self, vectors: Mapping[Input, Vector], where: str, first: int) -> Block:
        rows = next(iter(vectors.values())).size
        room = None if self.room is None else self.room[first : first + rows]
        return self.job.recipe.pack(self.job.backend, vectors, where, room)


@contextmanager
def _progress(job: Job) -> Iterator[Callable[[int], object]]:
    if not (job.show_progress and sys.stderr and sys.stderr.isatty()):
        yield lambda rows: None
        return
    from tqdm import tqdm  # noqa: PLC0415 - Only a terminal needs it.

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # Its monitor thread would outlive the loader.

    options = {"unit": " rows", "unit_scale": True, "delay": _PROGRESS_DELAY, "leave": False}
    with Bar(total=job.scan.num_rows, desc="Loading", **options) as bar:
        yield bar.update
