"""Dictionary encoding, by Arrow's hash table."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpu_shuffle.rows import Vector, to_arrow


def dictionary_encode(items: Vector, type: pa.DataType) -> tuple[NDArray[np.int32], pa.Array]:
    bits = pa.from_numpy_dtype(np.dtype(f"u{type.byte_width}")) if pa.types.is_floating(type) else type
    encoded = to_arrow(items, bits).dictionary_encode()
    codes, dictionary = encoded.indices, encoded.dictionary.view(type)
    if codes.null_count:
        codes, dictionary = codes.fill_null(len(dictionary)), pa.concat_arrays([dictionary, pa.nulls(1, type)])
    return codes.to_numpy(), dictionary
