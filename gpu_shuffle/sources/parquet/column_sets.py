"""Decoding a row group a few columns at a time, when the pages of all would not fit in memory together."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from gpu_shuffle.common.folders import writing_to
from gpu_shuffle.rows.arrow import release_host_memory

Pieces: TypeAlias = Iterator[Mapping[str, pa.Array]]

_USUAL_PAGE_BYTES = 1 << 20  # Footers do not give the size of a page.
_COPIES = 2.5  # As stored, decompressed, and what growing those buffers leaves behind.


def page_bytes(chunk: pq.ColumnChunkMetaData) -> float:
    """An estimate of what pyarrow holds while it decodes the chunk: its dictionary and one page."""
    dictionary = chunk.data_page_offset - (chunk.dictionary_page_offset or chunk.data_page_offset)
    ratio = chunk.total_uncompressed_size / max(1, chunk.total_compressed_size)
    return float(_COPIES * min(chunk.total_uncompressed_size, _USUAL_PAGE_BYTES + max(0, dictionary) * ratio))


def column_sets(sizes: Mapping[str, float], max_bytes: int) -> list[list[str]]:
    """The first has as many columns as fit, since it alone needs no file."""
    sets, room = list[list[str]](), 0.0
    for name in sorted(sizes, key=sizes.__getitem__):
        if not sets or sizes[name] > room:
            sets.append([])
            room = max_bytes
        sets[-1].append(name)
        room -= sizes[name]
    return sets


def read_by_sets(read: Callable[[list[str]], Pieces], sets: Sequence[list[str]], folder: Path) -> Pieces:
    with tempfile.TemporaryFile(dir=folder) as spill:
        spilled = []
        for names in sets[1:]:
            release_host_memory()  # Arrow's allocator would otherwise keep the last set's pages beside this one's.
            spilled.append(_read_back(spill, [_write(spill, piece, folder) for piece in read(names)]))
        release_host_memory()
        yield from _side_by_side([read(sets[0]), *spilled])


def _write(spill: IO[bytes], piece: Mapping[str, pa.Array], folder: Path) -> range:
    start, batch = spill.tell(), pa.record_batch(dict(piece))
    with writing_to(folder, "spill_dir"):
        with pa.ipc.new_stream(spill, batch.schema) as writer:
            writer.write_batch(batch)
        spill.flush()
    return range(start, spill.tell())


def _read_back(spill: IO[bytes], spans: Iterable[range]) -> Pieces:
    for span in spans:
        batch = pa.ipc.open_stream(os.pread(spill.fileno(), len(span), span.start)).read_next_batch()
        yield dict(zip(batch.schema.names, batch.columns, strict=True))


def _side_by_side(sets: Sequence[Pieces]) -> Pieces:
    """pyarrow may end a piece early for one column's sake, so the sets' pieces need not be alike."""
    held: list[Mapping[str, pa.Array]] = [{} for _ in sets]
    while True:
        held = [own if _rows(own) else next(filter(_rows, more), {}) for own, more in zip(held, sets, strict=True)]
        if not (rows := min(map(_rows, held))):
            return  # Whoever counts the rows reports a column that ended early.
        yield {name: array[:rows] for own in held for name, array in own.items()}
        held = [{name: array[rows:] for name, array in own.items()} for own in held]


def _rows(piece: Mapping[str, pa.Array]) -> int:
    return len(next(iter(piece.values()), ()))
