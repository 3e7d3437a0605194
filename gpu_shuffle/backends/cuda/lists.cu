// Kernels that move variable-length rows.

// The last of `low` to `high` whose bound, times `scale`, is at most `at`. That of `low` is.
HELPER i64 last_at_most(const i64* bounds, i64 scale, i64 at, i64 low, i64 high) {
    while (low < high) {
        const i64 middle = (low + high + 1) >> 1;
        if (bounds[middle] * scale <= at) low = middle;
        else high = middle - 1;
    }
    return low;
}

// A warp takes a tile of consecutive elements, and each of its threads every 32nd, so that writes coalesce.
constexpr i64 WARP = 32, TILE = 16 * WARP;

// Calls `visit(i, run)` for each `i` below `bounds[runs] * scale`. All the runs are searched once for a tile, and
// its own few only when an element lies past the last one's run. So neither long nor empty runs hold anything up.
template <class Visit> HELPER void for_each_in_runs(const i64* bounds, i64 runs, i64 scale, Visit visit) {
    const i64 count = bounds[runs] * scale;
    FOR_EACH(thread, (count + TILE - 1) / TILE * WARP) {
        const i64 first = thread / WARP * TILE, stop = first + TILE < count ? first + TILE : count;
        i64 run = last_at_most(bounds, scale, first, 0, runs - 1), end = bounds[run + 1] * scale;
        const i64 last = end < stop ? last_at_most(bounds, scale, stop - 1, run, runs - 1) : run;
        for (i64 i = first + thread % WARP; i < stop; i += WARP) {
            if (i >= end) {
                run = last_at_most(bounds, scale, i, run + 1, last);
                end = bounds[run + 1] * scale;
            }
            visit(i, run);
        }
    }
}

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

// An item is `item_units` units of `unit` bytes.
KERNEL copy_lists(const void* __restrict__ source, const i64* __restrict__ starts, const i64* offsets, i64 lists,
                  void* __restrict__ target, const i64* targets, i64 item_units, i64 unit) {
    i64 held = -1, from = 0, to = 0;
    for_each_in_runs(offsets, lists, item_units, [&](i64 i, i64 list) {
        if (list != held) {
            from = (starts[list] - offsets[list]) * item_units;
            to = (targets[list] - offsets[list]) * item_units;
            held = list;
        }
        store(target, to + i, unit, load(source, from + i, unit));
    });
}

KERNEL repeat(const i64* __restrict__ values, const i64* __restrict__ bounds, i64 count, i64* __restrict__ to) {
    for_each_in_runs(bounds, count, 1, [&](i64 i, i64 run) { to[i] = values[run]; });
}

// Batch b's offsets lie b places later than in `offsets`, since each bound ends one batch and starts the next.
KERNEL batch_offsets(const i64* __restrict__ offsets, const i64* __restrict__ bounds, i64 batches,
                     i64* __restrict__ to) {
    for_each_in_runs(bounds, batches, 1, [&](i64 row, i64 batch) {
        to[row + batch + 1] = offsets[row + 1] - offsets[bounds[batch]];
        if (row == bounds[batch]) to[row + batch] = 0;
    });
}

// `to` starts as zeros. Looking first spares all but a few of the atomic operations.
KERNEL longest(const i64* __restrict__ offsets, const i64* __restrict__ bounds, i64 batches, i64* to) {
    for_each_in_runs(bounds, batches, 1, [&](i64 row, i64 batch) {
        const i64 length = offsets[row + 1] - offsets[row];
        if (length > to[batch]) atomicMax(to + batch, length);
    });
}
