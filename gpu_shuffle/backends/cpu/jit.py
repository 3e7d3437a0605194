"""What Numba kernels are written with.

Kernels take addresses, not arrays. So each compiles once, whatever the element types and array flags,
and in a fraction of the time; and LLVM vectorises their loops, which have no negative-index checks.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, release the GIL, and keep the result on disk if anywhere is writable."""
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
    try:
        compiled: Callable[..., Any] = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the install nor the home folder can be written to.
        compiled = numba.njit(**options)(function)
    return compiled


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function for kernels in the same file to call; the disk cache watches only that file."""
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    compiled: Callable[..., Any] = numba.njit(forceinline=True, **options)(function)
    return compiled


def address(array: NDArray[Any]) -> int:
    """Where a contiguous array starts. The caller keeps the array alive while a kernel uses it."""
    if not array.flags.c_contiguous:
        raise ValueError("A kernel was given an array that is not contiguous.")
    return int(array.__array_interface__["data"][0])


def _pointer_to(element: Any) -> Any:
    def at(_: Any, location: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return intrinsic(at)


u8, u16, u32, u64, i64 = map(_pointer_to, (types.uint8, types.uint16, types.uint32, types.uint64, types.int64))
_BYTES = ir.IntType(8).as_pointer()


def _prefetch(_: Any, location: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        i32 = ir.IntType(32)
        declared = ir.FunctionType(ir.VoidType(), [_BYTES, i32, i32, i32])
        function = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], _BYTES), i32(0), i32(3), i32(1)])

    return types.void(types.int64), emit


def _copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        to, start = (builder.inttoptr(argument, _BYTES) for argument in arguments[:2])
        cgutils.raw_memcpy(builder, to, start, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


prefetch: Any = intrinsic(_prefetch)
copy_bytes: Any = intrinsic(_copy_bytes)
