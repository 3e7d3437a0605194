// Casts, hashes, vocabulary look-ups and null masks.

// An IEEE 754 type, by the widths of its exponent and its stored fraction.
struct Format {
    i64 exponent, fraction;
};

// The finite value digits * 2**power. An infinity has a power beyond every type's.
struct Magnitude {
    u64 digits;
    i64 power;
};

HELPER i64 bias(Format format) { return (1ll << (format.exponent - 1)) - 1; }

HELPER u64 infinity(Format format) { return ((1ull << format.exponent) - 1) << format.fraction; }

HELPER Magnitude decode(u64 bits, Format format) {
    if (bits == infinity(format)) return {1, 1 << 20};
    const i64 exponent = (i64)(bits >> format.fraction);
    const u64 one = 1ull << format.fraction;
    return {(bits & (one - 1)) | (exponent ? one : 0), (exponent ? exponent : 1) - bias(format) - format.fraction};
}

// Rounds to nearest, ties to even.
HELPER u64 encode(Magnitude value, Format format) {
    if (value.digits == 0) return 0;
    i64 exponent = value.power + 63 - __clzll((i64)value.digits) + bias(format);
    if (exponent > 2 * bias(format)) return infinity(format);
    if (exponent < 1) exponent = 1;  // A denormal.
    const i64 dropped = exponent - bias(format) - format.fraction - value.power;
    if (dropped >= 64) return 0;  // Only a float's digits get here, and they are under 2**53.
    u64 kept = dropped > 0 ? value.digits >> dropped : value.digits << -dropped;
    if (dropped > 0) {
        const u64 half = 1ull << (dropped - 1), rest = value.digits & (2 * half - 1);
        kept += rest > half || (rest == half && (kept & 1));
    }
    // The leading 1 of `kept`, and any carry out of it, add to the exponent.
    return ((u64)(exponent - 1) << format.fraction) + kept;
}

// A source with no exponent is an integer.
KERNEL cast_to_float(const void* __restrict__ values, i64 count, i64 itemsize, i64 is_signed, i64 exponent,
                     void* __restrict__ to, i64 to_itemsize, i64 to_exponent, u64 nan) {
    const Format source = {exponent, 8 * itemsize - 1 - exponent}, single = {8, 23};
    const Format target = {to_exponent, 8 * to_itemsize - 1 - to_exponent};
    const u64 sign = 1ull << (8 * itemsize - 1);
    FOR_EACH(i, count) {
        const u64 bits = load(values, i, itemsize), rest = bits & (sign - 1);
        const bool negative = is_signed && bits >= sign;
        if (exponent && rest > infinity(source)) {
            store(to, i, to_itemsize, nan);
            continue;
        }
        Magnitude value = exponent ? decode(rest, source) : Magnitude{negative ? sign - rest : bits, 0};
        if (to_itemsize == 2) value = decode(encode(value, single), single);
        store(to, i, to_itemsize, encode(value, target) | ((u64)negative << (8 * to_itemsize - 1)));
    }
}

// The primes of XXH64: github.com/Cyan4973/xxHash, doc/xxhash_spec.md.
constexpr u64 P1 = 0x9E3779B185EBCA87ull, P2 = 0xC2B2AE3D27D4EB4Full, P3 = 0x165667B19E3779F9ull,
              P4 = 0x85EBCA77C2B2AE63ull, P5 = 0x27D4EB2F165667C5ull;

HELPER u64 rotate(u64 value, u32 bits) { return (value << bits) | (value >> (64 - bits)); }

HELPER u64 absorb(u64 state, u64 word) { return rotate(state + word * P2, 31) * P1; }

HELPER u64 merge(u64 state, u64 accumulator) { return (state ^ absorb(0, accumulator)) * P1 + P4; }

// A byte at a time, because a GPU faults on a load that is not aligned.
HELPER u64 read4(const u8* at) { return at[0] | (u32)at[1] << 8 | (u32)at[2] << 16 | (u32)at[3] << 24; }

HELPER u64 read8(const u8* at) { return read4(at) | read4(at + 4) << 32; }

HELPER u64 add_word(u64 state, u64 word) { return rotate(state ^ absorb(0, word), 27) * P1 + P4; }

HELPER u64 avalanche(u64 state) {
    state = (state ^ (state >> 33)) * P2;
    state = (state ^ (state >> 29)) * P3;
    return state ^ (state >> 32);
}

KERNEL hash_integers(const i64* __restrict__ values, i64 count, u64* __restrict__ to) {
    FOR_EACH(i, count) to[i] = avalanche(add_word(P5 + 8, (u64)values[i]));
}

KERNEL hash_strings(const u8* __restrict__ data, const i64* __restrict__ offsets, i64 count, u64* __restrict__ to) {
    FOR_EACH(i, count) {
        i64 at = offsets[i];
        const i64 end = offsets[i + 1], size = end - at;
        u64 state = P5;
        if (size >= 32) {
            u64 a = P1 + P2, b = P2, c = 0, d = 0 - P1;
            for (; end - at >= 32; at += 32) {
                a = absorb(a, read8(data + at));
                b = absorb(b, read8(data + at + 8));
                c = absorb(c, read8(data + at + 16));
                d = absorb(d, read8(data + at + 24));
            }
            state = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);
            state = merge(merge(merge(merge(state, a), b), c), d);
        }
        state += (u64)size;
        for (; end - at >= 8; at += 8) state = add_word(state, read8(data + at));
        for (; end - at >= 4; at += 4) state = rotate(state ^ (read4(data + at) * P1), 23) * P2 + P3;
        for (; at < end; at++) state = rotate(state ^ (data[at] * P5), 11) * P1;
        to[i] = avalanche(state);
    }
}

HELPER bool same_string(const u8* data, const i64* span, const u8* other, const i64* other_span) {
    const i64 size = span[1] - span[0];
    bool same = size == other_span[1] - other_span[0];
    for (i64 j = 0; same && j < size; j++) same = data[span[0] + j] == other[other_span[0] + j];
    return same;
}

// The bytes and their offsets are read only if the items are `strings`.
KERNEL look_up(i64 shift, const i64* directory, const u64* known, const i64* places, i64 strings,
               const void* known_data, const i64* known_offsets, const void* data, const i64* offsets,
               const u64* hashes, i64 count, i64* __restrict__ codes) {
    FOR_EACH(i, count) {
        const u64 hash = hashes[i], bucket = hash >> shift;
        i64 code = 0;
        for (i64 entry = directory[bucket]; code == 0 && entry < directory[bucket + 1]; entry++) {
            if (known[entry] != hash) continue;
            const i64 place = places[entry];
            if (!strings || same_string((const u8*)data, offsets + i, (const u8*)known_data, known_offsets + place))
                code = place + 1;
        }
        codes[i] = code;
    }
}

// Masks are Arrow's: the lowest bit first, and 1 for valid.
KERNEL unpack_mask(const u8* __restrict__ mask, i64 first, i64 count, bool* __restrict__ valid) {
    FOR_EACH(i, count) valid[i] = (mask[(first + i) >> 3] >> ((first + i) & 7)) & 1;
}

KERNEL pack_mask(const bool* __restrict__ valid, i64 count, u8* __restrict__ mask, i64 mask_bytes) {
    FOR_EACH(i, mask_bytes) {
        u32 byte = 0;
        for (i64 bit = 0; bit < 8 && 8 * i + bit < count; bit++) byte |= (u32)valid[8 * i + bit] << bit;
        mask[i] = (u8)byte;
    }
}
