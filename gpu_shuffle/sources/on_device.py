"""From columns that are on the device as stored, to a piece."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from gpu_shuffle.backends.blocks import take_vector
from gpu_shuffle.rows import Vector
from gpu_shuffle.sources.fragments import ROW, DecodeRequest, Fragment, Projection


def selected_projections(
    request: DecodeRequest, fragments: Sequence[Fragment], stored: Mapping[str, Vector], where: str
) -> dict[Projection, Vector]:
    """`stored` has some columns of all the fragments' stored rows. Arrow reads the request's other columns."""
    backend, stored = request.backend, {**stored, **_row_numbers(request, fragments)}
    if any(fragment.selection for fragment in fragments):
        masks = [fragment.mask(0, fragment.stored_rows, backend) for fragment in fragments]
        kept = backend.xp.flatnonzero(backend.xp.concatenate(masks))
        stored = {name: take_vector(backend, vector, kept) for name, vector in stored.items()}
    vectors = {
        one: request.project(one, stored[one.column], where) for one in request.projections if one.column in stored
    }
    if others := {name: type for name, type in request.types.items() if name not in stored}:
        pieces = [piece for fragment in fragments for piece in fragment.read(others)]
        vectors |= request.upload({name: pa.concat_arrays([one[name] for one in pieces]) for name in others}, where)
    return vectors


def _row_numbers(request: DecodeRequest, fragments: Sequence[Fragment]) -> dict[str, Vector]:
    """The stored rows' `_row`, if it is asked for."""
    if ROW not in request.types:
        return {}
    runs = [request.backend.runs(fragment.first_row, fragment.stored_rows, 0, 1) for fragment in fragments]
    return {ROW: Vector(sum(map(len, runs)), values=request.backend.xp.concatenate(runs))}
