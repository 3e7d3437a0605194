"""Vectors as pandas DataFrames."""

import importlib
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from gpu_shuffle.rows import Vector, to_arrow


def to_frame(columns: Mapping[str, Vector], schema: pa.Schema, categories: Mapping[str, Any]) -> Any:
    frame = _pandas().DataFrame({field.name: _column(columns[field.name], field) for field in schema}, copy=False)
    for name, dtype in categories.items():
        frame[name] = _pandas().Categorical.from_codes(frame[name].fillna(-1).to_numpy("int32"), dtype=dtype)
    return frame


def category_type(categories: pa.Array, ordered: bool) -> Any:
    return _pandas().CategoricalDtype(categories.to_pandas(), ordered)


def _column(vector: Vector, field: pa.Field) -> Any:
    type, arrays = field.type, _pandas().arrays
    whole = pa.types.is_integer(type) or pa.types.is_boolean(type)
    if not field.nullable and (whole or pa.types.is_floating(type)):
        return vector.values
    if whole and vector.valid is not None:
        # pandas would make these floats or objects, and lose the low bits of large ids.
        return (arrays.BooleanArray if pa.types.is_boolean(type) else arrays.IntegerArray)(vector.values, ~vector.valid)
    # Copied, because what Arrow hands over can be read-only.
    return to_arrow(vector, type).to_pandas(integer_object_nulls=True).copy()


def _pandas() -> Any:
    return importlib.import_module("pandas")  # Slow to import, and only ShufflingDataset needs it.
