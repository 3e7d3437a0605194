"""A loader's data, device and engine. Background threads hold this, never the loader itself."""

import contextlib
import logging
import os
import threading
from collections.abc import Hashable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpu_shuffle.backends.choice import Device
from gpu_shuffle.columns.features import ListFeature
from gpu_shuffle.columns.recipe import Recipe
from gpu_shuffle.common import checks, ranks
from gpu_shuffle.engines.base import Engine, Job, Session, Usage
from gpu_shuffle.engines.choice import choose_engine
from gpu_shuffle.engines.device_decoding import device_columns
from gpu_shuffle.sources.scan import Scan

log = logging.getLogger(__name__)


class Runtime:
    """It is also the `Rows` that an order learns from."""

    def __init__(
        self, scan: Scan, recipe: Recipe, device: Device, engine: Engine | None, cache_dir: Path | None = None
    ) -> None:
        if engine is not None and not isinstance(engine, Engine):
            raise TypeError(f"engine must be None, Resident(), Buckets(...) or Cluster(...), got {engine!r}.")
        self.scan, self.recipe, self.device = scan, recipe, device
        self._engine, self._cache_dir = engine, cache_dir
        self._reducers: tuple[int | None, int | None] = (None, None)
        self._session: Session | None = None
        self._choice = ""
        self._closed = False
        self._pid: int | None = None
        self._lock = threading.RLock()

    @property
    def started(self) -> bool:
        return self._session is not None

    @property
    def device_name(self) -> str:
        return self._session.job.backend.device if self._session else self.device.name

    def set_reducers(self, num_reducers: int | None, max_concurrent_epochs: int | None) -> None:
        """Settings for whichever engine runs."""
        if self._engine is None:
            self._reducers = num_reducers, max_concurrent_epochs
        else:
            self._engine = self._engine.with_reducers(num_reducers, max_concurrent_epochs)

    def check_usable(self) -> None:
        if self._pid not in (None, os.getpid()):
            raise RuntimeError(
                "This loader was started in another process, and its threads did not survive the fork. Make "
                "the loader in the process that uses it; in a DataLoader, pass num_workers=0."
            )
        if self._closed:
            raise RuntimeError("The loader is closed. Make a new one; load_state_dict can resume it.")

    def session(self) -> Session:
        """The session, started."""
        self.check_usable()
        with self._lock:
            if self._session is None:
                self._session, self._choice = self._open()
                self._pid = os.getpid()
                log.info("Engine: %s", self._choice)
                self._session.start()
            return self._session

    def usage(self) -> Usage:
        return self._session.usage() if self._session else Usage()

    def explain(self) -> list[str]:
        session, choice = (self._session, self._choice) if self._session else self._open()
        scan, recipe, decoder = self.scan, self.recipe, session.job.backend.decoder
        on_host = [
            name
            for name in recipe.types
            if not all(
                name in device_columns(part, recipe, decoder) for part in scan.parts[:: 1 + len(scan.parts) // 64]
            )
        ]
        if session.job.backend.device == "cpu":
            decoding = "pyarrow decodes on the host."
        elif on_host:
            rest = "" if len(on_host) == len(recipe.types) else " cuDF decodes the rest on the GPU."
            decoding = f"pyarrow decodes {', '.join(on_host)} on the host, to be copied up once.{rest}"
        else:
            decoding = "cuDF decodes every column on the GPU."
        return [
            f"Source: {scan.num_rows:,} rows in {len(scan.parts):,} parts of {scan.description}.",
            f"Device: {session.job.backend.device}, because {self.device.reason}. {decoding}",
            f"Rows: about {checks.readable_bytes(recipe.row_bytes)} each when packed.",
            " ".join([f"Engine: {choice}", *session.explain()]),
        ]

    def close(self) -> None:
        self._closed = True
        if self._session is not None and self._pid == os.getpid():
            self._session.close()
            self._session.job.backend.trim()

    def _open(self) -> tuple[Session, str]:
        first_rank = True
        with contextlib.suppress(ValueError):  # The ranks may not be known yet, and loading needs none.
            first_rank = ranks.find(None, None).rank == 0
        job = Job(self.scan, self.recipe, self.device.open(ranks.local_size()), self._cache_dir, first_rank)
        engine, reason = (self._engine, "it was asked for") if self._engine else choose_engine(job)
        return engine.with_reducers(*self._reducers).open(job), f"{type(engine).__name__}, because {reason}."

    # What an order may learn

    @property
    def num_rows(self) -> int:
        return self.scan.num_rows

    def type_of(self, column: str) -> pa.DataType:
        return self.scan.type_of(column)

    def read(self, column: str) -> Iterator[pa.Array]:
        for piece in self.scan.read(column):
            self.check_usable()
            yield piece

    def padding(self, key: Hashable) -> int:
        member = self.recipe.members.get(key)
        if member is None or not isinstance(member.feature, ListFeature):
            lists = [str(key) for key, m in self.recipe.members.items() if isinstance(m.feature, ListFeature)]
            remedy = checks.suggestion(str(key), lists) if lists else "Add one to columns=."
            raise ValueError(f"{key!r} is not the key of a Padded or Ragged column. {remedy}")
        return member.feature.padding.multiple_of if member.feature.padding else 1

    def lengths(self, key: Hashable) -> NDArray[np.int64]:
        return self.session().lengths(self.recipe.members[key].lists.start)
