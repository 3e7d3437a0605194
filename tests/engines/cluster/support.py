"""Real clusters of worker processes on loopback, and ways to watch them."""

import gc
import os
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from unittest.mock import patch

import distributed
import numpy as np
from distributed.comm import tcp

from gpu_shuffle.engines.cluster.messages import PLUGIN, Deal, Excerpt
from gpu_shuffle.engines.cluster.worker.plugin import ShardPlugin
from gpu_shuffle.engines.cluster.worker.shard import Shard
from gpu_shuffle.sources.parquet.row_groups import RowGroup

PATIENCE = 90
"""Seconds. Only a failing test waits this long."""

LOOPBACK = {
    "host": "127.0.0.1",
    "scheduler_port": 0,
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
}

_decoded, _requests, _patches = Counter(), Counter(), []


@contextmanager
def local_cluster(workers, memory_limit=None):
    with (
        patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"),  # This also undoes what nannies set.
        connected(
            distributed.LocalCluster(n_workers=workers, threads_per_worker=1, memory_limit=memory_limit, **LOOPBACK)
        ) as client,
    ):
        yield client


@contextmanager
def connected(cluster):
    """A client that is not the default one, so that other tests' frames stay local. It closes the cluster."""
    with cluster, closing(distributed.Client(cluster.scheduler_address, set_as_default=False)) as client:
        client.local = cluster
        client.wait_for_workers(len(cluster.workers), timeout=PATIENCE)
        yield client


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)


def held(client):
    """For each worker, the bytes of each result that it holds."""
    return client.run(lambda dask_worker: {key: dask_worker.state.tasks[key].nbytes for key in list(dask_worker.data)})


def shards_of(dask_worker):
    return list(dask_worker.plugins[PLUGIN].shards.values()) if PLUGIN in dask_worker.plugins else []


def on_shards(client, function):
    """For each worker, `function` of each shard that it holds."""
    return list(client.run(lambda dask_worker: list(map(function, shards_of(dask_worker)))).values())


def shard_bytes(client):
    return list(map(sum, on_shards(client, lambda shard: shard.stored.summary.nbytes)))


def kept(client):
    """Where the workers keep their shards."""
    return {storage for own in on_shards(client, lambda shard: shard.stored.summary.kept) for storage in own}


def _leftovers(dask_worker):
    threads = [one.name for one in threading.enumerate() if one.name in ("gpu_shuffle-deal", "gpu_shuffle-serve")]
    return [*dask_worker.data, *dask_worker.state.tasks, *map(str, shards_of(dask_worker)), *threads]


def wait_until_empty(client):
    gc.collect()  # A test's own frames, splits and exceptions may hold results.
    wait_until(lambda: not client.local.scheduler.tasks and not any(client.run(_leftovers).values()))


@contextmanager
def patched(client, target, value):
    """`unittest.mock.patch` in the workers."""
    client.run(_patch, target, value)
    try:
        yield
    finally:
        client.run(_unpatch)


def _patch(target, value):
    _patches.append(patch(target, value))
    _patches[-1].start()


def _unpatch():
    if _patches:  # A worker that has taken a dead one's place has none.
        _patches.pop().stop()


def with_room(client, *, on_host=None, on_gpu=None):
    """Workers that have only so many bytes for each shard."""
    name, nbytes = ("_host_room", on_host) if on_gpu is None else ("_gpu_room", on_gpu)
    return patched(client, f"gpu_shuffle.engines.cluster.worker.loading.{name}", lambda *_: nbytes)


@contextmanager
def counting_requests(client):
    """Gives a function that returns how many of each kind the workers have had, and how many epochs they have dealt."""
    answer, deal = f"{ShardPlugin.__module__}.ShardPlugin._answer", f"{Shard.__module__}.Shard._deal"
    client.run(_forget_requests)
    with patched(client, answer, _counted_answer), patched(client, deal, _counted_deal):
        yield lambda: sum(map(Counter, client.run(_requests_so_far).values()), Counter())


def _counted_answer(self, request, local, answer=ShardPlugin._answer):
    _requests[type(request).__name__] += 1
    _requests["excerpts"] += isinstance(request, Deal) and isinstance(request.terms and request.terms.plan, Excerpt)
    return answer(self, request, local)


def _counted_deal(self, *arguments, deal=Shard._deal):
    _requests["dealt"] += 1
    return deal(self, *arguments)


def _forget_requests():
    _requests.clear()


def _requests_so_far():
    return dict(_requests)


@contextmanager
def counting_decodes(client):
    """Gives a function that returns how often the workers have decoded each row group."""
    client.run(_count_decodes)
    try:
        yield lambda: sum(map(Counter, client.run(_decodes).values()), Counter())
    finally:
        client.run(_stop_counting)


def _count_decodes():
    def read(self, *arguments, read=RowGroup.read_stored):
        _decoded[f"{self.where} {self.index}"] += 1
        return read(self, *arguments)

    _decoded.clear()
    RowGroup.uncounted, RowGroup.read_stored = RowGroup.read_stored, read


def _decodes():
    return dict(_decoded)


def _stop_counting():
    RowGroup.read_stored = RowGroup.uncounted


@contextmanager
def counting_traffic(client):
    """Gives the bytes that the scheduler, and the rest of this process, receive through Dask."""
    received, from_frames = Counter(), tcp.from_frames
    scheduler_thread = client.run_on_scheduler(threading.get_ident)

    async def counted(frames, *arguments, **options):
        receiver = "scheduler" if threading.get_ident() == scheduler_thread else "client"
        received[receiver] += sum(memoryview(frame).nbytes for frame in frames)
        return await from_frames(frames, *arguments, **options)

    with patch.object(tcp, "from_frames", counted):
        yield received


def wide_table(rows):
    """Rows of 264 bytes that neither pack nor compress."""
    rng = np.random.default_rng(0)
    return {"key": np.arange(rows), **{f"x{i}": rng.random(rows) for i in range(32)}}
