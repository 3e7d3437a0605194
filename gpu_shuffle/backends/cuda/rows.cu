// Kernels that pack and gather fixed-width rows. The tables are those of layout.py and rows.py.

// One element of an input, and the field that it is packed into.
struct Input {
    Field field;
    i64 source, width, itemsize, element;
};

// A slot. A straight one counts `start` in units of `straight` bytes: if it is only copied, as many as alignment allows.
struct Output {
    i64 straight, width, itemsize, start, least, before_group, before_slot;
    Field field;  // Of a scalar.
};

// A thread for each word that holds fields. Word w is made of the inputs from `firsts[w]` to `firsts[w + 1]`.
KERNEL pack(u64* __restrict__ words, i64 count, i64 row_words, i64 field_words, const Address* __restrict__ sources,
            const i64* __restrict__ firsts, const Input* __restrict__ inputs) {
    FOR_EACH(i, count * field_words) {
        const i64 row = i / field_words, w = i - row * field_words;
        u64 word = 0;
        for (i64 j = firsts[w]; j < firsts[w + 1]; j++) {
            const Input& input = inputs[j];
            const u64 value = load((const void*)sources[input.source], row * input.width + input.element, input.itemsize);
            // The mask is never wider than the type, so signed values need no extending.
            word |= ((value - input.field.base) & input.field.mask) << input.field.shift;
        }
        words[row * row_words + w] = word;
    }
}

// For any layout; generated.py makes faster kernels for most. Layer 0 of the grid has a thread for each row,
// which reads each word once and writes every scalar column. Each further layer is a matrix, with a thread
// for each element.
KERNEL gather(const u64* __restrict__ words, i64 row_words, const i64* __restrict__ rows, i64 count,
              u8* __restrict__ slab, i64 padded_count, const Output* __restrict__ outputs, i64 scalars, i64 matrices,
              const Field* __restrict__ fields) {
    if (blockIdx.y == 0 && scalars) {
        FOR_EACH(i, count) {
            const u64* row = words + rows[i] * row_words;
            u64 held = ~0ull, word = 0;
            for (i64 j = 0; j < scalars; j++) {
                const Output& output = outputs[j];
                if (output.field.word != held) word = row[held = output.field.word];
                u8* to = slab + padded_count * output.before_group + count * output.before_slot;
                store(to, i, output.itemsize, unpack(word, output.field));
            }
        }
    }
    for (i64 layer = blockIdx.y; layer <= matrices; layer += gridDim.y) {
        if (layer == 0) continue;
        const Output& output = outputs[scalars + layer - 1];
        const i64 straight = output.straight, width = output.width, itemsize = output.itemsize, start = output.start;
        u8* to = slab + padded_count * output.before_group + count * output.before_slot;
        FOR_EACH(i, count * width) {
            const i64 place = i / width, at = start + (i - place * width);
            const u64* row = words + rows[place] * row_words;
            const u64 value = straight ? load(row, at, straight) : unpack(row[fields[at].word], fields[at]);
            store(to, i, itemsize, value + output.least);
        }
    }
}

KERNEL take_rows(const u64* __restrict__ words, i64 row_words, const i64* __restrict__ rows, i64 count,
                 u64* __restrict__ taken) {
    FOR_EACH(i, count * row_words) {
        const i64 place = i / row_words;
        taken[i] = words[rows[place] * row_words + (i - place * row_words)];
    }
}
