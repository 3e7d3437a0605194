"""A real LocalCUDACluster, over TCP and over UCX. Nothing here has a stand-in."""

import warnings
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist

import gpu_shuffle as gs
from gpu_shuffle.backends.choice import find_gpu_problem
from gpu_shuffle.engines.cluster.messages import IN_RAM, ON_DISKS, ON_GPUS
from tests.engines.cluster import cases, support
from tests.engines.cluster.test_examples import check_example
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


@pytest.mark.parametrize("storage", [ON_GPUS, IN_RAM, ON_DISKS])
def test_an_outside_trainer_reads_shards_wherever_they_are(gpus, tmp_path, storage):
    source, columns = data.write(tmp_path, data.mixed_table(2000), files=16), data.mixed_columns()
    with ExitStack() as stack:
        if storage != ON_GPUS:
            stack.enter_context(support.with_room(gpus, on_gpu=0))
            stack.enter_context(support.with_room(gpus, on_host=10**9 * (storage == IN_RAM)))
        engine = gs.Cluster(gpus, num_reducers=8)
        loader = stack.enter_context(gs.Loader(source, 32, columns=columns, engine=engine, device="cuda"))
        assert [data.exact(list(loader)) for _ in range(3)] == cases.epochs(source, gs.Resident(), columns=columns)
        assert support.kept(gpus) == {storage}
    support.wait_until_empty(gpus)


def test_a_dask_cudf_frame_is_a_source(gpus):
    dask_cudf, cudf = pytest.importorskip("dask_cudf"), pytest.importorskip("cudf")
    frame = pd.DataFrame({"key": np.arange(3000), "word": [f"w{i}" for i in range(3000)]})
    lazy = dask_cudf.from_cudf(cudf.from_pandas(frame), 5)
    with gpus.as_current():
        found = cases.epochs(lazy[lazy["key"] % 3 > 0], gs.Cluster(), columns=["key", "word"], device="cuda")
        assert gs.vocabulary(lazy, "word", max_size=2) == ["w0", "w1"]
    assert found == cases.epochs(frame[frame["key"] % 3 > 0], gs.Resident())


def test_the_example_learns(dask_cuda):
    check_example(gpus=True)
