"""A chunk that is one batch, in the arrays of torch, NumPy or CuPy."""

import importlib
from types import SimpleNamespace
from typing import Any

from gpu_shuffle.backends.choice import Device
from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.columns.base import Splitter
from gpu_shuffle.common import checks, ranks
from gpu_shuffle.rows import Array


class ArrayOutput:
    """The back end's own arrays."""

    def split(self, array: Array, dtype: str, bounds: list[int]) -> Splitter:
        converted = [self.convert(array, dtype)]
        return lambda first, stop: converted

    def reshape(self, value: Any, /, *shape: int) -> Any:
        return value.reshape(shape)

    def stream(self, backend: Backend) -> Any:
        """Named as torch names its own."""
        return (
            None if backend.device == "cpu" else SimpleNamespace(cuda_stream=backend.xp.cuda.get_current_stream().ptr)
        )

    def convert(self, array: Array, dtype: str) -> Any:
        if dtype == "bfloat16":
            raise ValueError('NumPy and CuPy have no bfloat16. Ask for another dtype, or pass output="torch".')
        return array


class TensorOutput(ArrayOutput):
    def __init__(self) -> None:
        tensors = importlib.import_module("gpu_shuffle.outputs.tensors")  # It imports torch.
        self._as_tensor, self._current_stream = tensors.as_tensor, tensors.current_stream

    def stream(self, backend: Backend) -> Any:
        return self._current_stream(backend)

    def convert(self, array: Array, dtype: str) -> Any:
        return self._as_tensor(array, dtype)


def open_output(name: object, device: object) -> tuple[ArrayOutput, Backend]:
    if checks.choice("output", name, "torch", "numpy", "cupy") == "torch":
        return TensorOutput(), Device.choose(device).open(ranks.local_size())
    kind = "cpu" if name == "numpy" else "cuda"
    if not str(device or kind).startswith(kind):
        raise ValueError(f'output="{name}" gives arrays on "{kind}", but device is {device!r}. Leave device= out.')
    return ArrayOutput(), Device.choose(device or kind).open(ranks.local_size())
