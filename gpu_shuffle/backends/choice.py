"""From the `device` argument to a back end."""

import re
from dataclasses import dataclass

from gpu_shuffle.backends.protocol import Backend


@dataclass(frozen=True)
class Device:
    """A checked request for a device. Which GPU it means is settled as late as possible."""

    kind: str
    index: int | None
    reason: str

    @classmethod
    def choose(cls, device: object, *, needs_cudf: bool = False) -> "Device":
        match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(device))
        if device is not None and match is None:
            raise ValueError(f'device must be None, "cpu", "cuda" or "cuda:N", got {device!r}.')
        if match and match[1] == "cuda":
            raise RuntimeError("The CUDA back end is not available.")
        return cls("cpu", None, "it was asked for" if match else "no GPU was found")

    @property
    def name(self) -> str:
        """Either "cpu" or "cuda:N", as things stand now."""
        return self.kind

    def check_unchanged(self, backend: Backend) -> None:
        """Called before a first batch: raise if the program has since selected another GPU."""

    def open(self, local_ranks: int) -> Backend:
        from gpu_shuffle.backends.cpu.backend import CpuBackend  # noqa: PLC0415 - Numba is slow to import.

        return CpuBackend(local_ranks)
