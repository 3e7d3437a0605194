"""The part of CuPy that the simulation offers. test_rapids.py checks each name against the real one."""

import ctypes
import weakref
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.simulation import arrays, kernels
from tests.simulation.machine import Allocation, Arena, machine


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._clock, self._gpu = {}, machine.gpu()

    @property
    def done(self):
        """Never sooner than it must be."""
        return machine.finished(self._clock)

    def synchronize(self):
        machine.host_wait(self._clock)


class Stream:
    null = None

    def __init__(self, non_blocking=False):
        if not non_blocking:
            machine.fault("A blocking stream would queue behind all training on the default one.")
        self.ptr = machine.queue().pointer

    @classmethod
    def from_external(cls, obj):
        stream = object.__new__(cls)
        version, stream.ptr = obj.__cuda_stream__()
        assert version == 0
        return stream

    def __cuda_stream__(self):
        return 0, self.ptr

    def __eq__(self, other):
        return self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def __enter__(self):
        machine.thread.streams[self._queue().gpu].append(self)
        return self

    def __exit__(self, *args):
        machine.thread.streams[self._queue().gpu].pop()

    def record(self, event=None):
        event = event or Event()
        if event._gpu != self._queue().gpu:
            machine.fault("An event is recorded on a stream of another GPU.")
        event._clock = machine.snapshot(self._queue())
        return event

    def wait_event(self, event):
        machine.order_after(self._queue(), event._clock)

    def synchronize(self):
        self.record().synchronize()

    def _queue(self):
        queue = machine.queue(self.ptr)
        if queue.gpu != machine.gpu():
            machine.fault(f"{queue} is used while GPU {machine.gpu()} is current.")
        return queue


Stream.null = Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, 0)))


class OutOfMemoryError(MemoryError):
    pass


class MemoryPool:
    def __init__(self):
        self._arenas = defaultdict(partial(Arena, weakref.ref(self)))
        with machine.lock:
            machine.pools.add(self)

    def malloc(self, size):
        with machine.lock:
            queue = machine.current_queue()
            # Adding up all allocations is slow, and only a small GPU or a large array can run out.
            may_run_out = machine.memory < 1 << 30 or size > 1 << 26
            if may_run_out and size > _free_bytes() + self.free_bytes():
                raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
            machine.counts["allocations"] += bool(size)
            return arrays.MemoryPointer(self._arenas[queue].allocate(size, queue), 0)

    def free_all_blocks(self):
        for arena in self._own_arenas():
            arena.release(machine.gpu())

    def free_bytes(self):
        return sum(arena.cached_bytes for arena in self._own_arenas())

    def used_bytes(self):
        return sum(arena.live_bytes for arena in self._own_arenas())

    def _own_arenas(self):
        with machine.lock:
            arenas = [arena for queue, arena in self._arenas.items() if queue.gpu == machine.gpu()]
            for arena in arenas:
                arena.settle()
            return arenas


class _PinnedType(type):
    def __instancecheck__(cls, value):
        return isinstance(value, ctypes.Array) and hasattr(value, "mem")


class PinnedMemoryPointer(metaclass=_PinnedType):
    """Its instances are ctypes arrays, since a class in Python 3.11 cannot be a buffer."""


class PinnedMemoryPool:
    def __init__(self):
        self._arena = Arena()

    def malloc(self, size):
        machine.gpu()  # Pinning needs a context.
        allocation = self._arena.allocate(size, None)
        pointer = (ctypes.c_byte * size).from_address(allocation.ptr)
        pointer.mem = allocation
        return pointer

    def free_all_blocks(self):
        self._arena.release(machine.gpu())


@contextmanager
def using_allocator(allocator=None):
    previous, machine.thread.allocator = machine.thread.allocator, allocator
    try:
        yield
    finally:
        machine.thread.allocator = previous


def get_current_stream():
    entered = machine.thread.streams[machine.gpu()]
    return entered[-1] if entered else Stream.null


