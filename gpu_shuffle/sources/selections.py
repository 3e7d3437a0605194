"""Which of a fragment's stored rows a filter or a split keeps."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.protocol import Backend
from gpu_shuffle.common.digests import digest_bytes
from gpu_shuffle.rows import Array


class Selection:
    """A bit for each row. It stays where it was worked out until it is needed elsewhere."""

    def __init__(self, kept: Array, backend: Backend | None = None) -> None:
        """`kept` has bools: on the host or, inside its `background()`, on the back end's device."""
        self.size, self.count, self._backend = len(kept), int(kept.sum()), backend
        if backend is None:
            self.bits = np.packbits(kept)
        else:
            self._on_device = backend.pack_mask(kept)

    def __getstate__(self) -> dict[str, Any]:
        return {"size": self.size, "count": self.count, "bits": self.bits, "_backend": None}

    @cached_property
    def bits(self) -> NDArray[np.uint8]:
        """On the host, the highest bit first. Cache keys are made of their `digest`."""
        assert self._backend is not None
        with self._backend.background():
            packed = self._backend.download(self._on_device)
        return np.packbits(np.unpackbits(packed, count=self.size, bitorder="little"))

    @cached_property
    def digest(self) -> str:
        return digest_bytes(self.bits)

    def mask(self, first: int, count: int, backend: Backend | None = None) -> Array:
        """Bools for a run of the rows: on the host or, inside its `background()`, on the back end's device."""
        if backend and self._backend and backend.device == self._backend.device:
            return backend.unpack_mask(self._on_device, first, count)
        mask = np.unpackbits(self.bits[first // 8 : -(-(first + count) // 8)])[first % 8 :][:count].view(np.bool_)
        return backend.upload(mask) if backend else mask


class DeferredSelection(Selection):
    """One that an earlier run counted. Its bits are worked out again only if its rows are read."""

    def __init__(self, size: int, count: int, digest: str, find_bits: Callable[[], NDArray[np.uint8]]) -> None:
        self.size, self.count, self.digest, self._backend, self._find_bits = size, count, digest, None, find_bits

    @cached_property
    def bits(self) -> NDArray[np.uint8]:
        return self._find_bits()
