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
    level = 1
    for frame in frames():
        if not any(part in frame.f_code.co_filename for part in _NOT_THE_USER):
            break
        level += 1
    warnings.warn(message, stacklevel=level)


def call_site() -> str:
    """A hash of the stack that is the same in every process which came here by the same lines."""
    return digest([(frame.f_code.co_qualname, frame.f_lineno) for frame in frames()])