def _free_bytes():
    with machine.lock:
        return (
            machine.memory - machine.used_bytes(machine.gpu()) - sum(pool.free_bytes() for pool in list(machine.pools))
        )


def _drop_context(ctx):
    assert ctx == 0
    machine.thread.gpu = None


def _register(ptr, size, flags):
    """The GPU gets an address of its own for the memory, as on systems where it cannot use the host's."""
    mapping = next(line for line in Path("/proc/self/maps").read_text().splitlines() if ptr in _addresses(line))
    if machine.refuses_to_pin or not (mapping.split()[1][1] == "w" or flags & 0x08):
        raise RuntimeError("cudaErrorInvalidValue: invalid argument")
    if not flags & 0x02 or ptr in machine.registered:
        machine.fault("Host memory is registered twice, or is not mapped for the GPU.")
    copy = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(ptr)).copy()
    machine.registered[ptr] = Allocation(size, machine.gpu(), buffer=copy, on_host=True)


def _unregister(ptr):
    allocation = machine.registered.pop(ptr)
    if not any(ptr in _addresses(line) for line in Path("/proc/self/maps").read_text().splitlines()):
        machine.fault("Host memory was unmapped while it was registered.")
    if not machine.finished(allocation.reads):
        machine.fault("Host memory is unregistered while a kernel may be reading it.")
    del machine.allocations[allocation.ptr]


def _addresses(mapping):
    return range(*(int(end, 16) for end in mapping.split()[0].split("-")))


def _attributes(ptr):
    if registered := machine.registered.get(ptr):
        return SimpleNamespace(device=registered.gpu, devicePointer=registered.ptr)
    return SimpleNamespace(device=machine.allocation_at(ptr).gpu, devicePointer=ptr)


def _properties(device):
    return {"name": b"Simulated GPU", "totalGlobalMem": machine.memory, "major": 0, "minor": 0}


module = SimpleNamespace(
    __version__="14.2.0+simulated",
    RawModule=kernels.RawModule,
    ndarray=arrays.ndarray,
    empty=arrays.empty,
    empty_like=arrays.empty_like,
    asarray=arrays.asarray,
    ascontiguousarray=arrays.ascontiguousarray,
    **{name: arrays.function(name) for name in arrays.KEYWORDS},
    cuda=SimpleNamespace(
        Event=Event,
        MemoryPointer=arrays.MemoryPointer,
        MemoryPool=MemoryPool,
        PinnedMemoryPointer=PinnedMemoryPointer,
        PinnedMemoryPool=PinnedMemoryPool,
        Stream=Stream,
        UnownedMemory=arrays.UnownedMemory,
        get_current_stream=get_current_stream,
        is_available=lambda: machine.gpus > 0,
        using_allocator=using_allocator,
        driver=SimpleNamespace(
            ctxGetCurrent=lambda: 0 if machine.thread.gpu is None else 1 + machine.thread.gpu,
            ctxSetCurrent=_drop_context,
        ),
        nvtx=SimpleNamespace(
            available=True,
            RangePush=lambda message: machine.ranges.append(message),  # noqa: PLW0108 - The list is replaced.
            RangePop=lambda: machine.ranges.append(None),
        ),
        runtime=SimpleNamespace(
            deviceSynchronize=lambda: machine.wait_for_gpu(machine.gpu()),
            driverGetVersion=lambda: 13000,
            getDevice=lambda: machine.thread.gpu or 0,
            getDeviceCount=lambda: machine.gpus,
            getDeviceProperties=_properties,
            memGetInfo=lambda: (max(0, _free_bytes()), machine.memory),
            hostRegister=_register,
            hostUnregister=_unregister,
            pointerGetAttributes=_attributes,
            setDevice=lambda device: machine.select(device),  # noqa: PLW0108 - Named as CuPy names it.
        ),
    ),
)
