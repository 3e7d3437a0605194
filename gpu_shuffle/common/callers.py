"""Who is calling: for warnings that point at the user's line, and for guards."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from types import FrameType

from gpu_shuffle.common.digests import digest

_NOT_THE_USER = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
    os.path.join("torch", "utils", "data", ""),
)


def frames() -> Iterator[FrameType]:
    """The stack, from the function that iterates over it outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def warn(message: str) -> None:
    """A `UserWarning` at the nearest line outside this package."""
    files = [frame.f_code.co_filename for frame in frames()]
    outside = (level for level, file in enumerate(files, 1) if not any(part in file for part in _NOT_THE_USER))
    warnings.warn(message, stacklevel=next(outside, 2))


def call_site() -> str:
    """A hash of the stack that is the same in every process which came here by the same lines."""
    return digest([(frame.f_code.co_qualname, frame.f_lineno) for frame in frames()])
