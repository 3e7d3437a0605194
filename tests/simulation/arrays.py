"""The simulated `cupy.ndarray`, and the functions over it. NumPy does the arithmetic."""

import math
import operator
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from tests.simulation.machine import Allocation, machine

_KEEP_FLOAT_BITS = {"isnan", "isfinite", "isinf", "copy", "ascontiguousarray", "concatenate", "where", "index"}
_WAIT_FOR_SIZE = {"flatnonzero", "bincount", "unique"}


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        self.ptr, self.size, self._owner = ptr, size, owner
        if owner is None or machine.allocation_at(ptr, size).gpu != device_id:
            machine.fault("Borrowed memory needs an owner, and the GPU that it is on.")


class _Device(NamedTuple):
    id: int


class ndarray:
    __array_ufunc__ = None  # NumPy's scalars then defer to the operators here, and its arrays are refused by them.
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None):
        shape = tuple(map(operator.index, shape)) if isinstance(shape, tuple | list) else (operator.index(shape),)
        dtype = np.dtype(dtype)
        if dtype.kind not in "biuf" or min(shape, default=0) < 0:
            raise ValueError(f"Unsupported dtype {dtype} or shape {shape}")
        nbytes = math.prod(shape) * dtype.itemsize
        if memptr is None:
            if machine.thread.allocator is None:
                machine.fault("An array is made outside background() and foreground(), so not from the loader's pool.")
            memptr = machine.thread.allocator(nbytes)
        whole = memptr.mem if isinstance(memptr.mem, Allocation) else machine.allocation_at(memptr.ptr, nbytes)
        self._memory = whole
        held = SimpleNamespace(__array_interface__=whole.__array_interface__, whole=whole, owner=memptr.mem)
        self._host = np.asarray(held)[memptr.ptr - whole.ptr :][:nbytes].view(dtype).reshape(shape)

    shape = property(lambda self: self._host.shape)
    dtype = property(lambda self: self._host.dtype)
    size = property(lambda self: self._host.size)
    ndim = property(lambda self: self._host.ndim)
    nbytes = property(lambda self: self._host.nbytes)
    itemsize = property(lambda self: self._host.itemsize)
    flags = property(lambda self: self._host.flags)
    device = property(lambda self: _Device(self._memory.gpu))
    data = property(lambda self: MemoryPointer(self._memory, self._host.ctypes.data - self._memory.ptr))

    def __len__(self):
        return len(self._host)

    def __repr__(self):
        return f"<simulated device array {self.dtype}{list(self.shape)}>"

    # Views

    def _viewing(self, host):
        view = object.__new__(ndarray)
        view._memory, view._host = self._memory, host
        return view

    def view(self, dtype=None):
        return self._viewing(self._host.view(dtype or self.dtype))

    def reshape(self, *shape):
        source = self if self.flags.c_contiguous else self.copy()
        return source._viewing(source._host.reshape(*shape))

    def ravel(self):
        return self.reshape(-1)

    def __getitem__(self, key):
        keys = key if isinstance(key, tuple) else (key,)
        if _wait_for_masks(keys):
            return compute("index", lambda array, *indices: array[indices], self, *keys)
        _unwrap(keys, [])
        # With an ellipsis even one element is a view, as in CuPy.
        return self._viewing(self._host[keys if ... in keys else (*keys, ...)])

    def __setitem__(self, key, value):
        keys, read = key if isinstance(key, tuple) else (key,), []
        _wait_for_masks(keys)
        indices, source = _unwrap(keys, read), _unwrap(value, read)
        if isinstance(value, ndarray) and value.dtype != self.dtype:
            _refuse_single_floats("assignment", [self, value])
        _launch("assignment", read, self)
        self._host[indices] = source

    def fill(self, value):
        self[...] = value

    def astype(self, dtype, copy=True):
        if np.dtype(dtype) == self.dtype:
            return self.copy() if copy else self
        result = compute("astype", lambda array: array.astype(dtype), self)
        _refuse_single_floats("astype", [result])
        return result

    def copy(self):
        return compute("copy", np.copy, self)

    def take(self, indices):
        return self[indices]

    def sort(self):
        if not self.flags.c_contiguous:
            raise NotImplementedError("Sorting non-contiguous array is not supported.")
        self[...] = compute("sort", np.sort, self)

    # To and from the host

    def set(self, arr):
        if not isinstance(arr, np.ndarray) or (arr.dtype, arr.shape) != (self.dtype, self.shape):
            machine.fault("set() takes a NumPy array of the same type and shape.")
        machine.run("A copy to the device", _pinned(arr), [self._memory])
        machine.counts["bytes_to_device"] += arr.nbytes
        machine.counts["pageable_bytes_to_device"] += 0 if _pinned(arr) else arr.nbytes
        self._host[...] = arr

    def get(self, out=None):
        if out is not None and ((out.dtype, out.shape) != (self.dtype, self.shape) or not out.flags.c_contiguous):
            machine.fault("get() takes a contiguous NumPy array of the same type and shape.")
        machine.run("A copy to the host", [self._memory], [] if out is None else _pinned(out))
        machine.counts["bytes_to_host"] += self.nbytes
        _wait()
        out = np.empty(self.shape, self.dtype) if out is None else out
        out[...] = self._host
        return out

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __bool__(self):
        return bool(self.get())

    def __array__(self, *args, **kwargs):
        machine.fault("A device array is converted to a NumPy array implicitly. Use backend.download.")

    def __iter__(self):
        machine.fault("A device array is iterated on the host. Use backend.download.")

    def __reduce__(self):
        machine.thread.gpu, previous = self._memory.gpu, machine.thread.gpu
        try:
            return _received, (self.get(),)
        finally:
            machine.thread.gpu = previous

    # To other libraries

    @property
    def __cuda_array_interface__(self):
        return self._host.__array_interface__ | {"stream": machine.current_queue().pointer or 1}

    def __dlpack_device__(self):
        return self._host.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None):
        from tests.simulation.torch_cuda import current_stream

        # As in CuPy: the consumer waits for whichever stream is current, not for the one that wrote the array.
        consumer = machine.queue(current_stream(self._memory.gpu).cuda_stream)
        machine.order_after(consumer, machine.snapshot(machine.current_queue()))
        machine.run("torch", [self._memory], queue=consumer)
        machine.counts["exports"] += 1
        return self._host.__dlpack__(max_version=max_version)


