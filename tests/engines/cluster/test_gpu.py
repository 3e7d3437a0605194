"""A real LocalCUDACluster, over TCP and over UCX. Nothing here has a stand-in."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist

import gpu_shuffle as gs
from gpu_shuffle.backends.choice import find_gpu_problem
from tests.engines.cluster import cases, support
from tests.engines.cluster.test_examples import check_example
from tests.engines.cluster.test_simulated import shard_types
from tests.support import data

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:The GPU workers of")]


@pytest.fixture(scope="module")
def dask_cuda():
    if problem := find_gpu_problem():
        pytest.skip(f"needs a GPU: {problem.cause}")
    return pytest.importorskip("dask_cuda")


@pytest.fixture(scope="module", params=["tcp", "ucx"])
def gpus(request, dask_cuda):
    with warnings.catch_warnings():
        # Earlier tests have used the GPU in this process, which dask-cuda advises against.
        warnings.simplefilter("default")
        cluster = dask_cuda.LocalCUDACluster(protocol=request.param, device_memory_limit=0.5, **support.LOOPBACK)
    with support.connected(cluster) as client:
        yield client


def sum_over_nccl():
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    return int(total), str(torch.cuda.get_device_properties(total.device).uuid), "nccl" in dist.get_backend()


def differing(folder):
    return cases.differing(folder, device="cuda")


def test_each_rank_has_a_gpu_of_its_own(gpus):
    totals, uuids, nccl = zip(*gs.launch(gpus, sum_over_nccl), strict=True)
    assert set(totals) == {len(set(uuids))} == {len(gpus.nthreads())}
    assert all(nccl)


def test_ranks_equal_resident_on_the_cpu(gpus, tmp_path):
    assert gs.launch(gpus, differing, cases.write_sources(tmp_path)) == [[]] * len(gpus.nthreads())
    support.wait_until_empty(gpus)


def test_an_outside_trainer_reads_shards_on_gpus_even_once_spilled(gpus, tmp_path):
    def spill(dask_worker):
        while dask_worker.data.device_buffer.fast:
            dask_worker.data.device_buffer.fast.evict()

    source, columns = data.write(tmp_path, data.mixed_table(2000), files=16), data.mixed_columns()
    expected = cases.epochs(source, gs.Resident(), 2, columns=columns)
    with gs.Loader(source, 32, columns=columns, engine=gs.Cluster(gpus, num_reducers=8), device="cuda") as loader:
        assert data.exact(list(loader)) == expected[0]
        assert {type for types in gpus.run(shard_types).values() for type in types} == {"cupy"}
        gpus.run(spill)
        assert data.exact(list(loader)) == expected[1]


def test_a_dask_cudf_frame_is_a_source(gpus):
    dask_cudf, cudf = pytest.importorskip("dask_cudf"), pytest.importorskip("cudf")
    frame = pd.DataFrame({"key": np.arange(3000), "word": [f"w{i}" for i in range(3000)]})
    lazy = dask_cudf.from_cudf(cudf.from_pandas(frame), 5)
    with gpus.as_current():
        found = cases.epochs(lazy[lazy["key"] % 3 > 0], gs.Cluster(), device="cuda")
    assert found == cases.epochs(frame[frame["key"] % 3 > 0], gs.Resident())


def test_the_example_learns(dask_cuda):
    check_example(gpus=True)
