"""Row filters in pyarrow's list form, settled when the source opens so that its length is exact."""

import datetime
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpu_shuffle.common import host
from gpu_shuffle.common.digests import digest
from gpu_shuffle.common.threads import ordered_map
from gpu_shuffle.sources.scan import ROW, Part, Scan, Types

_OPERATORS = ("=", "==", "!=", "<", "<=", ">", ">=", "in", "not in")
_PLACE = "place in the piece"


class _Condition(NamedTuple):
    column: str
    operator: str
    value: Any

    def ruled_out(self, part: Part) -> bool:
        """Whether the part's least and greatest values show that no row meets it."""
        if self.column == ROW:
            return False
        low, high, _ = part.segment.statistics(self.column)
        values = self.value if self.operator in ("in", "not in") else [self.value]
        # Only where Python compares as Arrow does. NaN, as a bound or a value, rules nothing out.
        if not all(type(item) is type(low) for item in (high, *values)):
            return False
        if type(low) not in (int, float, str, bool, datetime.date):
            return False
        if self.operator in ("!=", "not in"):
            return self.operator == "!=" and not isinstance(low, float) and low == high == self.value
        if self.operator in ("=", "==", "in"):
            return not isinstance(low, float) and all(value < low or value > high for value in values)
        beyond = {"<": low >= self.value, "<=": low > self.value, ">": high <= self.value, ">=": high < self.value}
        return bool(beyond[self.operator])


class Filters:
    def __init__(self, filters: object) -> None:
        form = (
            'filters must be a list of (column, operator, value), such as [("month", ">", 6)], or a list of such lists'
        )
        if not isinstance(filters, list | tuple) or not filters:
            raise TypeError(f"{form}, got {filters!r}.")
        self._alternatives: list[list[_Condition]] = []
        for conditions in [filters] if _is_condition(filters[0]) else filters:
            if not isinstance(conditions, list | tuple) or not conditions or not all(map(_is_condition, conditions)):
                raise TypeError(f"{form}, got {filters!r}.")
            self._alternatives.append([_checked(*condition) for condition in conditions])

    def apply(self, scan: Scan) -> Scan:
        types = {c.column: scan.type_of(c.column) for conditions in self._alternatives for c in conditions}
        try:
            expression = pq.filters_to_expression(self._alternatives)
            pa.schema(types).empty_table().filter(expression)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            shown = ", ".join(f"{name} is {type}" for name, type in types.items())
            raise ValueError(
                f"The filters cannot be applied to {scan.description}, where {shown}: {error}. Compare each "
                "column with values of its own type."
            ) from None
        possible = [
            part
            for part in scan.parts
            if not all(any(c.ruled_out(part) for c in conditions) for conditions in self._alternatives)
        ]
        threads = host.cores()
        kept = ordered_map(
            lambda part: _filter(part, types, expression), possible, threads=threads, ahead=threads, name="filter"
        )
        return replace(
            scan,
            description=f"{scan.description} after its filters",
            parts=[part for part in kept if part.num_rows],
            identity=scan.identity and digest(scan.identity, self._alternatives),
        )


def _is_condition(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 3 and isinstance(item[0], str)


def _checked(column: str, operator: str, value: Any) -> _Condition:
    if operator not in _OPERATORS:
        raise ValueError(f"The filter on {column!r} has the operator {operator!r}. Choose from {_OPERATORS}.")
    if operator in ("in", "not in"):
        if isinstance(value, str | bytes) or not hasattr(value, "__iter__"):
            raise TypeError(f"The filter {column!r} {operator} needs a list or set of values, got {value!r}.")
        value = sorted(value.tolist() if isinstance(value, np.ndarray) else value, key=repr)
    return _Condition(column, operator, value)


def _filter(part: Part, types: Types, expression: Any) -> Part:
    kept, done = np.zeros(part.num_rows, np.bool_), 0
    for piece in part.read(types):
        count = len(next(iter(piece.values())))
        table = pa.table({**piece, _PLACE: np.arange(done, done + count)})
        kept[table.filter(expression)[_PLACE].to_numpy()] = True
        done += count
    return part.keep(kept)
