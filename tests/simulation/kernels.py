"""The simulated `cupy.RawModule`: CUDA source built for the host, and launches checked against it."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.simulation.arrays import ndarray
from tests.simulation.machine import SANITIZED, machine

COMPILER = os.environ.get("CXX", "g++")
_CACHE = Path(__file__).with_name("__pycache__")
_FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-Wall", "-Werror", "-Wno-unknown-pragmas"]
_FLAGS += ["-Wno-unused-function"]
_FLAGS += ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if SANITIZED else []
_TYPES = {"u8": "u1", "u16": "u2", "u32": "u4", "u64": "u8", "i64": "i8", "int": "i4", "bool": "?", "Address": "u8"}

# What each kernel that may read host memory reads of it.
_BUS_BYTES = {
    "take_rows": lambda taken, **_: taken.nbytes,
    "list_lengths": lambda count, **_: 16 * int(count),
    "copy_lists": lambda target, **_: target.nbytes,
}

_PRELUDE = """
#define __global__
#define __device__
#define __forceinline__ inline
struct Dimensions { unsigned x, y; };
static Dimensions gridDim, blockDim, blockIdx, threadIdx;
static inline int __clzll(long long value) { return value ? __builtin_clzll(value) : 64; }
static inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned long long)((unsigned __int128)a * b >> 64);
}
static inline void atomicMax(long long* at, long long value) { *at = *at < value ? value : *at; }

// Visits the first `threads` of the grid, `step` apart, which is coprime to their number.
template <class Kernel> static void run_grid(const unsigned long long* shape, Kernel kernel) {
    gridDim = {(unsigned)shape[0], (unsigned)shape[1]};
    blockDim = {(unsigned)shape[2], 1};
    const unsigned long long threads = shape[3], step = shape[4];
    for (unsigned long long done = 0, at = step; done < threads; done++, at = (at + step) % threads) {
        const unsigned long long block = at / blockDim.x;
        threadIdx = {(unsigned)(at % blockDim.x), 0};
        blockIdx = {(unsigned)(block % gridDim.x), (unsigned)(block / gridDim.x)};
        kernel();
    }
}
"""


class Parameter(NamedTuple):
    name: str
    type: str
    pointer: bool
    const: bool


def signatures(source):
    found = {}
    for name, listed in re.findall(r"^KERNEL (\w+)\((.*?)\)", source, re.MULTILINE | re.DOTALL):
        found[name] = []
        for parameter in listed.split(","):
            type, label = re.findall(r"\w+", re.sub(r"\b(const|__restrict__)\b", "", parameter))
            found[name].append(Parameter(label, type, "*" in parameter, "const " in parameter))
    return found


class RawModule:
    def __init__(self, code=None, *, options=()):
        self._signatures = signatures(code)
        launchers = [_launcher(name, parameters) for name, parameters in self._signatures.items()]
        self._library = ctypes.PyDLL(_build("\n".join([_PRELUDE, code, *launchers])))  # The GIL guards the grid.

    def get_function(self, name):
        return RawKernel(name, self._signatures[name], self._library[f"launch_{name}"])


class RawKernel:
    def __init__(self, name, parameters, launcher):
        self._name, self._parameters, self._launcher = name, parameters, launcher

    def __call__(self, grid, block, args):
        name, (blocks, layers), (threads,) = self._name, (*grid, 1)[:2], block
        if not (0 < blocks < 2**31 and 0 < layers < 2**16 and 0 < threads <= 1024):
            machine.fault(f"{name} is launched over the grid {grid} of blocks {block}.")
        if len(args) != len(self._parameters):
            machine.fault(f"{name} takes {len(self._parameters)} arguments, and is given {len(args)}.")
        reads, writes, words = [], [], []
        for parameter, value in zip(self._parameters, args, strict=True):
            if not parameter.pointer:
                words.append(self._scalar(parameter, value))
                continue
            words.append(self._pointer(parameter, value))
            (reads if parameter.const else writes).append(value._memory)
            if parameter.type == "Address":
                reads += [machine.allocation_at(pointer, 0) for pointer in value._host.tolist()]
        machine.run(f"The kernel {name}", reads, writes)
        machine.counts.update(["launches", name])
        total = machine.threads_run or blocks * layers * threads
        step = next(step for step in range(int(total * 0.618), total + 1) if np.gcd(step, total) == 1) % total
        shape = (ctypes.c_uint64 * 5)(blocks, layers, threads, total, step)
        self._launcher(shape, (ctypes.c_uint64 * len(words))(*words))
        if any(allocation.on_host for allocation in reads):
            machine.bus_reads.append((name, machine.current_queue().pointer, blocks))
            given = {parameter.name: value for parameter, value in zip(self._parameters, args, strict=True)}
            machine.counts["bytes_to_device"] += _BUS_BYTES[name](**given)
        for allocation in (*reads, *writes):
            allocation.check_guards(f"The kernel {name}")

    def _scalar(self, parameter, value):
        given = np.int64(value) if type(value) is int else value  # As CuPy passes it.
        if not isinstance(given, np.integer) or given.itemsize != np.dtype(_TYPES[parameter.type]).itemsize:
            machine.fault(f"{self._name} takes {parameter.type} {parameter.name}, and is given {type(value).__name__}.")
        return int(given) % 2**64

    def _pointer(self, parameter, value):
        what = f"{self._name} takes {parameter.type}* {parameter.name}, and is given"
        if not isinstance(value, ndarray):
            machine.fault(f"{what} {type(value).__name__}, which is no device array.")
        if parameter.type != "void" and value.dtype != _TYPES.get(parameter.type, "i8"):  # Structs are of int64.
            machine.fault(f"{what} an array of {value.dtype}.")
        if not value.flags.c_contiguous:
            machine.fault(f"{what} an array that is not contiguous.")
        if not value.flags.aligned:
            machine.fault(f"{what} an array that is not aligned.")
        return value.data.ptr if value.size else 0


def _launcher(name, parameters):
    arguments = ", ".join(f"({one.type}{'*' * one.pointer})words[{i}]" for i, one in enumerate(parameters))
    head = f'extern "C" void launch_{name}(const unsigned long long* shape, const unsigned long long* words)'
    return f"{head} {{ run_grid(shape, [&] {{ {name}({arguments}); }}); }}"


def _build(source):
    library = _CACHE / f"kernels-{hashlib.sha256(repr((source, _FLAGS)).encode()).hexdigest()[:16]}.so"
    if not library.exists():
        _CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            built = Path(folder, library.name)
            command = [COMPILER, *_FLAGS, "-x", "c++", "-", "-o", built]
            environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
            result = subprocess.run(command, input=source, text=True, capture_output=True, env=environment, check=False)
            assert result.returncode == 0, result.stderr
            built.replace(library)
    return str(library)
