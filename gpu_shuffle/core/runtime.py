"""A loader's data, device and engine. Background threads hold this, never the loader itself."""

import contextlib
import logging
import os
import threading
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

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
        if engine is not None:
            engine.check(cache_dir)
        self.scan, self.recipe, self.device = scan, recipe, device
        self._engine, self._cache_dir = engine, cache_dir
        self._reducers: tuple[int | None, int | None] = (None, None)
        self._session: Session | None = None
        self._choice = ""
        self._device_name: str | None = None
        self._spilled_earlier = 0
        self._closed = False
        self._pid: int | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.scan, self.recipe, self.device, self._engine, self._cache_dir
        return Runtime, arguments, {"_reducers": self._reducers, "_closed": self._closed}

    @property
    def running(self) -> bool:
        """Whether a session is at work in this process."""
        return self._session is not None and self._pid == os.getpid()

    @property
    def device_name(self) -> str:
        return self._device_name or self.device.name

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
            self.check_usable()  # Another thread may have closed it meanwhile.
            if self._session is not None:
                return self._session
            session, self._choice = self._open()
            self._session, self._pid, self._device_name = session, os.getpid(), session.job.backend.device
            log.info("Engine: %s", self._choice)
        with self._dropped_on_failure(session):
            session.start()
        return session

    def working(self) -> contextlib.AbstractContextManager[Session]:
        """The session, for the length of a pass. If it fails, the next pass gets a new one."""
        return self._dropped_on_failure(self.session())

    def usage(self) -> Usage:
        held, spilled = session.usage() if (session := self._session) else Usage()
        return Usage(held, self._spilled_earlier + spilled)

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
        if self._pid in (None, os.getpid()):  # A forked copy's lock may be held by a thread that is gone.
            with self._lock:
                session = self._session
            if session is not None:
                self._drop(session)

    @contextlib.contextmanager
    def _dropped_on_failure(self, session: Session) -> Iterator[Session]:
        try:
            yield session
        except Warning:
            raise
        except Exception:
            # It would keep the error, whose traceback holds the loader and all that was loaded so far.
            self._drop(session)
            raise

    def _drop(self, session: Session) -> None:
        session.close()  # Not under the lock, which the threads that it waits for may want.
        session.job.backend.trim()
        with self._lock:
            if self._session is session:
                self._session = None
                self._spilled_earlier += session.usage().spilled

    def _open(self) -> tuple[Session, str]:
        first_rank = True
        with contextlib.suppress(ranks.UnknownRanksError):  # Loading needs no rank.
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

    def padded_keys(self) -> list[Hashable]:
        members = self.recipe.members.items()
        return [key for key, member in members if isinstance(member.feature, ListFeature) and member.feature.padding]

    def lengths(self, key: Hashable) -> NDArray[np.int64]:
        return self.session().lengths(self.recipe.members[key].lists.start)
