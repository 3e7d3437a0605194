"""How `Weighted` draws without replacement: in the order of exponential variates divided by the weights.

That draws each row by its weight among those left (Efraimidis and Spirakis, 2006). The quotients are compared as
fixed-point logarithms, which are the same on every device.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.orders.indexes import slices
from gpu_shuffle.rows import Array

_FRACTION_BITS = 48  # Of a fixed-point logarithm.
_TABLE_BITS = 12
_EXPONENTIAL_OCTAVES = 54  # A fixed-point exponential variate lies from 1 to 2**54.


def race_sampler(backend: Backend, weights: Array) -> Callable[[int, int], Array]:
    """From a count, at most that of the positive weights, and a key to the rows drawn."""
    xp, logs, row_bits = backend.xp, backend.upload(log_table()), (len(weights) - 1).bit_length()
    least = min(float(xp.where(weights[part] > 0, weights[part], np.inf).min()) for part in slices(len(weights), xp))
    octaves = range(math.frexp(least)[1], math.frexp(float(weights.max()))[1] + 1)
    span = (len(octaves) + 1 + _EXPONENTIAL_OCTAVES) << _FRACTION_BITS
    drop = max(0, span.bit_length() + row_bits - 63)

    def draw(count: int, key: int) -> Array:
        pairs = backend.smallest(backend.race(weights, logs, octaves.stop, drop, row_bits, key), count)
        pairs &= (1 << row_bits) - 1
        return pairs

    return draw


@functools.cache
def log_table() -> NDArray[np.int64]:
    """log2 at even steps from 1 to 2, a bit at a time by squaring, since libm differs between machines."""
    steps, precision = 1 << _TABLE_BITS, 96
    values = np.arange(steps, 2 * steps).astype(object) << (precision - _TABLE_BITS)
    logs = np.zeros(steps, object)
    for _ in range(_FRACTION_BITS):
        values = values * values >> precision
        bit = values >> (precision + 1)
        values, logs = values >> bit, 2 * logs + bit
    return np.append(logs, 1 << _FRACTION_BITS).astype(np.int64)
