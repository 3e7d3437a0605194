"""Seeing what a loader decodes, and what it leaves behind."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

from gpu_shuffle.sources.parquet.row_groups import RowGroup


@pytest.fixture
def decodes(monkeypatch):
    """The file and number of each row group that pyarrow has read."""
    calls, read = [], RowGroup.read_stored
    monkeypatch.setattr(
        RowGroup, "read_stored", lambda one, *more: calls.append((one.where, one.index)) or read(one, *more)
    )
    return calls


def open_files(prefix, process="self"):
    found = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with suppress(OSError):
            if os.readlink(link).startswith(str(prefix)):
                found.append(link)
    return found


def memory_files(process="self"):
    return open_files("/memfd:gpu_shuffle", process)
