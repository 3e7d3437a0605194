"""A shard on its worker, and the epochs that are dealt from it."""

import threading
import time
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.common.threads import Pool, Stop
from gpu_shuffle.engines.cluster import messages
from gpu_shuffle.engines.cluster.messages import Lease
from gpu_shuffle.engines.cluster.parts import SourceRows
from gpu_shuffle.engines.cluster.worker.deals import Dealt, ShardEpoch, StoredRows
from gpu_shuffle.rows import Array

_SERVING_THREADS = 2
_LEASE_SECONDS = 900.0  # A loader that was silent for so long may have died. If not, its epoch is dealt again.


class _Dealing(NamedTuple):
    dealt: Future[Dealt]
    stop: Stop


class Shard:
    """Any thread may use it. Only `close` waits."""

    def __init__(self, stored: StoredRows, rows: SourceRows) -> None:
        self.stored, self._rows = stored, rows
        self._stop, self._lock = Stop(), threading.RLock()
        self._dealer, self._servers = Pool("deal", 1, self._stop), Pool("serve", _SERVING_THREADS, self._stop)
        self._leases: dict[str, tuple[Lease, float]] = {}
        self._epochs: dict[str, _Dealing] = {}
        self._waiting: dict[str, messages.EpochTerms] = {}
        """Epochs that are announced, and not yet begun."""

    @property
    def num_epochs(self) -> int:
        return len(self._epochs)

    def renew(self, lease: Lease) -> None:
        with self._lock:
            now, known = time.monotonic(), self._leases.get(lease.loader)
            latest = known[0] if known and known[0].serial > lease.serial else lease
            self._leases[lease.loader] = latest, now
            if known and known[0].epochs == latest.epochs:
                return
            self._leases = {name: one for name, one in self._leases.items() if now - one[1] < _LEASE_SECONDS}
            wanted = {name for one, _ in self._leases.values() for name in one.epochs}
            self._waiting = {name: terms for name, terms in self._waiting.items() if name in wanted}
            for name in self._epochs.keys() - wanted:
                self._epochs[name].stop.set()
                self._dealer.submit(list.clear, [self._epochs.pop(name)])  # Closing a large file takes a while.
            self._begin_ready()

    def announce(self, request: messages.Deal) -> bool:
        """Have the epoch dealt, once for all ranks. False if it needs terms that the request lacks."""
        with self._lock:
            self.renew(request.lease)
            if request.epoch not in self._leases[request.lease.loader][0].epochs:
                raise CancelledError
            if request.terms and request.epoch not in self._epochs and request.epoch not in self._waiting:
                self._waiting[request.epoch] = request.terms
                self._begin_ready()
            return request.epoch in self._epochs or request.epoch in self._waiting

    def deal_now(self, request: messages.Deal) -> Future[Dealt] | None:
        with self._lock:
            if not self.announce(request):
                return None
            if request.epoch in self._waiting:
                self._begin(request.epoch)
            return self._epochs[request.epoch].dealt

    def take(self, dealt: Dealt, rank: int, bucket: int, to_device: bool) -> Future[tuple[Array, ...]]:
        return self._servers.submit(partial(dealt.take, rank, bucket, to_device=to_device))

    def lengths(self, index: int) -> Future[NDArray[np.int64]]:
        return self._servers.submit(self.stored.lengths, index)

    def close(self) -> None:
        self._stop.set()
        self._dealer.close()
        self._servers.close()
        self._epochs = {}
        self.stored.close()

    def _begin_ready(self) -> None:
        """An epoch waits for the job's other ranks to announce it, and so takes the room of the one they leave."""
        leases = [set(lease.epochs) for lease, _ in self._leases.values()] if self._waiting else []
        for name in list(self._waiting):
            beside = set[str]().union(*(epochs for epochs in leases if name in epochs))
            if all(name in epochs or beside.isdisjoint(epochs) for epochs in leases):
                self._begin(name)

    def _begin(self, name: str) -> None:
        stop = Stop(self._stop)
        self._epochs[name] = _Dealing(self._dealer.submit(self._deal, self._waiting.pop(name), stop), stop)

    def _deal(self, terms: messages.EpochTerms, stop: Stop) -> Dealt:
        stop.check()
        return self.stored.deal(ShardEpoch(terms, self._rows), stop)
