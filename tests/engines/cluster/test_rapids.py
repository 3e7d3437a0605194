"""What the cluster code assumes of dask-cuda, dask-cudf and UCX, checked against the real packages with no GPU."""

import asyncio
import inspect
import runpy
import shlex
from pathlib import Path
from unittest.mock import AsyncMock

import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from distributed.protocol import cuda_serialize, dask_serialize, serialize
from distributed.protocol.serialize import check_dask_serializable

from gpu_shuffle.engines.cluster.worker.plugin import ShardPlugin
from gpu_shuffle.sources.frames import dask_frames
from tests.engines.cluster import support
from tests.support.devices import cudf_frame

dask_cuda = pytest.importorskip("dask_cuda", reason="needs RAPIDS; `make test-rapids` runs it")

ROOT = Path(__file__).parents[3]


class OnDevice:
    """To dask-cuda, whatever has this attribute is device memory."""

    __cuda_array_interface__ = None


def test_dask_cuda_sees_and_takes_apart_the_frame_in_a_partition(machine):
    from dask_cuda.is_device_object import is_device_object

    partition = dask_frames._summarized(cudf_frame(pa.table({"x": np.arange(100_000)})))
    assert is_device_object(partition)
    assert check_dask_serializable(partition)
    assert not is_device_object(dask_frames._summarized(pd.DataFrame({"x": [1]})))


def test_dask_cudas_memory_limit_is_where_the_engine_looks(tmp_path):
    from dask_cuda.device_host_file import DeviceHostFile

    assert DeviceHostFile(tmp_path, device_memory_limit=123).device_buffer.n == 123
    assert not hasattr(DeviceHostFile(tmp_path).device_buffer, "n")


def test_ucx_is_handed_every_array_of_an_answer_but_the_places_as_a_device_buffer():
    from distributed_ucxx.ucxx import UCXX

    serializers = ("cuda", "dask", "pickle", "error")
    assert str(serializers).replace("'", '"') in inspect.getsource(UCXX.write)
    # CuPy's own serializers need a driver, so a type is registered as they are.
    cuda_serialize.register(OnDevice, lambda array: ({}, [array]))
    dask_serialize.register(OnDevice, lambda array: pytest.fail("It went through the host."))
    arrays, plugin = [OnDevice() for _ in range(3)], ShardPlugin()
    plugin.answer = AsyncMock(return_value=[(), None, (*arrays, np.arange(5))])
    _, _, taken = asyncio.run(plugin._handle(None))["items"]
    _, frames = serialize(taken.data, serializers, on_error="raise")
    assert [frame for frame in frames if isinstance(frame, OnDevice)] == arrays


def test_ucx_addresses_start_as_the_engine_expects():
    from distributed_ucxx.ucxx import UCXXConnector

    assert UCXXConnector.prefix.startswith("ucx")


def test_each_worker_sees_its_own_gpu_first():
    from dask_cuda.utils import cuda_visible_devices

    assert [cuda_visible_devices(i, range(3)).split(",")[0] for i in range(3)] == ["0", "1", "2"]
    assert '"CUDA_VISIBLE_DEVICES": visible_devices' in inspect.getsource(dask_cuda.LocalCUDACluster.new_worker_spec)


def test_the_clusters_that_we_start_get_arguments_that_exist(monkeypatch):
    known = {
        *inspect.signature(dask_cuda.LocalCUDACluster).parameters,
        *inspect.signature(distributed.LocalCluster).parameters,
    }
    monkeypatch.setattr(dask_cuda, "LocalCUDACluster", dict)
    given = runpy.run_path(str(ROOT / "examples" / "ddp_cluster.py"))["start_cluster"](2, True)
    assert {"protocol"} <= {*given, *support.LOOPBACK, "device_memory_limit"} <= known


def test_the_compose_files_commands_parse():
    from dask_cuda.cli import worker
    from distributed.cli.dask_scheduler import main as scheduler

    services = yaml.safe_load((ROOT / "docker" / "compose.cluster.yaml").read_text())["services"]
    for name, program, command in [("scheduler", "dask scheduler", scheduler), ("workers", "dask cuda worker", worker)]:
        line = services[name]["command"]
        assert line.startswith(program)
        context = command.make_context(name, shlex.split(line.removeprefix(program)))
        assert not context.params["preload_argv"]  # Where options that it does not know end up.


def test_a_dask_cudf_frame_has_what_the_source_uses():
    import dask_cudf

    assert issubclass(dask_cudf.DataFrame, dd.DataFrame)
    for name in ("to_delayed", "ndim", "columns", "__dask_graph__"):
        assert inspect.getattr_static(dask_cudf.DataFrame, name) is inspect.getattr_static(dd.DataFrame, name)
