"""What Numba kernels are written with.

Kernels take addresses, not arrays. So each compiles once, whatever the element types and array flags,
and in a fraction of the time; and LLVM vectorises their loops, which have no negative-index checks.
"""

import contextlib
from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.extending import intrinsic
from numpy.typing import NDArray

LINE = 64


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Numba's own first sets up its whole compiler, which takes 0.3 s and 40 MB. Machine code needs none of it."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return self._load_overload(sig, target_context)
        except Exception:  # That method is private, and Numba knows best what to do about a damaged cache.
            return super().load_overload(sig, target_context)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, release the GIL, and keep the result on disk if anywhere is writable."""
    compiled: Any = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)(function)
    with contextlib.suppress(RuntimeError):  # Neither the install nor the home folder can be written to.
        compiled._cache = _QuickCache(function)
    return cast("Callable[..., Any]", compiled)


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


def _stream_line(_: Any, target: Any, source: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = ir.VectorType(ir.IntType(64), LINE // 8).as_pointer()
        to, start = (builder.inttoptr(argument, line) for argument in arguments)
        store = builder.store(builder.load(start, align=1), to, align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), emit


def _finish_streaming(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


def _pwrite(_: Any, descriptor: Any, source: Any, count: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        i32, size = ir.IntType(32), ir.IntType(64)
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(size, [i32, _BYTES, size, size]), "pwrite"
        )
        return builder.call(
            function, [builder.trunc(arguments[0], i32), builder.inttoptr(arguments[1], _BYTES), *arguments[2:]]
        )

    return types.int64(types.int64, types.int64, types.int64, types.int64), emit


pwrite: Any = intrinsic(_pwrite)
prefetch: Any = intrinsic(_prefetch)
copy_bytes: Any = intrinsic(_copy_bytes)
stream_line: Any = intrinsic(_stream_line)
"""Write one aligned cache line straight to memory. Other threads see it after `finish_streaming`."""
finish_streaming: Any = intrinsic(_finish_streaming)
