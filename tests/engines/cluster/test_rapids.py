"""What the cluster code assumes of dask-cuda, dask-cudf and UCX, checked against the real packages with no GPU."""

import inspect
import runpy
import shlex
from pathlib import Path

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
import yaml
from dask.sizeof import sizeof
from distributed.protocol import cuda_serialize, dask_serialize, serialize
from distributed.protocol.serialize import check_dask_serializable

import gpu_shuffle as gs
from gpu_shuffle.engines.cluster import tasks
from gpu_shuffle.rows import Block, Lists, Slot
from gpu_shuffle.rows.layout import layout_of
from tests.engines.cluster import support
from tests.support import data

dask_cuda = pytest.importorskip("dask_cuda", reason="needs RAPIDS; `make test-rapids` runs it")

ROOT = Path(__file__).parents[3]


class OnDevice:
    """To dask-cuda, whatever has this attribute is device memory."""

    __cuda_array_interface__ = None


def wrapped_block(words, values, offsets):
    return tasks.wrap(Block(layout_of((Slot("int64"),), (None,)), words, (Lists(values, offsets),)), "cuda:0")


def cudf_partition(frame):
    with gs.ShufflingDataset(frame, 1, 1, len(frame), 0, device="cuda") as dataset:
        (partition,) = dataset
    assert type(partition).__module__.startswith("cudf")
    return partition


def test_dask_cuda_sees_device_memory_in_a_wrapped_block():
    from dask_cuda.is_device_object import is_device_object

    assert is_device_object(wrapped_block(OnDevice(), OnDevice(), OnDevice()))
    assert not is_device_object(wrapped_block(np.zeros(1), np.zeros(1), np.zeros(1)))


def test_a_wrapped_block_of_cupy_arrays_is_counted_and_taken_apart():
    import cupy

    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(4096, 8_000_000, None, 0), 0)
    array = cupy.ndarray((1_000_000,), np.int64, memory)  # It is never read.
    wrapped = wrapped_block(array, array, array)
    assert 24_000_000 <= sizeof(wrapped) < 24_002_000
    assert all(map(check_dask_serializable, (wrapped, wrapped[1], wrapped[1][0])))
    assert cuda_serialize.dispatch(cupy.ndarray).__module__ == "distributed.protocol.cupy"


def test_ucx_is_handed_every_array_of_a_wrapped_block_as_a_device_buffer():
    from distributed_ucxx.ucxx import UCXX

    serializers = ("cuda", "dask", "pickle", "error")
    assert str(serializers).replace("'", '"') in inspect.getsource(UCXX.write)
    # CuPy's own serializers need a driver, so a type is registered as they are.
    cuda_serialize.register(OnDevice, lambda array: ({}, [array]))
    dask_serialize.register(OnDevice, lambda array: pytest.fail("It went through the host."))
    arrays = [OnDevice() for _ in range(3)]
    _, frames = serialize(wrapped_block(*arrays), serializers, on_error="raise")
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
    assert {"protocol", "device_memory_limit"} <= {*given, *support.LOOPBACK} <= known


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


def test_partitions_that_are_cudf_frames(machine):
    """A dask-cudf graph needs a driver, so real cuDF frames over simulated memory go in a plain one."""
    table = pd.DataFrame({"key": np.arange(30), "word": [f"w{i}" for i in range(30)]})
    with dask.config.set({"scheduler": "sync", "dataframe.convert-string": False}):
        frame = dd.from_map(cudf_partition, [table[:10], table[10:20], table[20:]], meta=table[:0])
        with gs.Loader(frame, 30, order=gs.Sequential(), device="cpu") as loader:
            found = data.columns(loader)
    assert sorted(zip(found["key"], found["word"], strict=True)) == list(table.itertuples(index=False, name=None))
