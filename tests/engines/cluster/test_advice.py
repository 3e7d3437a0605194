"""Following the advice of an error about a cluster gives batches. test_losses.py follows that given after a loss."""

import asyncio

import dask.dataframe as dd
import distributed
import pandas as pd
import pytest

import gpu_shuffle as gs
from tests.engines.cluster import support
from tests.support import data

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

KEYS = list(range(10))
FRAME = pd.DataFrame({"key": KEYS})


def keys(source, engine, **options):
    with gs.Loader(source, 4, engine=engine, device="cpu", rank=0, world_size=1, **options) as loader:
        return sorted(data.columns(loader)["key"])


def keys_in_a_rank():
    return keys(FRAME, gs.Cluster())


def join_a_group():
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def test_no_client(client):
    with pytest.raises(ValueError, match=r"Pass one, or a scheduler's address.*inside launch"):
        keys(FRAME, gs.Cluster())
    assert keys(FRAME, gs.Cluster(client)) == keys(FRAME, gs.Cluster(client.scheduler.address)) == KEYS
    assert gs.launch(client, keys_in_a_rank) == [KEYS] * 2


def test_a_cluster_in_place_of_its_client(client):
    with pytest.raises(TypeError, match=r"cluster\.scheduler_address"):
        gs.Cluster(client.local)
    assert keys(FRAME, gs.Cluster(client.local.scheduler_address)) == KEYS


def test_an_asynchronous_client_and_a_closed_one(client):
    async def refused():
        async with distributed.Client(client.scheduler.address, asynchronous=True, set_as_default=False) as other:
            with pytest.raises(TypeError, match="its scheduler's address"):
                gs.Cluster(other)
            return other.scheduler.address

    address = asyncio.run(refused())
    assert keys(FRAME, gs.Cluster(address)) == KEYS
    with distributed.Client(address, set_as_default=False) as connected:
        assert keys(FRAME, gs.Cluster(connected)) == KEYS
    with pytest.raises(ConnectionError, match="one that is connected"):
        keys(FRAME, gs.Cluster(connected))


def test_a_series_and_a_frame_computed_off_the_cluster(client):
    series, address = dd.from_pandas(FRAME, 2)["key"], client.scheduler.address
    with pytest.raises(TypeError, match="to_frame"):
        keys(series, None)
    with pytest.raises(ValueError, match=r"Make a distributed\.Client\(address\) first"):
        keys(series.to_frame(), gs.Cluster(address))
    with distributed.Client(address) as default:
        assert keys(series.to_frame(), gs.Cluster(default)) == KEYS


def test_workers_that_share_a_process(client):
    threads = distributed.LocalCluster(n_workers=2, processes=False, protocol="tcp", **support.LOOPBACK)
    with support.connected(threads) as sharing, pytest.raises(ValueError, match="processes=True"):
        gs.launch(sharing, keys_in_a_rank)
    assert gs.launch(client, keys_in_a_rank) == [KEYS] * 2


def test_workers_that_are_in_a_process_group():
    with support.local_cluster(1) as client:
        client.run(join_a_group)
        with pytest.raises(RuntimeError, match=r"client\.restart"):
            gs.launch(client, keys_in_a_rank)
        client.restart()
        assert gs.launch(client, keys_in_a_rank) == [KEYS]
