// Weighted draws from a counter-based hash. Changing what one computes changes an order.

constexpr i64 FRACTION_BITS = 48, TABLE_BITS = 12;  // As in orders/races.py.
constexpr i64 FIXED_ONE = 1ll << FRACTION_BITS, NEVER = 0x7FFFFFFFFFFFFFFFll;

// SplitMix64 (Steele, Lea and Flood, 2014).
HELPER u64 split_mix(u64 key, i64 counter) {
    u64 bits = key + (u64)counter * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
    return bits ^ (bits >> 31);
}

// Of a positive number.
HELPER i64 fixed_log2(i64 value, const i64* logs) {
    const i64 zeros = __clzll(value), digits = value << (zeros - 1);
    const i64 cell = (digits >> (62 - TABLE_BITS)) - (1ll << TABLE_BITS);
    const i64 within = (digits >> (62 - TABLE_BITS - 26)) & ((1ll << 26) - 1);
    return (63 - zeros) * FIXED_ONE + logs[cell] + (((logs[cell + 1] - logs[cell]) * within) >> 26);
}

KERNEL random_bits(u64 key, i64 first, i64 bits, i64 count, i64* __restrict__ to) {
    FOR_EACH(i, count) to[i] = (i64)(split_mix(key, first + i) >> (64 - bits));
}

// `weights` are the bits of doubles.
KERNEL race(const i64* __restrict__ weights, i64 rows, const i64* __restrict__ logs, i64 top, i64 drop, i64 row_bits,
            u64 key, i64* __restrict__ pairs) {
    FOR_EACH(row, rows) {
        const i64 bits = weights[row];
        if (bits <= 0) {
            pairs[row] = NEVER;
            continue;
        }
        const i64 exponent = bits >> 52, digits = (bits & ((1ll << 52) - 1)) | (exponent ? 1ll << 52 : 0);
        const i64 weight = fixed_log2(digits, logs) + ((exponent ? exponent : 1) - 1075 - top) * FIXED_ONE;
        const i64 exponential = 63 * FIXED_ONE - fixed_log2((i64)(split_mix(key, row) >> 1) | 1, logs);
        const i64 time = fixed_log2(exponential > 1 ? exponential : 1, logs) - weight;
        pairs[row] = ((time >> drop) << row_bits) | row;
    }
}
