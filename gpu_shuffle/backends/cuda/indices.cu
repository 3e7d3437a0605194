// Kernels that compute row numbers.

KERNEL runs(i64* __restrict__ to, i64 count, i64 first, i64 length, i64 stride) {
    FOR_EACH(i, count) {
        const i64 run = i / length;
        to[i] = first + run * stride + (i - run * length);
    }
}

HELPER u32 mix(u32 value, u32 key) {
    const u32 mixed = (value ^ key) * 0x9E3779B1u;
    return (mixed ^ (mixed >> 15)) * 0x85EBCA77u;
}

HELPER u32 below(u32 limit, u32 hash) { return (u32)(((u64)hash * limit) >> 32); }

// The network of permutation.py. Each argument k holds the keys of two rounds, the first in its low half.
KERNEL permute(i64* __restrict__ indices, i64 count, u64 size, i64 bits, i64 height, i64 inverse,
               u64 k0, u64 k1, u64 k2, u64 k3, u64 k4, u64 k5) {
    const u64 keys[6] = {k0, k1, k2, k3, k4, k5};
    const u32 rows = (u32)height, drop = (u32)(32 - bits);
    FOR_EACH(i, count) {
        u64 index = (u64)indices[i];
        if (index >= size) continue;  // Such an index could walk for ever.
        u32 x = (u32)(index & ((1ull << bits) - 1)), y = (u32)(index >> bits);
        do {
            if (inverse) {
#pragma unroll
                for (i64 pair = 5; pair >= 0; pair--) {
                    const u32 step = below(rows, mix(x, (u32)(keys[pair] >> 32)));
                    y = y >= step ? y - step : y + rows - step;
                    x ^= mix(y, (u32)keys[pair]) >> drop;
                }
            } else {
#pragma unroll
                for (i64 pair = 0; pair < 6; pair++) {
                    x ^= mix(y, (u32)keys[pair]) >> drop;
                    y += below(rows, mix(x, (u32)(keys[pair] >> 32)));
                    if (y >= rows) y -= rows;
                }
            }
            index = ((u64)y << bits) | x;
        } while (index >= size);
        indices[i] = (i64)index;
    }
}
