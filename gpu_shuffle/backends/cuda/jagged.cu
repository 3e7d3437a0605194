// Kernels that lay several keys' lists out key by key, within each batch. They build on lists.cu.
//
// There is a list for each key of each row, and `bounds` counts those. `columns` has each key's column of `counts`,
// or -1 if its lists come from another table.

struct Cell {
    i64 row, column;
};

HELPER Cell cell_of(i64 list, const i64* columns, i64 keys, const i64* bounds, i64 batch) {
    const i64 rows = (bounds[batch + 1] - bounds[batch]) / keys, within = list - bounds[batch];
    return {bounds[batch] / keys + within % rows, columns[within / rows]};
}

KERNEL key_major_lengths(const u32* __restrict__ counts, const i64* __restrict__ columns, i64 width, i64 keys,
                         const i64* __restrict__ bounds, i64 batches, i64* __restrict__ lengths) {
    for_each_in_runs(bounds, batches, 1, [&](i64 list, i64 batch) {
        const Cell cell = cell_of(list, columns, keys, bounds, batch);
        if (cell.column >= 0) lengths[list] = counts[cell.row * width + cell.column];
    });
}

KERNEL key_major_values(const u32* __restrict__ counts, const i64* __restrict__ columns, i64 width, i64 keys,
                        const i64* __restrict__ bounds, i64 batches, i64 num_lists, const void* __restrict__ items,
                        const i64* __restrict__ starts, const void* __restrict__ scalars, i64 itemsize,
                        const i64* __restrict__ offsets, void* __restrict__ values) {
    i64 held = -1, batch = 0, from = 0;
    Cell cell = {0, -1};
    for_each_in_runs(offsets, bounds[batches], 1, [&](i64 i, i64 list) {
        if (list != held) {  // A thread's lists only ascend.
            if (list >= bounds[batch + 1]) batch = last_at_most(bounds, 1, list, batch + 1, batches - 1);
            cell = cell_of(list, columns, keys, bounds, batch);
            if (cell.column >= num_lists) {
                from = cell.row * (width - num_lists) + cell.column - num_lists;
            } else if (cell.column >= 0) {
                from = starts[cell.row];
                for (i64 earlier = 0; earlier < cell.column; earlier++) from += counts[cell.row * width + earlier];
            }
            from -= offsets[list];
            held = list;
        }
        if (cell.column >= 0) {
            store(values, i, itemsize, load(cell.column < num_lists ? items : scalars, from + i, itemsize));
        }
    });
}
