"""Every private name of Numba that is used. Without them kernels give the same results, and load more slowly."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba

try:
    from numba.core.caching import FunctionCache
    from numba.core.cpu import CPUTargetOptions

    AVAILABLE = hasattr(FunctionCache, "_load_overload") and hasattr(CPUTargetOptions, "_nrt")
except ImportError:
    AVAILABLE = False


def njit(function: Callable[..., Any], *, cache: bool = False, **options: Any) -> Callable[..., Any]:
    """Without reference counting, and kept on disk only if somewhere is writable."""
    options |= {"error_model": "numpy", "no_cfunc_wrapper": True} | ({"_nrt": False} if AVAILABLE else {})
    compiled: Any = numba.njit(**options)(function)
    with contextlib.suppress(RuntimeError):  # Neither the install nor the home folder can be written to.
        if cache and AVAILABLE:
            compiled._cache = _quick_cache(function)
        elif cache:
            compiled = numba.njit(cache=True, **options)(function)
    return compiled  # type: ignore[no-any-return]


def _quick_cache(function: Callable[..., Any]) -> Any:
    """Numba's own first sets up its whole compiler, which takes 0.3 s and 40 MB. Machine code needs none of it."""
    cache = FunctionCache(function)
    load_slowly = cache.load_overload

    def load(signature: Any, context: Any) -> Any:
        try:
            return cache._load_overload(signature, context)
        except Exception:  # Numba knows best what to do about a damaged cache.
            return load_slowly(signature, context)

    cache.load_overload = load
    return cache