def _received(host):
    """An unpickled array, which is in no pool of the loader's and is ready for any stream."""
    array = ndarray(host.shape, host.dtype, MemoryPointer(Allocation(host.nbytes, machine.gpu()), 0))
    machine.counts["bytes_to_device"] += host.nbytes
    array._host[...] = host
    return array


def _pinned(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return [array.mem] if isinstance(getattr(array, "mem", None), Allocation) else []


def _wait():
    machine.host_wait(machine.snapshot(machine.current_queue()))


def _wait_for_masks(keys):
    """Whether any key is an array. One of bools makes the host wait for the count."""
    arrays = [key for key in keys if isinstance(key, ndarray)]
    if any(key.dtype == bool for key in arrays):
        _wait()
    return bool(arrays)


def _unwrap(value, found):
    if isinstance(value, ndarray):
        found.append(value)
        return value._host
    if isinstance(value, tuple) or (isinstance(value, list) and value and isinstance(value[0], ndarray)):
        return type(value)(_unwrap(item, found) for item in value)
    if isinstance(value, np.ndarray | list | range):
        machine.fault("A host array is mixed with device arrays. Use backend.upload.")
    return value


def _refuse_single_floats(name, arrays):
    if any(array.dtype in (np.float16, np.float32) for array in arrays):
        machine.fault(f"{name} computes with floats, whose denormals CuPy flushes. Use their bits, or cast_to_float.")


def _launch(name, read, written):
    machine.run(name, [array._memory for array in read], [written._memory])
    machine.counts["launches"] += 1


def compute(name, function, *arguments, **options):
    read = []
    arguments, options = _unwrap(arguments, read), {key: _unwrap(value, read) for key, value in options.items()}
    if name not in _KEEP_FLOAT_BITS:
        _refuse_single_floats(name, read)
    with np.errstate(all="ignore"):
        host = np.asarray(function(*arguments, **options))
    result = ndarray(host.shape, host.dtype)
    _launch(name, read, result)
    result._host[...] = host
    if name in _WAIT_FOR_SIZE:
        _wait()
    return result


def _add_operator(name):
    function = getattr(operator, f"__{name}__")
    setattr(ndarray, f"__{name}__", lambda *operands: compute(name, function, *operands))
    if hasattr(operator, f"__i{name}__"):
        in_place = getattr(operator, f"__i{name}__")

        def update(self, other):
            self[...] = compute(name, lambda left, right: in_place(left.copy(), right), self, other)
            return self

        setattr(ndarray, f"__r{name}__", lambda self, other: compute(name, function, other, self))
        setattr(ndarray, f"__i{name}__", update)


def _add_reduction(name):
    setattr(ndarray, name, lambda self, axis=None: compute(name, getattr(np, name), self, axis=axis))


for _name in "add sub mul truediv floordiv mod and or xor lshift rshift eq ne lt le gt ge neg abs invert".split():  # noqa: SIM905
    _add_operator(_name)
for _name in ("all", "any", "argmax", "argmin", "cumsum", "max", "min", "sum"):
    _add_reduction(_name)

# Each function, and the keywords that it may be given.
KEYWORDS = {
    **dict.fromkeys(("floor", "isfinite", "isinf", "isnan", "maximum", "minimum", "where"), ()),
    **dict.fromkeys(("count_nonzero", "diff", "flatnonzero", "sort", "unique"), ()),
    **dict.fromkeys(("arange", "cumsum", "full", "ones", "zeros"), ("dtype",)),
    "argsort": ("kind",),
    "ceil": (),
    "bincount": ("minlength",),
    "concatenate": ("axis",),
    "searchsorted": ("side",),
}


def function(name):
    def call(*arguments, **options):
        if unknown := set(options) - set(KEYWORDS[name]):
            raise TypeError(f"The simulation's {name} does not take {unknown}.")
        options |= {"kind": "stable"} if name == "argsort" else {}
        return compute(name, getattr(np, name), *arguments, **options)

    return call


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def empty_like(a):
    return ndarray(a.shape, a.dtype)


def asarray(a):
    """Of another library's device array, with no copy. CuPy waits only for a stream that the interface names."""
    interface = a.__cuda_array_interface__
    array = object.__new__(ndarray)
    array._memory = machine.allocation_at(interface["data"][0])
    array._host = np.asarray(SimpleNamespace(__array_interface__=interface, owner=a))
    if array._memory.gpu != machine.gpu():
        machine.fault("An array is taken from another GPU than the current one, which copies it.")
    return array


def ascontiguousarray(a):
    return a if a.flags.c_contiguous else a.copy()
