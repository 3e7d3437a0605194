"""Files behind fsspec."""

from collections.abc import Mapping
from typing import Any

from gpu_shuffle.sources.files import Storage


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def public(path: str) -> str:
    return path


def open_storage(url: str, options: Mapping[str, Any]) -> tuple[Storage, str]:
    raise ValueError("Only local files can be read.")
