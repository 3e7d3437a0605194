"""Row filters in pyarrow's list form, settled when the source opens so that its length is exact."""

import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpu_shuffle.common import host
from gpu_shuffle.common.digests import digest, digest_bytes
from gpu_shuffle.common.threads import ordered_map
from gpu_shuffle.sources import pruning
from gpu_shuffle.sources.pruning import Condition, Mask
from gpu_shuffle.sources.row_groups import RowGroup
from gpu_shuffle.sources.scan import Part, Scan, Types

_OPERATORS = ("=", "==", "!=", "<", "<=", ">", ">=", "in", "not in")
_FORM = 'filters must be a list of (column, operator, value), such as [("month", ">", 6)], or a list of such lists'


class _Filtered(NamedTuple):
    part: Part
    statistics_hold: bool


class Filters:
    def __init__(self, filters: object) -> None:
        if not isinstance(filters, list | tuple) or not filters:
            raise TypeError(f"{_FORM}, got {filters!r}.")
        self._alternatives: list[list[Condition]] = []
        for conditions in [filters] if _is_condition(filters[0]) else filters:
            if not isinstance(conditions, list | tuple) or not conditions or not all(map(_is_condition, conditions)):
                raise TypeError(f"{_FORM}, got {filters!r}.")
            self._alternatives.append([_checked(*condition) for condition in conditions])

    def apply(self, scan: Scan) -> Scan:
        """`scan` must be of whole row groups."""
        types = {c.column: scan.type_of(c.column) for conditions in self._alternatives for c in conditions}
        alternatives = [[_typed(c, types[c.column]) for c in conditions] for conditions in self._alternatives]
        try:
            parts = _Search(scan, types, alternatives).parts()
        except (pa.ArrowException, TypeError, OverflowError) as error:
            shown = ", ".join(f"{name} is {type}" for name, type in types.items())
            raise ValueError(
                f"The filters cannot be applied to {scan.description}, where {shown}: {error}. Compare each "
                "column with values of its own type."
            ) from None
        rows = [(part.first_row, None if part.selected is None else digest_bytes(part.selected)) for part in parts]
        return replace(
            scan,
            description=f"{scan.description} after its filters",
            parts=parts,
            identity=scan.identity and digest(scan.identity, "filtered", rows),
            filtered=True,
        )


class _Search:
    """Statistics are believed only if they hold in every row group read, and one is read from each writer."""

    def __init__(self, scan: Scan, types: Types, alternatives: list[list[Condition]]) -> None:
        self._parts, self._types, self._alternatives = scan.parts, types, alternatives
        self._expression = pq.filters_to_expression(alternatives)
        pa.schema(types).empty_table().filter(self._expression)  # It must make sense even if no row is read.

    def parts(self) -> list[Part]:
        groups, types = [cast(RowGroup, part.segment) for part in self._parts], self._types
        claims = {name: [part.statistics(name) for part in self._parts] for name in types}
        candidates = self._possible(lambda c: pruning.by_folders(groups, c))
        likely = self._possible(
            lambda c: pruning.by_folders(groups, c) & pruning.by_statistics(claims[c.column], c, types[c.column])
        )
        witnesses = {groups[index].parent.metadata.created_by: index for index in [*candidates, *likely]}
        found = self._read({*likely, *witnesses.values()})
        if not all(filtered.statistics_hold for filtered in found.values()):
            found |= self._read(set(candidates) - found.keys())
        return [found[index].part for index in sorted(found) if found[index].part.num_rows]

    def _possible(self, may_meet: Callable[[Condition], Mask]) -> list[int]:
        masks = [np.all([may_meet(c) for c in conditions], axis=0) for conditions in self._alternatives]
        return [int(index) for index in np.flatnonzero(np.any(masks, axis=0))]

    def _read(self, indices: set[int]) -> dict[int, _Filtered]:
        threads, ordered = host.cores(), sorted(indices)
        filtered = ordered_map(self._filter, ordered, threads=threads, ahead=threads, name="filter")
        return dict(zip(ordered, filtered, strict=True))

    def _filter(self, index: int) -> _Filtered:
        part, kept, hold = self._parts[index], [], True
        for piece in part.read(self._types):
            kept.append(pruning.meeting(pa.table(piece), self._expression))
            hold = hold and not any(pruning.contradicts(piece[name], part.statistics(name)) for name in piece)
        return _Filtered(part.keep(np.concatenate(kept)), hold)


def _typed(condition: Condition, type: pa.DataType) -> Condition:
    """Arrow cannot compare every decimal type with an int, and would compare it with a float inexactly."""

    def exact(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(exact, value))
        return Decimal(str(value)) if isinstance(value, numbers.Real) and math.isfinite(value) else value

    return condition._replace(value=exact(condition.value)) if pa.types.is_decimal(type) else condition


def _is_condition(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 3 and isinstance(item[0], str)


def _checked(column: str, operator: str, value: Any) -> Condition:
    if operator not in _OPERATORS:
        raise ValueError(f"The filter on {column!r} has the operator {operator!r}. Choose from {_OPERATORS}.")
    if operator in ("in", "not in"):
        if isinstance(value, str | bytes) or not isinstance(value, Iterable):
            raise TypeError(f"The filter {column!r} {operator} needs a list or set of values, got {value!r}.")
        value = list(value)
    elif value is None:
        raise ValueError(
            f"The filter {column!r} {operator} None would keep no row, since nulls compare with nothing. Use "
            f'({column!r}, "in", [None]) to keep nulls, or "not in" to drop them.'
        )
    return Condition(column, operator, value)
