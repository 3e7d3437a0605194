"""Stable hashes of plain values, for cache keys and fingerprints."""

import json
from hashlib import blake2b


class Key(str):
    """Text that is part of a cache key. It is spelt out by hand, so that no rename can orphan a cache."""

    __repr__ = str.__str__

    @classmethod
    def of(cls, name: str, /, **fields: object) -> "Key":
        """`fields` are keys, Arrow types, built-in values, or tuples and dicts of those."""
        return cls(f"{name}({', '.join(f'{field}={value!r}' for field, value in fields.items())})")


def digest(*values: object) -> str:
    """Of JSON values."""
    return blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=16).hexdigest()


def digest_bytes(*buffers: object) -> str:
    """Of contiguous arrays or other buffers."""
    state = blake2b(digest_size=16)
    for buffer in buffers:
        view = memoryview(buffer)  # type: ignore[arg-type]
        state.update(view.nbytes.to_bytes(8, "little"))
        state.update(view)
    return state.hexdigest()
