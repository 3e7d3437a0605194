"""What a source keeps from one opening to the next."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """The latest thing that was made under a key. A pickled copy is empty."""

    def __init__(self) -> None:
        self._latest: tuple[object, T] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

    def get(self, key: str | None, cache_dir: Path | None, make: Callable[[], T]) -> T:
        """With no key nothing shows that the data is the same, so nothing is kept."""
        latest = self._latest
        if not (key and latest and latest[0] == (key, cache_dir)):
            latest = (key, cache_dir), make()
            self._latest = latest if key else None
        return latest[1]
