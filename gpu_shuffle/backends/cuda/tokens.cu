// The kernel that makes matrices of the token rows of rows/tokens.py.

constexpr u32 HAS_BASE = 128, DOCUMENTS_SHIFT = 8;
constexpr i64 INPUT = 0, TARGET = 1, POSITION = 2, NO_TARGET = -100;

// It reads no word that the field does not reach into.
HELPER i64 stream_field(const u32* stream, i64 index, i64 bits) {
    const i64 bit = index * bits, shift = bit & 31;
    const u32* words = stream + (bit >> 5);
    const u64 held = words[0] | (shift + bits > 32 ? (u64)words[1] << 32 : 0);
    return (i64)(held << (64 - shift - bits) >> (64 - bits));
}

// How many of `count` ascending marks, from number `first` on, are at most `place`.
HELPER i64 marks_up_to(const u32* marks, i64 first, i64 count, i64 bits, i64 place) {
    i64 low = 0, high = count;
    while (low < high) {
        const i64 middle = (low + high) >> 1;
        if (stream_field(marks, first + middle, bits) <= place) low = middle + 1;
        else high = middle;
    }
    return low;
}

// A warp takes a tile of one row, so that its header is read once for several tokens.
KERNEL token_matrix(const int* __restrict__ words, const i64* __restrict__ starts, i64 rows, i64 length,
                    i64 mark_bits, i64 part, i64* __restrict__ matrix) {
    const i64 tiles = (length + TILE - 1) / TILE;
    FOR_EACH(thread, rows * tiles * WARP) {
        const i64 row = thread / WARP / tiles, first = (thread / WARP - row * tiles) * TILE;
        const u32* header = (const u32*)words + starts[row];
        const i64 bits = *header & (HAS_BASE - 1), documents = *header >> DOCUMENTS_SHIFT;
        const u64 base = *header & HAS_BASE ? stream_field(header + 1, 0, 64) : 0;
        const u32* marks = header + (*header & HAS_BASE ? 3 : 1);
        const i64 bounds = 2 * stream_field(marks, 0, mark_bits), count = stream_field(marks, documents, mark_bits);
        const u32* tokens = marks + (((1 + documents + bounds) * mark_bits + 31) >> 5);
        const bool by_document = part > TARGET || (part == TARGET && count <= length);
        i64 document = 0, start = 0, end = 0;
        for (i64 i = first + thread % WARP; i < first + TILE && i < length; i += WARP) {
            i64 value = part == TARGET ? NO_TARGET : 0;
            if (i < count) {
                if (by_document && i >= end) {
                    document = marks_up_to(marks, 1, documents, mark_bits, i);
                    start = document ? stream_field(marks, document, mark_bits) : 0;
                    end = stream_field(marks, 1 + document, mark_bits);
                }
                if (part > TARGET) value = part == POSITION ? i - start : 1 + document;
                else if (part == INPUT || (i + 1 != end && !(marks_up_to(marks, 1 + documents, bounds, mark_bits, i) & 1)))
                    value = (i64)(stream_field(tokens, i + part, bits) + base);
            }
            matrix[row * length + i] = value;
        }
    }
}
