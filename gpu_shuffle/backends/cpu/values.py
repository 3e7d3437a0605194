"""Casts, hashes and vocabulary look-ups."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import int64, uint64
from numpy.typing import NDArray

from gpu_shuffle.backends.cpu.jit import address, helper, i64, kernel, prefetch, u8, u32, u64
from gpu_shuffle.common import dtypes
from gpu_shuffle.rows import Vector
from gpu_shuffle.rows.vectors import Lookup

# The primes of XXH64: github.com/Cyan4973/xxHash, doc/xxhash_spec.md.
_P1, _P2, _P3, _P4, _P5 = map(
    np.uint64,
    (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5),
)


def cast_to_float(values: NDArray[Any], source: str, target: str) -> NDArray[Any]:
    if source == "bfloat16":
        values = (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        result = values.astype(np.float64 if target == "float64" else np.float32)
        nan = np.isnan(result) if source in dtypes.FLOATS else None
        if target == "float16":
            result = result.astype(np.float16)
    if target == "bfloat16":
        bits = result.view(np.uint32)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16).view(np.int16)
    if nan is not None and nan.any():
        dtypes.as_bits(result)[nan] = dtypes.NAN_BITS[target]
    return result


def hash_items(items: Vector) -> NDArray[np.uint64]:
    hashes = np.empty(items.size, np.uint64)
    _hash_items(*addresses_of(items), items.size, address(hashes))
    return hashes


def look_up(lookups: Sequence[Lookup], items: Vector, hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
    codes, count = np.empty(items.size, np.int64), items.size // len(lookups)
    (data, offsets), hashes_at, to = addresses_of(items), address(hashes), address(codes)
    for run, (shift, directory, known, places, values) in enumerate(lookups):
        table, skip = (address(directory), address(known), address(places), *addresses_of(values)), 8 * count * run
        _look_up(shift, *table, data, offsets and offsets + skip, hashes_at + skip, count, to + skip)
    return codes


def pack_mask(valid: NDArray[np.bool_]) -> NDArray[np.uint8]:
    return np.packbits(valid, bitorder="little")


def unpack_mask(mask: NDArray[np.uint8], first: int, count: int) -> NDArray[np.bool_]:
    bits = np.unpackbits(mask[first // 8 : -(-(first + count) // 8)], bitorder="little")
    return bits[first % 8 :][:count].view(np.bool_)


def addresses_of(items: Vector) -> tuple[int, int]:
    """Of the bytes and of their offsets; integers have no offsets."""
    data: Any = items.values if items.offsets is None else items.children[0].values
    return address(data), 0 if items.offsets is None else address(items.offsets)


@helper
def _rotate(value: int, bits: int) -> Any:
    return (value << uint64(bits)) | (value >> uint64(64 - bits))


@helper
def _absorb(state: int, word: int) -> Any:
    return _rotate(state + word * _P2, int64(31)) * _P1


@kernel
def _hash_items(data: int, offsets_at: int, count: int, to: int) -> None:
    zero = uint64(0)
    for i in range(count):
        at = data + (i64(offsets_at)[i] if offsets_at else 8 * i)
        end = data + (i64(offsets_at)[i + 1] if offsets_at else 8 * i + 8)
        state, size = _P5, uint64(end - at)
        if end - at >= 32:
            a, b, c, d = _P1 + _P2, _P2, zero, zero - _P1
            while end - at >= 32:
                words = u64(at)
                a, b = _absorb(a, words[0]), _absorb(b, words[1])
                c, d = _absorb(c, words[2]), _absorb(d, words[3])
                at += 32
            state = _rotate(a, int64(1)) + _rotate(b, int64(7)) + _rotate(c, int64(12)) + _rotate(d, int64(18))
            for accumulator in (a, b, c, d):
                state = (state ^ _absorb(zero, accumulator)) * _P1 + _P4
        state += size
        while end - at >= 8:
            state = _rotate(state ^ _absorb(zero, u64(at)[0]), int64(27)) * _P1 + _P4
            at += 8
        if end - at >= 4:
            state = _rotate(state ^ (uint64(u32(at)[0]) * _P1), int64(23)) * _P2 + _P3
            at += 4
        while at < end:
            state = _rotate(state ^ (uint64(u8(at)[0]) * _P5), int64(11)) * _P1
            at += 1
        state = (state ^ (state >> uint64(33))) * _P2
        state = (state ^ (state >> uint64(29))) * _P3
        u64(to)[i] = state ^ (state >> uint64(32))


@kernel
def _look_up(
    shift: int,
    directory_at: int,
    known_at: int,
    places_at: int,
    known_bytes: int,
    known_offsets: int,
    data: int,
    offsets_at: int,
    hashes_at: int,
    count: int,
    to: int,
) -> None:
    directory, known, places, hashes = i64(directory_at), u64(known_at), i64(places_at), u64(hashes_at)
    for i in range(count):
        prefetch(directory_at + 8 * int64(hashes[min(i + 16, count - 1)] >> uint64(shift)))
        prefetch(known_at + 8 * directory[hashes[min(i + 8, count - 1)] >> uint64(shift)])
        bucket, code = int64(hashes[i] >> uint64(shift)), 0
        for entry in range(directory[bucket], directory[bucket + 1]):
            same = known[entry] == hashes[i]
            if same and offsets_at:
                ours, theirs = i64(offsets_at + 8 * i), i64(known_offsets + 8 * places[entry])
                same = ours[1] - ours[0] == theirs[1] - theirs[0]
                for j in range(ours[1] - ours[0] if same else 0):
                    same &= u8(data)[ours[0] + j] == u8(known_bytes)[theirs[0] + j]
            if same:
                code = places[entry] + 1
                break
        i64(to)[i] = code
