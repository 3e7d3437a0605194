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
