"""The tasks' CUDA side, with a simulated GPU in each worker process."""

import pickle
import warnings
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import gpu_shuffle as gs
from gpu_shuffle.common import ranks
from gpu_shuffle.engines.cluster import client, running, tasks
from gpu_shuffle.rows import Block, Slot
from gpu_shuffle.rows.layout import layout_of
from tests import simulation
from tests.engines.cluster import cases, support
from tests.support import data

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def _simulating():
    with support.local_cluster(2) as client:
        # As tasks, since this takes too long for a worker's event loop.
        client.gather([client.submit(simulation.install, workers=[w], pure=False) for w in client.nthreads()])
        yield client


@pytest.fixture
def gpu_client(_simulating):
    yield _simulating
    _simulating.run(raise_faults)
    support.wait_until_empty(_simulating)


def raise_faults():
    simulation.machine.raise_faults()


def shard_types(dask_worker):
    return [type(value[0]).__module__ for key, value in dask_worker.data.items() if key.startswith("gpu_shuffle_shard")]


def differing_on_the_gpu(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        differing = cases.differing(folder, device="cuda")
    return differing, sum("do not use UCX" in str(warning.message) for warning in caught)


def test_ranks_on_gpu_workers_equal_resident(gpu_client, tmp_path):
    assert gs.launch(gpu_client, differing_on_the_gpu, cases.write_sources(tmp_path)) == [([], 0)] * 2


@pytest.mark.parametrize("over_ucx", [False, True])
def test_an_outside_gpu_gets_device_arrays_only_where_the_transport_carries_them(
    gpu_client, machine, monkeypatch, tmp_path, over_ucx
):
    source, columns = data.write(tmp_path, data.mixed_table(500), files=4), data.mixed_columns()
    expected, arrived, unwrap = cases.epochs(source, gs.Resident(), 1, columns=columns), set(), tasks.unwrap
    monkeypatch.setattr(client.ClusterClient, "carries_device_memory", over_ucx)
    monkeypatch.setattr(running, "_warned_of_tcp", set())
    monkeypatch.setattr(tasks, "unwrap", lambda wrapped, backend: arrived.add(wrapped[-1]) or unwrap(wrapped, backend))
    with (
        gs.Loader(source, 32, columns=columns, engine=gs.Cluster(gpu_client, num_reducers=3), device="cuda") as loader,
        nullcontext() if over_ucx else pytest.warns(UserWarning, match="do not use UCX"),
    ):
        assert [data.exact(list(loader))] == expected
        assert list(gpu_client.run(shard_types).values()) == [["tests.simulation.arrays"]] * 2
    assert arrived == {"cuda:0" if over_ucx else "cpu"}


def arrivals_over_ucx(source):
    arrived, unwrap = [], tasks.unwrap
    with (
        patch.object(client.ClusterClient, "carries_device_memory", True),
        patch(
            "gpu_shuffle.engines.cluster.fetcher.tasks",
            SimpleNamespace(
                WORKER_GPU=tasks.WORKER_GPU,
                unwrap=lambda wrapped, backend: arrived.append(wrapped[-1]) or unwrap(wrapped, backend),
            ),
        ),
        gs.Loader(source, 32, engine=gs.Cluster(max_concurrent_epochs=1), device="cuda") as loader,
    ):
        list(loader)
        torch.distributed.barrier()
    return sorted(arrived)


def test_a_rank_gets_device_memory_only_from_its_own_worker(gpu_client, tmp_path):
    assert gs.launch(gpu_client, arrivals_over_ucx, data.keys(tmp_path, 500, files=2)) == [["cpu", "cuda:0"]] * 2


def test_serving_another_rank_never_waits_for_this_ranks_training(machine, monkeypatch, tmp_path):
    monkeypatch.setattr(ranks, "process_group", lambda: (None, 0, 2))
    tasks._backend.cache_clear()
    server = tasks._backend("cuda:0")
    with server.background():
        words = server.upload(np.arange(9, dtype=np.uint64).reshape(9, 1))
    shard = tasks.wrap(Block(layout_of((Slot("int64"),), (None,)), words), "cuda:0")
    with gs.Loader(data.keys(tmp_path, 20), 4, device="cuda", world_size=1) as trainers_own:
        batches = iter(trainers_own)
        next(batches)
        with machine.collective():
            list(batches)  # Its side stream now waits for the default one too.
            sent = pickle.dumps(tasks.take(shard, np.array([7, 2]), "cuda:0", False))
    assert pickle.loads(sent)[0].tolist() == [[7], [2]]


def test_cpu_workers_feed_a_gpu(client, machine, tmp_path):
    source, columns = data.write(tmp_path, data.mixed_table(500), files=4), data.mixed_columns()
    found = cases.epochs(source, gs.Cluster(client, num_reducers=3), columns=columns, device="cuda")
    assert found == cases.epochs(source, gs.Resident(), columns=columns)
    assert machine.counts["bytes_to_device"] > 0
