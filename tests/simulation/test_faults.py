"""The simulation catches faults planted in the real back end, and in kernels."""

import numpy as np
import pytest
import torch

import gpu_shuffle as gs
from gpu_shuffle.backends.cuda import jit, memory, streams
from gpu_shuffle.backends.cuda.backend import CudaBackend
from tests import simulation
from tests.simulation import DeviceFault, cupy
from tests.simulation.machine import FREED, POISON
from tests.support import data

PLANTED = """
KERNEL narrow(i64* to, int count) { FOR_EACH(i, count) to[i] = i; }
KERNEL one_too_far(i64* to, i64 count) { FOR_EACH(i, count + 1) to[i] = i; }
KERNEL needs_an_order(i64* to, i64 count) { FOR_EACH(i, count) to[i] = i ? to[i - 1] + 1 : 0; }
"""


@pytest.fixture
def fault(machine):
    """`pytest.raises` for a fault, which is then no failure of the test."""
    yield lambda message: pytest.raises(DeviceFault, match=message)
    machine.faults.clear()


@pytest.fixture
def backend(machine):
    return CudaBackend(0)


def planted(name):
    kernel = cupy.module.RawModule(code=jit.source() + PLANTED).get_function(name)
    return lambda *arguments: kernel((1,), (256,), arguments)


def test_a_background_block_that_does_not_wait(tmp_path, fault, monkeypatch):
    monkeypatch.setattr(cupy.Event, "synchronize", lambda self: None)
    monkeypatch.setattr(memory.MemoryPools, "trim", lambda self: None)
    with gs.Loader(data.keys(tmp_path, 50), 8, device="cuda") as loader, fault("gather_rows .* no event orders them"):
        next(iter(loader))


def test_a_missing_event_wait_when_the_consumer_changes_stream(tmp_path, fault, monkeypatch):
    monkeypatch.setattr(cupy.Stream, "wait_event", lambda self, event: None)
    with gs.Loader(data.keys(tmp_path, 50), 8, device="cuda") as loader:
        list(loader)
        with torch.cuda.stream(torch.cuda.Stream()), fault("no event orders them"):
            list(loader)


@pytest.mark.parametrize("fenced", [True, False])
def test_a_freed_source_that_is_still_being_read(backend, fault, fenced):
    with backend.background():
        source = backend.xp.zeros((9, 1), np.uint64)
    with backend.foreground():
        taken = backend.take_rows(source, backend.runs(0, 9, 0, 1))
    if fenced:
        backend.fence()
    del source
    with backend.background():
        if fenced:
            assert len(backend.runs(0, 9, 0, 1)) == len(taken)
        else:
            with fault("reuses freed memory that stream 0 of GPU 0 may still be using"):
                backend.runs(0, 9, 0, 1)


def test_writing_what_another_stream_is_reading(backend, fault):
    with backend.background():
        source = backend.runs(0, 9, 0, 1)
    with backend.foreground():
        source + 1
    with backend.background(), fault("may still be reading"):
        source.fill(0)


def test_a_staging_buffer_reused_before_its_copy_has_run(backend, fault, monkeypatch):
    monkeypatch.setattr(cupy.Event, "done", True)
    with backend.foreground():
        backend.upload(np.arange(9))
        with fault("The host reuses freed memory"):
            backend.upload(np.arange(9))


def test_arguments_that_do_not_match_the_signature(backend, fault):
    narrow = planted("narrow")
    with backend.background():
        to = backend.empty(8, np.int64)
        narrow(to, np.int32(8))
        assert backend.download(to).tolist() == list(range(8))
        for arguments, message in [
            ((to, 8), "takes int count, and is given int"),
            ((to, np.float32(8)), "is given float32"),
            ((to,), "takes 2 arguments"),
            ((np.arange(8), np.int32(8)), "no device array"),
            ((to.view(np.int32), np.int32(8)), "an array of int32"),
            ((to[::2], np.int32(4)), "not contiguous"),
            ((to.view(np.uint8)[1:9].view(np.int64), np.int32(1)), "not aligned"),
        ]:
            with fault(message):
                narrow(*arguments)


def test_a_write_out_of_bounds(backend, fault):
    with backend.background(), fault("wrote outside an allocation of 64 bytes"):
        planted("one_too_far")(backend.empty(8, np.int64), 8)


def test_a_kernel_that_relies_on_the_order_of_threads_gives_a_wrong_result(backend):
    with backend.background():
        to = backend.empty(200, np.int64)
        planted("needs_an_order")(to, 200)
        assert backend.download(to).tolist() != list(range(200))


def test_fresh_and_freed_memory_is_poisoned(backend):
    with backend.background():
        fresh = backend.slab(8)
        assert set(backend.download(fresh).tolist()) == {POISON}
    buffer = fresh._memory._buffer
    del fresh
    assert set(buffer.tolist()) == {FREED}


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (np.asarray, "converted to a NumPy array implicitly"),
        (list, "iterated on the host"),
        (lambda array: array + np.arange(4), "host array is mixed"),
        (lambda array: np.arange(4) + array, "host array is mixed"),
        (lambda array: array[[0, 1]], "host array is mixed"),
        (lambda array: array.view(np.float32).astype(np.float64), "denormals"),
        (lambda array: array.view(np.float32) == 0, "denormals"),
    ],
)
def test_what_a_gpu_refuses_or_does_differently(backend, fault, misuse, message):
    with backend.background(), fault(message):
        misuse(backend.runs(0, 4, 0, 1))


def test_work_outside_the_pool_or_on_another_gpu(machine, fault):
    machine.gpus = 2
    first, second = CudaBackend(0), CudaBackend(1)
    with fault("outside background"):
        first.slab(8)
    with first.background():
        array = first.runs(0, 4, 0, 1)
    with second.background(), fault("on GPU 1 uses memory of GPU 0"):
        array + 1
    with streams.on_gpu(1), fault("is used while GPU 1 is current"):
        streams.mark(streams._side_stream(0, False))


def test_a_fault_that_was_swallowed_still_fails():
    with pytest.raises(DeviceFault, match="outside"), simulation.installed(), pytest.raises(DeviceFault):
        CudaBackend(0).slab(8)
