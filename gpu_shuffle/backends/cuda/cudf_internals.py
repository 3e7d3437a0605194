"""Every private name of cuDF that is used.

Its public constructors cannot attach a time zone, a decimal's precision or categories to a column without
passing over its values. These can, and dask-cudf uses them too. Without them, frames go through the host.
"""

from collections.abc import Mapping
from typing import Any

import cudf
import pyarrow as pa
import pylibcudf as plc

try:
    from cudf.core.column import ColumnBase
    from cudf.utils.dtypes import cudf_dtype_from_pa_type, dtype_to_pylibcudf_type

    _USED = (cudf.DataFrame, "_from_data"), (ColumnBase, "create"), (cudf.CategoricalDtype, "_codes_dtype")
    AVAILABLE = all(hasattr(owner, name) for owner, name in _USED)
except ImportError:
    AVAILABLE = False


def column_of(column: plc.Column, type: pa.DataType | cudf.CategoricalDtype) -> Any:
    return ColumnBase.create(column, cudf_dtype_from_pa_type(type) if isinstance(type, pa.DataType) else type)


def frame_of(columns: Mapping[str, Any]) -> Any:
    return cudf.DataFrame._from_data(dict(columns))


def held_as(type: pa.DataType) -> plc.DataType:
    held: plc.DataType = dtype_to_pylibcudf_type(cudf_dtype_from_pa_type(type))
    return held


def code_type(categories: cudf.CategoricalDtype) -> pa.DataType:
    return pa.from_numpy_dtype(categories._codes_dtype)
