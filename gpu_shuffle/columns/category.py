"""`Category`: codes for strings and sparse ids."""

from collections.abc import MutableSequence, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from gpu_shuffle.columns.base import Feature, Spec
from gpu_shuffle.columns.coding import Coding
from gpu_shuffle.columns.column import DenseFeature
from gpu_shuffle.columns.host_steps import as_numbers
from gpu_shuffle.columns.numbers import Numbers
from gpu_shuffle.columns.ragged import RaggedFeature
from gpu_shuffle.common import arrow_types, callers, checks
from gpu_shuffle.sources.fragments import Projection
from gpu_shuffle.sources.scan import Scan


@dataclass(frozen=True)
class Category(Spec):  # noqa: PLW1641 - The dataclass adds the hash.
    """int64 codes for strings or sparse ids; for lists of them, `values` and `offsets`.

    Give `vocabulary` or `buckets`. Code 0 is null or unseen; item i, or hash bucket i, is i + 1.
    """

    name: str
    _: KW_ONLY
    vocabulary: Any = field(default=None, repr=False, hash=False)
    buckets: int | None = None

    def __post_init__(self) -> None:
        checks.column_name("Category's name", self.name)
        if (self.vocabulary is None) == (self.buckets is None):
            raise ValueError(
                f"Category({self.name!r}) needs exactly one of vocabulary= and buckets=. Fit a vocabulary "
                f"with vocabulary(source, {self.name!r}), or hash into a number of buckets."
            )
        ordered = isinstance(self.vocabulary, Sequence) or hasattr(self.vocabulary, "__array__")
        if self.vocabulary is not None and (not ordered or isinstance(self.vocabulary, str | bytes)):
            raise TypeError(
                f"The vocabulary of {self.name!r} must be a list or array, whose order gives the codes; got "
                f"a {type(self.vocabulary).__name__}."
            )
        checks.assign(self, buckets=checks.optional_integer("buckets", self.buckets, 1))
        checks.assign(self, vocabulary=_immutable(self.vocabulary))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Category) or (self.name, self.buckets) != (other.name, other.buckets):
            return False
        return _as_list(self.vocabulary) == _as_list(other.vocabulary)

    def whole_columns(self) -> Sequence[str]:
        return [self.name]

    def bind(self, scan: Scan) -> Feature:
        codes = self.bind_codes(scan)
        return RaggedFeature(codes) if arrow_types.is_list(scan.type_of(self.name)) else DenseFeature((codes,), ())

    def bind_codes(self, scan: Scan) -> Numbers:
        name, type = self.name, scan.type_of(self.name)
        projection = Projection(name) if arrow_types.is_spark_vector(type) else as_numbers(name, type, "int64")
        if self.buckets and name in scan.numbers_in_text:  # A vocabulary of the other type is an error.
            callers.warn(
                f"Column {name!r} is hashed as text, but {scan.numbers_in_text[name]}. In a file with only such values "
                f'they would not be text, and would get other codes. Pass types={{{name!r}: "string"}} to each Csv '
                "that has this column."
            )
        stored_items = (arrow_types.item_type(arrow_types.plain(stored)) for _, stored in scan.stored_types(name))
        if all(map(pa.types.is_null, stored_items)):  # Such a column has no type for a vocabulary to match.
            coding = Coding(name, pa.int64(), None, 1)
        else:
            coding = Coding(name, arrow_types.item_type(projection.result_type(type)), self.vocabulary, self.buckets)
        return Numbers(projection, pa.int64(), ("int64",), coding=coding)


def _immutable(items: Any) -> Any:
    if isinstance(items, MutableSequence):
        return tuple(items)
    if items is None or isinstance(items, Sequence | pa.Array | pa.ChunkedArray):
        return items
    copy = np.asarray(items).copy()
    copy.flags.writeable = False
    return copy


def _as_list(items: Any) -> list[Any]:
    if isinstance(items, pa.Array | pa.ChunkedArray):
        return list(items.to_pylist())
    return list(() if items is None else items)
