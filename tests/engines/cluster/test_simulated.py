"""The tasks' CUDA side, with a simulated GPU in each worker process."""

import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import gpu_shuffle as gs
from gpu_shuffle.backends.choice import Device
from gpu_shuffle.common import ranks
from gpu_shuffle.engines.cluster import client, running
from gpu_shuffle.engines.cluster.fetcher import Fetcher
from gpu_shuffle.engines.cluster.messages import IN_RAM, ON_DISKS, ON_GPUS
from gpu_shuffle.engines.cluster.worker import loading
from gpu_shuffle.engines.cluster.worker.tasks import PartTask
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


def forget_faults():
    simulation.machine.faults.clear()


def differing_on_the_gpu(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        differing = cases.differing(folder, device="cuda")
    return differing, sum("do not use UCX" in str(warning.message) for warning in caught)


def test_ranks_on_gpu_workers_equal_resident(gpu_client, tmp_path):
    assert gs.launch(gpu_client, differing_on_the_gpu, cases.write_sources(tmp_path)) == [([], 0)] * 2


@contextmanager
def arrivals():
    """Gives, for each piece of a bucket, whether it came as device memory."""
    on_device, take = [], Fetcher._take

    def recorded(*arguments):
        taken = take(*arguments)
        on_device.extend(not isinstance(arrays[0], np.ndarray) for _, arrays in taken)
        return taken

    with patch.object(Fetcher, "_take", recorded):
        yield on_device


@pytest.mark.parametrize("over_ucx", [False, True])
def test_an_outside_gpu_gets_device_arrays_only_where_the_transport_carries_them(
    gpu_client, machine, monkeypatch, tmp_path, over_ucx
):
    source, columns = data.write(tmp_path, data.mixed_table(500), files=4), data.mixed_columns()
    expected = cases.epochs(source, gs.Resident(), 1, columns=columns)
    monkeypatch.setattr(client.ClusterClient, "carries_device_memory", over_ucx)
    monkeypatch.setattr(running, "_warned_of_tcp", set())
    with (
        arrivals() as on_device,
        gs.Loader(source, 32, columns=columns, engine=gs.Cluster(gpu_client, num_reducers=3), device="cuda") as loader,
        nullcontext() if over_ucx else pytest.warns(UserWarning, match="do not use UCX"),
    ):
        assert [data.exact(list(loader))] == expected
        assert support.kept(gpu_client) == {ON_GPUS}
    assert set(on_device) == {over_ucx}


def arrivals_over_ucx(source):
    with (
        patch.object(client.ClusterClient, "carries_device_memory", True),
        arrivals() as on_device,
        gs.Loader(source, 32, engine=gs.Cluster(max_concurrent_epochs=1), device="cuda") as loader,
    ):
        list(loader)
        torch.distributed.barrier()
    return sorted(on_device)


def test_a_rank_gets_device_memory_only_from_its_own_worker(gpu_client, tmp_path):
    assert gs.launch(gpu_client, arrivals_over_ucx, data.keys(tmp_path, 500, files=2)) == [[False, True]] * 2


def read_on_while_rank_0_is_in_an_all_reduce(source, order):
    """The simulation raises if the host waits for a stream that the collective holds up, or frees device memory."""
    options = {"columns": data.mixed_columns(), "order": order}
    expected, dist = cases.epochs(source, gs.Resident(), 3, **options), torch.distributed
    with (
        patch.object(client.ClusterClient, "carries_device_memory", True),
        gs.Loader(
            source, 32, engine=gs.Cluster(num_reducers=4, max_concurrent_epochs=1), device="cuda", **options
        ) as loader,
    ):
        found = [data.exact(list(loader))]
        with simulation.machine.collective() if dist.get_rank() == 0 else nullcontext():
            if dist.get_rank() == 0:
                loader._runtime.start().load.backend.fence()  # Its own side stream now waits for the collective too.
            dist.barrier()
            if dist.get_rank() == 1:
                found += [data.exact(list(loader)) for _ in range(2)]
            dist.barrier()
    return found == expected[: len(found)], len(found)


@pytest.mark.parametrize("order", [gs.Shuffle(), gs.Stratified("small")])
def test_answering_another_rank_never_waits_for_this_ranks_training(gpu_client, tmp_path, order):
    source = data.write(tmp_path, data.mixed_table(1000), files=4)
    assert gs.launch(gpu_client, read_on_while_rank_0_is_in_an_all_reduce, source, order) == [(True, 1), (True, 3)]


def test_that_test_fails_if_answers_share_the_trainers_side_stream(gpu_client, tmp_path):
    def open_shared(task, wants_gpu):
        return Device.choose("cuda:0").open(1)

    source = data.write(tmp_path, data.mixed_table(1000), files=4)
    with (
        support.patched(gpu_client, f"{PartTask.__module__}.PartTask.open_backend", open_shared),
        pytest.raises(simulation.DeviceFault, match="waits for a collective"),
    ):
        gs.launch(gpu_client, read_on_while_rank_0_is_in_an_all_reduce, source, gs.Shuffle())
    gpu_client.run(forget_faults)


@pytest.mark.filterwarnings("ignore:The GPU workers of")
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("storage", [ON_GPUS, IN_RAM, ON_DISKS])
def test_shards_that_do_not_fit_on_the_gpus_wait_elsewhere(gpu_client, machine, tmp_path, storage, cached):
    source, columns = data.write(tmp_path / "rows", data.mixed_table(500), files=4), data.mixed_columns()
    engine, cache_dir = gs.Cluster(gpu_client, num_reducers=3), tmp_path / "cache" if cached else None
    with (
        support.with_room(gpu_client, on_gpu=10**9 * (storage == ON_GPUS)),
        support.with_room(gpu_client, on_host=10**9 * (storage != ON_DISKS)),
        gs.Loader(source, 32, columns=columns, engine=engine, device="cuda", cache_dir=cache_dir) as loader,
    ):
        assert [data.exact(list(loader)) for _ in range(3)] == cases.epochs(source, gs.Resident(), columns=columns)
        assert support.kept(gpu_client) == {storage}


def _out_of_memory(*_):
    raise MemoryError


def test_a_shard_that_turns_out_too_large_for_the_gpu_goes_to_the_host(gpu_client, machine, tmp_path):
    with (
        support.patched(gpu_client, "gpu_shuffle.storage.loading.Load.joined", _out_of_memory),
        gs.Loader(data.keys(tmp_path, 500, files=2), 32, engine=gs.Cluster(gpu_client), device="cuda") as loader,
    ):
        assert sorted(data.columns(loader)["key"]) == list(range(500))
        assert support.kept(gpu_client) == {IN_RAM}


@pytest.mark.parametrize(
    ("limit", "trains", "free", "room"),
    [(None, False, 90, 25), (60, False, 200, 55), (60, True, 90, 25), (10, True, 90, 5), (60, False, 40, 20)],
)
def test_a_gpus_room_follows_dask_cudas_limit_and_spares_the_model(monkeypatch, limit, trains, free, room):
    monkeypatch.setattr(ranks, "process_group", lambda: (None, 0, 2) if trains else None)
    held = {"key": SimpleNamespace(stored=SimpleNamespace(summary=SimpleNamespace(nbytes=5, kept=ON_GPUS)))}
    worker = SimpleNamespace(data=SimpleNamespace(device_buffer=SimpleNamespace(n=limit) if limit else {}))
    backend = SimpleNamespace(device="cuda:0", memory=lambda: (free, 90))
    assert loading._gpu_room(backend, SimpleNamespace(plugin=SimpleNamespace(worker=worker, shards=held))) == room


def test_cpu_workers_feed_a_gpu(client, machine, tmp_path):
    source, columns = data.write(tmp_path, data.mixed_table(500), files=4), data.mixed_columns()
    found = cases.epochs(source, gs.Cluster(client, num_reducers=3), columns=columns, device="cuda")
    assert found == cases.epochs(source, gs.Resident(), columns=columns)
    assert machine.counts["bytes_to_device"] > 0
