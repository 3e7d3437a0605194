"""Stable hashes of plain values, for cache keys and fingerprints."""

import json
from hashlib import blake2b


def digest(*values: object) -> str:
    """`values` are JSON values, or scalars such as dates whose `repr` says all about them."""
    return blake2b(json.dumps(values, sort_keys=True, default=repr).encode(), digest_size=16).hexdigest()


def digest_bytes(*buffers: object) -> str:
    """Of contiguous arrays or other buffers."""
    state = blake2b(digest_size=16)
    for buffer in buffers:
        view = memoryview(buffer)  # type: ignore[arg-type]
        state.update(view.nbytes.to_bytes(8, "little"))
        state.update(view)
    return state.hexdigest()
