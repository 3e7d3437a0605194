"""XXH3-64 of arrays on the device, of which 64 bytes come to the host: github.com/Cyan4973/xxHash."""

from collections.abc import Sequence

import numpy as np
import xxhash

from gpu_shuffle.backends.cuda.jit import launch
from gpu_shuffle.backends.cuda.libraries import cp
from gpu_shuffle.backends.cuda.memory import MemoryPools
from gpu_shuffle.rows import Array

# The hash's own constants.
_SECRET = bytes.fromhex(
    "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
    "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
    "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
    "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
)
_PRIME, _AVALANCHE = 0x9E3779B185EBCA87, 0x165667919E3779F9
_INITIAL = (
    *(0xC2B2AE3D, _PRIME, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9),
    *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, 0x9E3779B1),
)
_LANES, _BLOCK_BYTES = 8, 1024
_MAX_SHORT_BYTES = 240  # Up to here it is another algorithm.


def digest_arrays(memory: MemoryPools, arrays: Sequence[Array]) -> str:
    parts = [part for array in arrays for part in (cp.full(1, len(array), dtype=np.uint64), array) if len(part)]
    data = cp.concatenate([part.view(np.uint32) for part in parts])
    if data.nbytes <= _MAX_SHORT_BYTES:
        return xxhash.xxh3_64_hexdigest(data.get().tobytes())
    secret, last_secret, lanes = memory.upload_all(
        [np.frombuffer(_SECRET, np.uint64), np.frombuffer(_SECRET[121:185], np.uint64), np.array(_INITIAL, np.uint64)]
    )
    blocks = -(-data.nbytes // _BLOCK_BYTES)
    sums = cp.empty(blocks * _LANES, np.uint64)
    launch("sum_stripes", len(sums), data, len(data), secret, last_secret, blocks, sums)
    launch("scramble_blocks", _LANES, sums, blocks, secret, lanes)
    return f"{_merged((lanes.get() ^ np.frombuffer(_SECRET[11:75], np.uint64)).tolist(), data.nbytes):016x}"


def _merged(keyed: list[int], nbytes: int) -> int:
    products = (one * other for one, other in zip(keyed[::2], keyed[1::2], strict=True))
    state = (nbytes * _PRIME + sum(product ^ product >> 64 for product in products)) % 2**64
    state = (state ^ state >> 37) * _AVALANCHE % 2**64
    return state ^ state >> 32
