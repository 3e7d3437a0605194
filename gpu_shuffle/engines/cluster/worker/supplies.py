"""Fragments on their way from a rank to the task that waits for them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.cluster.messages import Need

_STOP_CHECK_SECONDS = 0.05
_SUPPLIER_SECONDS = 5.0  # After this long the next rank is asked too, since the first may have gone.


@dataclass
class _Supply:
    data: list[bytes] = field(default_factory=list)
    arrived: threading.Event = field(default_factory=threading.Event)
    promised_until: float = 0.0


class Supplies:
    """Tasks wait on their own threads. All else runs on an event loop."""

    def __init__(self) -> None:
        self._by_key: dict[str, _Supply] = {}

    @property
    def keys(self) -> list[str]:
        """Of the tasks that are running."""
        return list(self._by_key)

    @contextmanager
    def awaited(self, key: str, stop: Stop) -> Iterator[list[bytes]]:
        """The data comes in a list, from which it can be moved."""
        supply = self._by_key[key] = _Supply()
        try:
            while not supply.arrived.wait(_STOP_CHECK_SECONDS):
                stop.check()
            yield supply.data
        finally:
            del self._by_key[key]

    def need(self, key: str, offered: bool) -> Need:
        if (supply := self._by_key.get(key)) is None:
            return Need.NOT_RUNNING
        if supply.arrived.is_set():
            return Need.SUPPLIED
        if time.monotonic() < supply.promised_until:
            return Need.PROMISED
        supply.promised_until = time.monotonic() + _SUPPLIER_SECONDS * offered
        return Need.WAITING

    def deliver(self, key: str, data: bytes) -> None:
        if (supply := self._by_key.get(key)) and not supply.arrived.is_set():
            supply.data.append(data)
            supply.arrived.set()
