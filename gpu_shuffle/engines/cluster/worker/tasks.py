"""The task that runs a job on one part of a scan."""

import pickle
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, TypeAlias

import distributed

from gpu_shuffle.backends.choice import Device, find_gpu_problem
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.cluster.messages import PLUGIN, WORKER_GPU, LostError
from gpu_shuffle.engines.cluster.parts import SourceRows
from gpu_shuffle.engines.cluster.worker.plugin import ShardPlugin
from gpu_shuffle.sources.scan import Scan


@dataclass(frozen=True)
class PartTask:
    key: str
    scan: Scan
    rows: SourceRows
    plugin: ShardPlugin
    workers_on_host: int
    stop: Stop

    def open_backend(self, *, wants_gpu: bool) -> Backend:
        """One for this task alone, so that its memory returns to the device, not to a pool, when it is dropped."""
        on_gpu = wants_gpu and find_gpu_problem() is None
        return Device.choose(WORKER_GPU if on_gpu else "cpu").open(self.workers_on_host, serving=True)


PartFunction: TypeAlias = Callable[[PartTask], Any]


class _WhileWanted(Stop):
    """Dask cannot interrupt a task. It only marks one that nobody waits for."""

    def __init__(self, parent: Stop, state: Any) -> None:
        super().__init__(parent)
        self._state, self.has_stopped = state, False

    def check(self) -> None:
        super().check()
        if self._state.state in ("cancelled", "released", "forgotten"):
            self.has_stopped = True
            raise CancelledError


def run(function: bytes, workers_on_host: int) -> Any:
    # Loading has threads of its own, and the fragments of a Dask frame wait for tasks that need this one's place.
    distributed.secede()
    worker = distributed.get_worker()
    if (plugin := worker.plugins.get(PLUGIN)) is None:
        raise LostError(f"the worker {worker.address} was restarted")
    key = worker.get_current_task()
    stop = _WhileWanted(plugin.stop, worker.state.tasks[key])
    try:
        # The fragments are no argument: a task that ranks share must be the same for all of them.
        with plugin.supplies.awaited(key, stop) as part:
            scan, rows = pickle.loads(part.pop())
            return pickle.loads(function)(PartTask(key, scan, rows, plugin, workers_on_host, stop))
    except CancelledError as error:
        if stop.has_stopped:
            raise distributed.Reschedule from None  # Another loader may have asked for it meanwhile.
        raise LostError(f"what a task on {worker.address} needs is gone ({error})") from None
