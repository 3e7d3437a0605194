"""The hash of a plan's arrays."""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray


def digest_arrays(*arrays: NDArray[Any]) -> str:
    """For `Plan.digest`. Arrays with an entry for each row need a hash that runs at memory speed."""
    state = xxhash.xxh3_64()
    for array in arrays:
        state.update(len(array).to_bytes(8, "little"))
        state.update(np.ascontiguousarray(array).data)
    return state.hexdigest()
