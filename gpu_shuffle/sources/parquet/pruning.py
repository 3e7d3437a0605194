"""Which row groups a filter's condition may match, going by folder names and footer statistics."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from gpu_shuffle.sources.parquet.row_groups import RowGroup
from gpu_shuffle.sources.statistics import Statistics

Mask = NDArray[np.bool_]

_MAX_ALTERNATIVES = 100  # Values of an "in" that are each compared with the bounds.
_PLACE = "place in the table"
_types = pa.types


class Condition(NamedTuple):
    column: str
    operator: str
    value: Any


def meeting(table: pa.Table, expression: pc.Expression) -> Mask:
    """Which rows make `expression` true."""
    met = np.zeros(len(table), np.bool_)
    met[table.append_column(_PLACE, pa.array(np.arange(len(table)))).filter(expression)[_PLACE].to_numpy()] = True
    return met


def by_folders(groups: Sequence[RowGroup], condition: Condition) -> Mask:
    """This is certain, since a partition key has one value in a file."""
    keys = [group.parent.constants.get(condition.column) for group in groups]
    if any(key is None for key in keys):
        return np.ones(len(groups), np.bool_)
    return meeting(pa.table({condition.column: pa.array(keys)}), pq.filters_to_expression([condition]))


def by_statistics(claims: Sequence[Statistics], condition: Condition, type: pa.DataType) -> Mask:
    """Arrow compares the bounds, as it will the rows, so that the two cannot disagree on what "less" means."""
    try:
        possible = _overlap(condition, type)
        if possible is not None:
            return meeting(_bounds(claims, type), pc.field("low").is_null() | possible)
    except (pa.ArrowException, TypeError, OverflowError):  # Bounds that cannot be compared rule nothing out.
        pass
    return np.ones(len(claims), np.bool_)


def contradicts(values: pa.Array, claim: Statistics) -> bool:
    """Whether any of a row group's values lies outside its bounds."""
    if claim.low is None:
        return False
    try:
        low, high = (column[0] for column in _bounds([claim], values.type).columns)
        return bool(pc.any(pc.or_(pc.less(values, low), pc.greater(values, high))).as_py())
    except (pa.ArrowException, OverflowError):
        return True


def _overlap(condition: Condition, type: pa.DataType) -> pc.Expression | None:
    """What the bounds must meet if any row is to meet the condition."""
    low, high, value = pc.field("low"), pc.field("high"), condition.value
    exact = not _types.is_floating(type)  # Bounds leave out NaN, and "in" rounds its values to the column's type.
    match condition.operator:
        case "<" | "<=":
            return pq.filters_to_expression([("low", condition.operator, value)])
        case ">" | ">=":
            return pq.filters_to_expression([("high", condition.operator, value)])
        case "=" | "==":
            return (low <= value) & (high >= value)
        case "!=" if exact:
            return (low != value) | (high != value)
        case "in" if exact and 0 < len(value) <= _MAX_ALTERNATIVES and not pa.array(value).null_count:
            return reduce(operator.or_, [(low <= item) & (high >= item) for item in value])
    return None


def _bounds(claims: Sequence[Statistics], type: pa.DataType) -> pa.Table:
    if _types.is_timestamp(type):
        type = pa.timestamp("us", type.tz)
    elif _types.is_duration(type):
        type = pa.duration("us")
    elif _types.is_time(type):
        type = pa.time64("us")
    elif _types.is_floating(type):
        type = pa.float64()
    lows, highs, _ = zip(*claims, strict=True)
    return pa.table({"low": pa.array(lows, type), "high": pa.array(highs, type)})
