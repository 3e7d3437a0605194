"""Passes over some columns, on the workers."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import distributed
import pyarrow as pa

from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common import arrow_types
from gpu_shuffle.common.digests import digest_bytes
from gpu_shuffle.common.threads import NEVER, Stop
from gpu_shuffle.engines.cluster.client import ClusterClient, patience, pickled
from gpu_shuffle.engines.cluster.spread import Job, Placed, Spread
from gpu_shuffle.engines.cluster.worker.tasks import PartFunction, PartTask
from gpu_shuffle.sources.fragments import ROW, Fragment
from gpu_shuffle.sources.frames.dask_frames import DaskSlice
from gpu_shuffle.sources.frames.in_memory import TableSlice
from gpu_shuffle.sources.scan import Scan

log = logging.getLogger(__name__)

T = TypeVar("T")


def read_on_workers(cluster: ClusterClient, scan: Scan, column: str, stop: Stop) -> Scan:
    """The same rows with that column in memory. Ranks that ask at the same time share the decoding."""
    if column == ROW or _is_in_this_process(scan):
        return scan
    fragments: list[Fragment] = list(scan.fragments)
    for placed in _run(cluster, scan, [column], "column", partial(_read, column, scan.type_of(column)), stop):
        for index, pieces in zip(placed.part.fragments, placed.result, strict=True):
            fragments[index] = TableSlice(pa.table({column: pa.chunked_array(pieces)}), fragments[index].where)
    return replace(scan, fragments=fragments)


def try_on_workers(
    client: Any, scan: Scan, columns: Sequence[str], function: Callable[[Scan, Backend | None], T]
) -> list[T]:
    """`function` of each part of the scan and its worker's GPU. Empty if this process had better read the rows itself.

    The client is only the default one, whose workers may be there for something else.
    """
    if _is_in_this_process(scan) or client.asynchronous or _holds_a_workers_thread():
        return []
    try:
        with closing(ClusterClient(client)) as cluster:
            if not cluster.workers(NEVER):
                return []
            parts = _run(cluster, scan, columns, "count", partial(_with_gpu, function), NEVER, patience())
            return [placed.result for placed in parts]
    except ValueError:  # The rows are at fault.
        raise
    except Exception as error:  # The workers may be busy, lack the files, or have another release.
        log.warning("Reading %s here, because Dask's workers could not: %s", scan.description, repr(error))
        return []


def _run(
    cluster: ClusterClient,
    scan: Scan,
    columns: Sequence[str],
    kind: str,
    function: PartFunction,
    stop: Stop,
    seconds: float = math.inf,
) -> list[Placed]:
    data = pickled(function)
    job = Job(kind, digest_bytes(data), data, {name: scan.type_of(name) for name in columns}, start_seconds=seconds)
    spread = Spread(cluster, scan, job, stop)
    try:
        return spread.finished()
    finally:
        spread.release()


def _is_in_this_process(scan: Scan) -> bool:
    return any(
        one.is_made_here or (one.key is None if isinstance(one, DaskSlice) else scan.identity is None)
        for one in scan.fragments
    )


def _holds_a_workers_thread() -> bool:
    """A task that waited for other tasks could wait for ever."""
    with suppress(ValueError, KeyError):
        worker = distributed.get_worker()
        return bool(worker.state.tasks[worker.get_current_task()].state == "executing")
    return False


def _read(column: str, type: pa.DataType, task: PartTask) -> list[list[pa.Array]]:
    found = []
    for fragment in task.scan.fragments:
        task.stop.check()
        found.append([_compact(piece[column]) for piece in fragment.read({column: type})])
    return found


def _compact(array: pa.Array) -> pa.Array:
    """Always a copy, since pickling a slice would send the whole buffers that it points into."""
    return array.dictionary_encode() if arrow_types.is_text(array.type) else pa.concat_arrays([array])


def _with_gpu(function: Callable[[Scan, Backend | None], T], task: PartTask) -> T:
    backend = task.open_backend(wants_gpu=True)
    return function(task.scan, None if backend.device == "cpu" else backend)
