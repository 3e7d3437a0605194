// XXH3's loop over a long input. A stripe has 8 lanes of 64 bits, and a block 16 stripes.
// The input is read as u32, since its last stripe is aligned only to that.

constexpr i64 LANES = 8, STRIPE_U32 = 2 * LANES, BLOCK_STRIPES = 16;

HELPER u64 lane_of(const u32* stripe, i64 lane) { return stripe[2 * lane] | (u64)stripe[2 * lane + 1] << 32; }

HELPER u64 stripe_term(const u32* stripe, i64 lane, u64 secret) {
    const u64 keyed = lane_of(stripe, lane) ^ secret;
    return lane_of(stripe, lane ^ 1) + (keyed & 0xFFFFFFFFull) * (keyed >> 32);
}

// What each block adds to each lane. The last stripe ends with the input, and may overlap the one before it.
KERNEL sum_stripes(const u32* __restrict__ data, i64 count, const u64* __restrict__ secret,
                   const u64* __restrict__ last_secret, i64 blocks, u64* __restrict__ sums) {
    FOR_EACH(i, blocks * LANES) {
        const i64 block = i / LANES, lane = i % LANES, first = block * BLOCK_STRIPES;
        u64 sum = block == blocks - 1 ? stripe_term(data + count - STRIPE_U32, lane, last_secret[lane]) : 0;
#pragma unroll 4
        for (i64 stripe = 0; stripe < BLOCK_STRIPES && (first + stripe + 1) * STRIPE_U32 < count; stripe++)
            sum += stripe_term(data + (first + stripe) * STRIPE_U32, lane, secret[stripe + lane]);
        sums[i] = sum;
    }
}

// Only this depends on the blocks before, and it reads a sixteenth as much.
KERNEL scramble_blocks(const u64* __restrict__ sums, i64 blocks, const u64* __restrict__ secret,
                       u64* __restrict__ lanes) {
    FOR_EACH(lane, LANES) {
        u64 state = lanes[lane] + sums[lane];
#pragma unroll 8
        for (i64 block = 1; block < blocks; block++)
            state = (state ^ (state >> 47) ^ secret[BLOCK_STRIPES + lane]) * 0x9E3779B1ull + sums[block * LANES + lane];
        lanes[lane] = state;
    }
}
