"""A kernel that writes many slices of one array, each to its own place in a file or in memory."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.jit import address, copy_bytes, i64, kernel, pwrite

# The columns of a table of places. POSITION is an offset in the file, or else an address.
IN_FILE, POSITION, ROOM = range(3)


def write_slices(
    data: NDArray[np.uint8], cuts: NDArray[np.int64], places: NDArray[np.int64], descriptor: Callable[[], int]
) -> list[int]:
    """Write each `data[cuts[i] : cuts[i + 1]]` to place i, and move the place on. Gives those not written."""
    refused = np.empty(len(places), np.int64)
    # The descriptor comes last, since any allocation can run the garbage collector, which can close the file.
    count = _write_slices(address(data), address(cuts), address(places), address(refused), len(places), descriptor())
    return list(refused[:count].tolist())


@kernel
def _write_slices(data: int, cuts_at: int, places_at: int, refused_at: int, count: int, descriptor: int) -> int:
    cuts, refused = i64(cuts_at), 0
    for i in range(count):
        place, size = i64(places_at + 24 * i), cuts[i + 1] - cuts[i]
        written = size <= place[ROOM]
        if written and size:
            if place[IN_FILE]:
                written = pwrite(descriptor, data + cuts[i], size, place[POSITION]) == size
            else:
                copy_bytes(place[POSITION], data + cuts[i], size)
        if written:
            place[POSITION] += size
            place[ROOM] -= size
        else:
            i64(refused_at)[refused] = i
            refused += 1
    return refused
