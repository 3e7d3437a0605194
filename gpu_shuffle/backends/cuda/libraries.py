"""CuPy and RAPIDS, imported on first use, and what they say of this machine's GPUs."""

import importlib
import re
from functools import cached_property
from typing import Any

INSTALL = 'pip install "gpu-shuffle[cu13]" (or [cu12] for a CUDA 12 driver)'
_OLDEST = {"cupy": (14, 0), "pylibcudf": (26, 10), "cudf": (26, 10)}
NAMES = tuple(_OLDEST)


def load(name: str) -> Any:
    return importlib.import_module(name)


class _Lazy:
    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def module(self) -> Any:
        return load(self._name)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self.module, attribute)


cp = _Lazy("cupy")


def version_of(name: str) -> str:
    # pylibcudf exports none, but needs the rmm of its own year and month.
    return str(getattr(load(name), "__version__", None) or load("rmm").__version__.rpartition(".")[0])


def problem_with(name: str) -> str | None:
    """Why "cupy", "pylibcudf" or "cudf" cannot be used, if it cannot."""
    try:
        version = version_of(name)
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return f"{name} is not installed"
        return f"{name} fails to import ({' '.join(str(error).split())[:200]})"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST[name]:
        return f"{name} {version} is older than {'.'.join(map(str, _OLDEST[name]))}"
    return None


def gpu_count() -> int:
    """The GPUs that CuPy can use. Every one of these packages imports without any."""
    cuda = load("cupy").cuda
    return int(cuda.runtime.getDeviceCount()) if cuda.is_available() else 0


def selected_gpu() -> int | None:
    """The GPU that this thread has selected or used, through torch or any other library.

    The current device reads 0 both when GPU 0 was selected and when none was; only a context tells.
    """
    return int(cp.cuda.runtime.getDevice()) if cp.cuda.driver.ctxGetCurrent() else None


def driver_version() -> str:
    """The newest CUDA that the driver runs."""
    number = cp.cuda.runtime.driverGetVersion()
    return f"{number // 1000}.{number % 1000 // 10}"


def describe_gpus() -> list[dict[str, Any]]:
    """Each GPU, as JSON values. It makes no context."""
    found = [cp.cuda.runtime.getDeviceProperties(index) for index in range(gpu_count())]
    return [
        {"name": gpu["name"].decode(), "bytes": gpu["totalGlobalMem"], "capability": f"{gpu['major']}.{gpu['minor']}"}
        for gpu in found
    ]
