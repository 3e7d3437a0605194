"""The folders that `cache_dir` and `spill_dir` name."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def make_folder(setting: str, given: object, mode: int = 0o777) -> Path:
    if not isinstance(given, str | os.PathLike) or "://" in str(given):
        raise TypeError(f"{setting} must be the path of a local folder, not a URL or another object.")
    folder = Path(given).expanduser().absolute()
    with writing_to(folder, setting):
        folder.mkdir(mode, parents=True, exist_ok=True)
    return folder


@contextmanager
def writing_to(folder: Path, setting: str) -> Iterator[None]:
    """Within it, a failure of the system names the setting to change."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = f"{'Free some space, or point' if full else 'Point'} {setting} at a writable disk with room"
        raise OSError(error.errno, f"{error.strerror}: could not write to {folder}. {remedy}") from None
