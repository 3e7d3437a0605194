"""The side of `launch` that starts the ranks, waits for them and stops them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

from dask.task_spec import Task, TaskRef

from gpu_shuffle.common.threads import Stop
from gpu_shuffle.engines.cluster.link import Link, LostError, check_client, neighbours, pickled, releasing, unique_key
from gpu_shuffle.launching import rank
from gpu_shuffle.launching.rank import Enlisted, Seat

log = logging.getLogger(__name__)

_NEVER = Stop()
_DEATH_NOTICE_SECONDS = 1.0  # A dead rank's peers can fail before the scheduler has missed it.


def run_ranks(client: Any, fn: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
    check_client(client)
    name, program = unique_key("launch"), pickled((fn, args))
    with closing(Link(client)) as link:
        workers = link.await_workers(_NEVER)
        try:
            return _run(link, name, program, workers)
        except Exception as error:
            if not isinstance(error, ConnectionError):
                _NEVER.wait(_DEATH_NOTICE_SECONDS)
                _check_ranks_alive(link, workers, error)
            raise
        finally:
            with suppress(ConnectionError):  # Workers close when they lose their scheduler.
                _dismiss(link, name, workers)


def seat_workers(workers: Sequence[str], enlisted: Sequence[Enlisted]) -> list[Seat]:
    if len({one.process for one in enlisted}) < len(workers):
        raise ValueError(
            "launch needs a process for each worker, but these workers share one. Start the cluster with "
            "processes=True."
        )
    gpus = {one.gpu for one in enlisted}
    own_gpus = None not in gpus and len(gpus) == len(workers)
    seats = []
    for number, worker in enumerate(workers):
        local = neighbours(worker, workers)
        seats.append(Seat(number, len(workers), local.index(worker), len(local), own_gpus, *enlisted[0].meeting))
    return seats


def _run(link: Link, name: str, program: bytes, workers: Sequence[str]) -> list[Any]:
    enlisting = [(Task(unique_key("enlist"), rank.enlist, name, worker == workers[0]), worker) for worker in workers]
    seats = seat_workers(workers, link.run(enlisting, _NEVER))
    with releasing([link.ship(name, program)]):
        running = [Task(unique_key("rank"), rank.run, name, seat, TaskRef(name)) for seat in seats]
        return link.run(list(zip(running, workers, strict=True)), _NEVER)


def _check_ranks_alive(link: Link, workers: Sequence[str], error: Exception) -> None:
    live = link.workers(_NEVER)
    for number, worker in enumerate(workers):
        if worker not in live:
            raise RuntimeError(
                f"Rank {number} was lost: its worker, {worker}, died or left the cluster. Its log says why; "
                "running out of memory is a common cause. Launch again, and resume from a checkpoint."
            ) from (None if isinstance(error, LostError) else error)


def _dismiss(link: Link, name: str, workers: Sequence[str]) -> None:
    """Stop any rank that still runs, and restart the workers of those that will not stop."""
    for _ in workers:  # Each try that fails has lost a worker.
        live = sorted(set(workers) & set(link.workers(_NEVER)))
        with suppress(LostError):
            if live:
                _dismiss_live(link, name, live)
            return


def _dismiss_live(link: Link, name: str, workers: list[str]) -> None:
    stopped = link.call(lambda: link.client.run(rank.dismiss, name, workers=workers), workers, _NEVER)
    if stuck := [worker for worker in workers if not stopped[worker]]:
        log.warning("Restarting %s, where a rank did not stop in %g s.", ", ".join(stuck), rank.GRACE_SECONDS)
        try:
            link.call(lambda: link.client.restart_workers(stuck), (), _NEVER)
        except (ValueError, LostError) as error:  # A worker with no nanny, say. The rank's own error matters more.
            log.error("Could not restart %s, so stop them by hand: %s", ", ".join(stuck), error)
