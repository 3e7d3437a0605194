"""The side of `launch` that starts the ranks, waits for them and stops them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

from dask.task_spec import Task, TaskRef

from gpu_shuffle.common.threads import NEVER
from gpu_shuffle.engines.cluster.client import (
    ClusterClient,
    check_client,
    neighbours,
    pickled,
    releasing,
    unique_key,
)
from gpu_shuffle.engines.cluster.launch import rank
from gpu_shuffle.engines.cluster.launch.rank import RankInfo, WorkerInfo
from gpu_shuffle.engines.cluster.messages import LostError

log = logging.getLogger(__name__)

_DEATH_NOTICE_SECONDS = 1.0  # A dead rank's peers can fail before the scheduler has missed it.


def run_ranks(client: Any, fn: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
    check_client(client)
    name, program = unique_key("launch"), pickled((fn, args))
    with closing(ClusterClient(client)) as cluster:
        workers = cluster.await_workers(NEVER)
        try:
            return _run(cluster, name, program, workers)
        except Exception as error:
            if not isinstance(error, ConnectionError):
                NEVER.wait(_DEATH_NOTICE_SECONDS)
                _check_ranks_alive(cluster, workers, error)
            raise
        finally:
            with suppress(ConnectionError):  # Workers close when they lose their scheduler.
                _stop(cluster, name, workers)


def assign_ranks(workers: Sequence[str], infos: Sequence[WorkerInfo]) -> list[RankInfo]:
    if len({one.process for one in infos}) < len(workers):
        raise ValueError(
            "launch needs a process for each worker, but these workers share one. Start the cluster with "
            "processes=True."
        )
    gpus = {one.gpu for one in infos}
    own_gpus = None not in gpus and len(gpus) == len(workers)
    ranks = []
    for number, worker in enumerate(workers):
        local = neighbours(worker, workers)
        ranks.append(RankInfo(number, len(workers), local.index(worker), len(local), own_gpus, *infos[0].store_address))
    return ranks


def _run(cluster: ClusterClient, name: str, program: bytes, workers: Sequence[str]) -> list[Any]:
    tasks = [Task(unique_key("register"), rank.register, name, worker == workers[0]) for worker in workers]
    ranks = assign_ranks(workers, cluster.run(list(zip(tasks, workers, strict=True)), NEVER))
    with releasing([cluster.ship(name, program)]):
        running = [Task(unique_key("rank"), rank.run, name, info, TaskRef(name)) for info in ranks]
        return cluster.run(list(zip(running, workers, strict=True)), NEVER)


def _check_ranks_alive(cluster: ClusterClient, workers: Sequence[str], error: Exception) -> None:
    live = cluster.workers(NEVER)
    for number, worker in enumerate(workers):
        if worker not in live:
            raise RuntimeError(
                f"Rank {number} was lost: its worker, {worker}, died or left the cluster. Its log says why; "
                "running out of memory is a common cause. Launch again, and resume from a checkpoint."
            ) from (None if isinstance(error, LostError) else error)


def _stop(cluster: ClusterClient, name: str, workers: Sequence[str]) -> None:
    """Stop any rank that still runs, and restart the workers of those that will not stop."""
    for _ in workers:  # Each try that fails has lost a worker.
        live = sorted(set(workers) & set(cluster.workers(NEVER)))
        with suppress(LostError):
            if live:
                _stop_live(cluster, name, live)
            return


def _stop_live(cluster: ClusterClient, name: str, workers: list[str]) -> None:
    stopped = cluster.call(lambda: cluster.client.run(rank.stop, name, workers=workers), workers, NEVER)
    if stuck := [worker for worker in workers if not stopped[worker]]:
        log.warning("Restarting %s, where a rank did not stop in %g s.", ", ".join(stuck), rank.GRACE_SECONDS)
        try:
            cluster.call(lambda: cluster.client.restart_workers(stuck), (), NEVER)
        except (ValueError, LostError) as error:  # A worker with no nanny, say. The rank's own error matters more.
            log.error("Could not restart %s, so stop them by hand: %s", ", ".join(stuck), error)
