"""One pass over some columns, on all of a back end's decoding threads."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TypeVar

from gpu_shuffle.backends.blocks import take_vector
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common.threads import Stop, ordered_map
from gpu_shuffle.rows import Vector
from gpu_shuffle.sources.fragments import PIECE_BYTES, DecodeRequest, Piece, Projection
from gpu_shuffle.sources.scan import Scan

T = TypeVar("T")


def map_pieces(
    scan: Scan,
    backend: Backend,
    projections: Sequence[Projection],
    function: Callable[[Mapping[Projection, Vector], str], T],
) -> Iterator[T]:
    """In the rows' order. `function` takes a piece's vectors and where they are from, inside `background()`."""
    types, stop = {column: scan.type_of(column) for column, _ in projections}, Stop()
    piece_bytes = PIECE_BYTES // (16 if any(step and step.grows for _, step in projections) else 1)
    request = DecodeRequest(backend, projections, types, piece_bytes, stop=stop)

    def run(pieces: Iterable[Piece]) -> list[T]:
        results = []
        for piece in pieces:
            stop.check()
            with backend.background():
                results.append(function(piece.vectors(), piece.where))
        return results

    tasks: Iterable[Iterable[Piece]] = (unit.decode(request) for unit in scan.decodables(request))
    if len(scan.fragments) < (threads := backend.decode_threads):  # Too few to go round, so they are decoded here.
        tasks = ([piece] for piece in scan.pieces(request))
    with closing(ordered_map(run, tasks, threads=threads, ahead=threads, name="decode")) as done:
        try:
            for results in done:
                yield from results
        finally:
            stop.set()


def kept_items(backend: Backend, items: Vector) -> Vector:
    """Those that are neither null nor NaN."""
    if (present := items.present(backend.xp)) is None:
        return items
    whole = Vector(items.size, None, items.values, items.offsets, items.children)
    return take_vector(backend, whole, backend.xp.flatnonzero(present))
