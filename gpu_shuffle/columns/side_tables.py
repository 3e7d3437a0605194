"""A joined table's features, which are packed once for each of its own rows, and how a source's row finds its own."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from gpu_shuffle.backends.blocks import take_vector
from gpu_shuffle.backends.choice import host_backend
from gpu_shuffle.backends.lookups import lookup_of, places_in
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.columns.base import Context, Feature
from gpu_shuffle.columns.column import DenseFeature
from gpu_shuffle.columns.encoder import RowEncoder
from gpu_shuffle.common import dtypes
from gpu_shuffle.common.digests import Key, digest_bytes
from gpu_shuffle.rows import Array, Block, DeferredWarning, Lists, Range, Slot, Vector, from_arrow, to_arrow
from gpu_shuffle.rows.vectors import Lookup
from gpu_shuffle.sources.derived.joins import JoinedTable
from gpu_shuffle.sources.fragments import DecodeRequest, Piece, Projection
from gpu_shuffle.sources.keys import key_projection
from gpu_shuffle.sources.scan import Scan


class SideTable:
    """Its block is `null_row`, if its features can be null, and then the table's rows."""

    def __init__(
        self, table: JoinedTable, features: Mapping[Hashable, Feature], scan: Scan, beside: Mapping[Hashable, Feature]
    ) -> None:
        """`scan` is the join's, and the features `beside` are packed with the source's rows."""
        self.scan = table.scan.as_whole(scan.whole)
        self.encoder = RowEncoder(features, self.scan)
        self.null_row: Block | None = None
        refusal, warnings = "", frozenset[DeferredWarning]()
        try:
            null_row = self._pack_nulls()
            self.null_row, warnings = replace(null_row, warnings=warnings), null_row.warnings
        except ValueError as error:  # It matters only if some key has no row.
            refusal = str(error)
        self.key_member = next((key for key, one in beside.items() if _holds_as_stored(one, table.on)), None)
        """A feature that has the key itself. Rows then need no room for their row's number."""
        type = scan.type_of(table.on)
        projection = key_projection(table.on, type)
        stores_row = self.key_member is None
        self.reference = Reference(
            projection, projection.result_type(type), table.keys, self.scan.description, refusal, warnings, stores_row
        )

    @property
    def packed_bytes(self) -> int:
        """An estimate."""
        return int(self.scan.num_rows * self.encoder.row_bytes)

    def _pack_nulls(self) -> Block:
        backend, encoder, where = host_backend(), self.encoder, "such a row"
        nulls = {name: pa.nulls(1, type) for name, type in encoder.types.items()}
        request = DecodeRequest(backend, encoder.projections, encoder.types)
        return encoder.pack(Context(backend), Piece(1, where, partial(request.upload, nulls, where)))


@dataclass(frozen=True, eq=False)
class Reference(Feature):
    """From a source's key to a row of a side table's block."""

    projection: Projection
    type: pa.DataType
    keys: pa.Array
    table: str
    refusal: str
    """Why a key must be in the table, if it must."""
    warnings: frozenset[DeferredWarning]
    """For when a key is not."""
    stores_row: bool

    @property
    def projections(self) -> Sequence[Projection]:
        return [self.projection]

    @property
    def slots(self) -> Sequence[Slot]:
        return [Slot("int64")] * self.stores_row

    def key(self) -> Key:
        keys, warnings = digest_bytes(*from_arrow(self.keys).arrays()), tuple(map(tuple, sorted(self.warnings)))
        settings = {"must_match": bool(self.refusal), "warnings": warnings, "stores_row": self.stores_row}
        return Key.of("Reference", input=self.projection.key(), keys=keys, **settings)

    def ranges(self, scan: Scan) -> Iterable[Range]:
        return [(0, len(self.keys) - bool(self.refusal))] * self.stores_row

    def build_lookup(self, backend: Backend) -> Lookup:
        return lookup_of(backend, from_arrow(self.keys).map(backend.upload))

    def rows(self, backend: Backend, lookup: Lookup, keys: Vector) -> Array:
        places = places_in(backend, lookup, keys)
        return places - 1 if self.refusal else places

    def encode(self, context: Context, vectors: Sequence[Vector]) -> tuple[list[Array], list[Lists]]:
        if not (self.stores_row or self.refusal or self.warnings):
            return [], []
        backend, (keys,) = context.backend, vectors
        rows = self.rows(backend, context.once(self.build_lookup), keys)
        if self.refusal and int(rows.min()) < 0:
            missing = take_vector(backend, keys, backend.xp.flatnonzero(rows < 0)[:1]).map(backend.download)
            raise ValueError(
                f"Column {self.projection.column!r} has the key {to_arrow(missing, self.type)[0].as_py()!r} in "
                f"{context.where}, and the joined table, {self.table}, has no row for it. {self.refusal}"
            )
        if self.warnings and not rows.all():
            context.warnings.update(self.warnings)
        return [rows] * self.stores_row, []


def _holds_as_stored(feature: Feature, column: str) -> bool:
    if not isinstance(feature, DenseFeature) or feature.shape or len(feature.items) > 1:
        return False
    (item,) = feature.items
    unchanged = item.coding is None and item.fill is None and set(item.casts) <= set(dtypes.INTEGERS)
    return unchanged and item.projection == Projection(column) and pa.types.is_integer(item.stored)
