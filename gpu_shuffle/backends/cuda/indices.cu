// Kernels that compute row numbers.

KERNEL runs(i64* __restrict__ to, i64 count, i64 first, i64 length, i64 stride) {
    FOR_EACH(i, count) {
        const i64 run = i / length;
        to[i] = first + run * stride + (i - run * length);
    }
}

KERNEL permute(i64* __restrict__ indices, i64 count, i64 inverse, u64 size, i64 bits, i64 height,
               u64 k0, u64 k1, u64 k2, u64 k3, u64 k4, u64 k5) {
    const Network network = {size, bits, height, {k0, k1, k2, k3, k4, k5}};
    FOR_EACH(i, count) {
        const u64 index = (u64)indices[i];
        if (index < size) indices[i] = (i64)(inverse ? permuted(index, network, true) : permuted(index, network, false));
    }
}

// A row of the table of mixtures.py. A leaf has no children.
struct MixNode {
    i64 left, right;
    u64 fraction, phase, size;
    i64 bits, height, first_row;
    u64 key, cycle, drawn;
};

KERNEL mix_rows(i64* __restrict__ positions, i64 count, const MixNode* __restrict__ nodes) {
    FOR_EACH(i, count) {
        const MixNode* node = nodes;
        u64 turn = (u64)positions[i];
        while (node->left) {
            const u64 phase = turn * node->fraction + node->phase;
            const u64 lefts = __umul64hi(turn, node->fraction) + (phase < node->phase);
            const bool goes_left = phase + node->fraction < phase;
            turn = goes_left ? lefts : turn - lefts;
            node = nodes + (goes_left ? node->left : node->right);
        }
        turn += node->drawn;
        const u64 cycles = turn / node->size;
        Network network = {node->size, node->bits, node->height, {}};
#pragma unroll
        for (i64 pair = 0; pair < 6; pair++) network.keys[pair] = split_mix(node->key, (node->cycle + cycles) * 6 + pair);
        positions[i] = node->first_row + (i64)permuted(turn - cycles * node->size, network, false);
    }
}
