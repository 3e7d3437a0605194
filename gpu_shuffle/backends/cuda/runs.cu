// Cutting runs of rows into batches.

// Where a batch ends depends on where it starts, so a thread takes a whole run.
KERNEL cut_runs(const u32* __restrict__ widths, const i64* __restrict__ bounds, i64 runs, i64 max_rows, i64 max_cells,
                bool* __restrict__ starts_batch) {
    FOR_EACH(run, runs) {
        i64 rows = max_rows, widest = 0;
        for (i64 i = bounds[run]; i < bounds[run + 1]; i++) {
            const i64 width = widths[i], wider = width > widest ? width : widest;
            const bool full = rows >= max_rows || (rows + 1) * wider > max_cells;
            starts_batch[i] = full;
            rows = full ? 1 : rows + 1;
            widest = full ? width : wider;
        }
    }
}
