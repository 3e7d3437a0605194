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

from gpu_shuffle.sources.parquet.row_groups import RowGroup

PATIENCE = 90
"""Seconds. Only a failing test waits this long."""

LOOPBACK = {
    "host": "127.0.0.1",
    "scheduler_port": 0,
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
}

_decoded = Counter()


@contextmanager
def local_cluster(workers):
    with (
        patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"),  # This also undoes what nannies set.
        connected(
            distributed.LocalCluster(n_workers=workers, threads_per_worker=1, memory_limit=None, **LOOPBACK)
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


def shards(client):
    """For each worker, the bytes of the shards that it holds."""
    return [
        sum(size for key, size in sizes.items() if str(key).startswith("gpu_shuffle_shard"))
        for sizes in held(client).values()
    ]


def wait_until_empty(client):
    gc.collect()  # A test's own frames, splits and exceptions may hold results.
    wait_until(lambda: not client.local.scheduler.tasks and not any(held(client).values()))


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
