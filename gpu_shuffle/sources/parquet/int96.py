"""Spark's INT96 timestamps that pyarrow misreads even as microseconds."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_DAY = 86_400_000_000
_JULIAN_EPOCH = 2_440_588 * _DAY
# What reading a negative day, and negative nanoseconds, as unsigned adds to the microseconds.
_DAY_ERROR, _NANOSECONDS_ERROR = 2**32 * _DAY % 2**64, 2**64 // 1000


def repaired(times: pa.Array) -> pa.Array:
    """After the year 287,000, which serves as "never", Spark's sum wraps and it writes negative numbers.

    pyarrow reads those as times before Julian day 0, which no INT96 can otherwise give.
    """
    ticks = times.view(pa.int64())
    if (pc.min(ticks).as_py() or 0) >= -_JULIAN_EPOCH:
        return times
    read = ticks.fill_null(0).to_numpy()
    days_mended = read - _DAY_ERROR
    at_midnight = (days_mended + _JULIAN_EPOCH) % _DAY == 0
    mended = np.where(at_midnight, days_mended, days_mended - _NANOSECONDS_ERROR)
    return pa.array(np.where(read < -_JULIAN_EPOCH, mended, read), mask=np.asarray(times.is_null())).view(times.type)
