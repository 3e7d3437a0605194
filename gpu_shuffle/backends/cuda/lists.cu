// Kernels that move variable-length rows.

// `lengths` has one more entry than `rows`, a leading 0, so that its running sum is the offsets.
KERNEL list_lengths(const i64* __restrict__ offsets, const i64* __restrict__ rows, i64 count,
                    i64* __restrict__ starts, i64* __restrict__ lengths) {
    FOR_EACH(i, count) {
        const i64 start = offsets[rows[i]];
        starts[i] = start;
        lengths[i + 1] = offsets[rows[i] + 1] - start;
        if (i == 0) lengths[0] = 0;
    }
}

// A thread for each unit of the output, which finds its own list: a few long lists then hold nothing up.
KERNEL copy_lists(const void* __restrict__ source, const i64* __restrict__ starts, const i64* offsets, i64 lists,
                  void* __restrict__ target, const i64* targets, i64 count, i64 item_units, i64 unit) {
    FOR_EACH(i, count) {
        const i64 item = i / item_units;
        i64 list = 0, stop = lists;
        while (stop - list > 1) {
            const i64 middle = (list + stop) >> 1;
            if (offsets[middle] <= item) list = middle;
            else stop = middle;
        }
        const i64 within = i - offsets[list] * item_units;
        store(target, targets[list] * item_units + within, unit, load(source, starts[list] * item_units + within, unit));
    }
}
