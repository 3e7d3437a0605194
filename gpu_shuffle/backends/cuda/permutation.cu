// The network of permutation.py.

// Each of `keys` holds those of two rounds, the first in its low half.
struct Network {
    u64 size;
    i64 bits, height;
    u64 keys[6];
};

HELPER u32 mix(u32 value, u32 key) {
    const u32 mixed = (value ^ key) * 0x9E3779B1u;
    return (mixed ^ (mixed >> 15)) * 0x85EBCA77u;
}

HELPER u32 below(u32 limit, u32 hash) { return (u32)(((u64)hash * limit) >> 32); }

HELPER u32 least(u32 one, u32 other) { return one < other ? one : other; }

// `index` must be below the size, or it could walk for ever.
HELPER u64 permuted(u64 index, const Network& network, bool inverse) {
    const u32 rows = (u32)network.height, bits = (u32)network.bits, drop = 32 - bits;
    u32 x = (u32)index & ((1u << bits) - 1), y = (u32)(index >> bits);
    do {
#pragma unroll
        for (i64 pair = 0; pair < 6; pair++) {
            const u64 keys = network.keys[inverse ? 5 - pair : pair];
            if (inverse) {
                y -= below(rows, mix(x, (u32)(keys >> 32)));
                y = least(y, y + rows);
                x ^= mix(y, (u32)keys) >> drop;
            } else {
                x ^= mix(y, (u32)keys) >> drop;
                y += below(rows, mix(x, (u32)(keys >> 32)));
                y = least(y, y - rows);
            }
        }
        index = ((u64)y << bits) | x;
    } while (index >= network.size);
    return index;
}
