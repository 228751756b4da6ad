#include "lib/backend/attention_work.h"

#include "lib/base/mem.h"

enum {
    /* A thread block reads a part of QUICK_TOKENS in one go. Beyond QUICK_PARTS, merging costs more than a second go.
     */
    QUICK_TOKENS = 64,
    QUICK_PARTS = 16,
    /* So few rows, such as a token and its drafts, attend faster as decodes, which split a long context. */
    SHORT_SEQUENCE_ROWS = 8,
    MAX_SHORT_ROWS = 256,
};

/* `short_rows` counts those of the sequences before. */
static bool attends_by_rows(const batch_sequence *sequence, int32_t *short_rows) {
    bool is_short = sequence->rows > 1 && sequence->rows <= MIN_OF(SHORT_SEQUENCE_ROWS, MAX_SHORT_ROWS - *short_rows);
    *short_rows += is_short ? sequence->rows : 0;
    return is_short || sequence->rows == 1;
}

static int32_t seen_tokens(int32_t position, int32_t window) {
    return position + 1 - window_start(window, position);
}

/* What rows see is cut into parts no shorter than this, so that few or unequal contexts still fill the device evenly.
 */
static int32_t even_part_tokens(const batch *step, int32_t window, int32_t wave_items) {
    int64_t total = 1;
    int32_t short_rows = 0;
    for (const batch_sequence *in = step->sequences; in < step->sequences + step->sequence_count; in++) {
        if (attends_by_rows(in, &short_rows)) {
            total += (int64_t)in->rows * seen_tokens(in->position + in->rows - 1, window);
        }
    }
    return (int32_t)DIVIDE_UP(total, wave_items);
}

/* The even share is rounded down, so that a batch has at most wave_items more parts than rows. */
static int32_t part_count(int32_t tokens, int32_t even_tokens) {
    int32_t useful = MAX_OF(MIN_OF(DIVIDE_UP(tokens, QUICK_TOKENS), QUICK_PARTS), tokens / (2 * QUICK_TOKENS));
    return MIN_OF(useful, MAX_OF(tokens / even_tokens, 1));
}

static void add_items(attention_work *out, const batch_sequence *sequence, int32_t group, int32_t window,
                      int32_t even_tokens) {
    for (int32_t i = 0; i < sequence->rows; i++) {
        int32_t parts = part_count(seen_tokens(sequence->position + i, window), even_tokens);
        for (int32_t part = 0; part < parts; part++) {
            out->items[out->counts.items++] = (decode_item){.row = sequence->first_row + i,
                                                            .position = sequence->position + i,
                                                            .origin = sequence->origins[group],
                                                            .part = (int16_t)part,
                                                            .parts = (int16_t)parts,
                                                            .rotated = sequence->rows > 1,
                                                            .short_rope = sequence->short_rope};
        }
    }
}

static void add_tiles(attention_work *out, const batch_sequence *sequence, int32_t group) {
    for (int32_t done = 0; sequence->rows > 1 && done < sequence->rows; done += PREFILL_TILE_ROWS) {
        out->tiles[out->counts.tiles++] = (prefill_tile){.first_row = sequence->first_row + done,
                                                         .rows = MIN_OF(sequence->rows - done, PREFILL_TILE_ROWS),
                                                         .position = sequence->position + done,
                                                         .origin = sequence->origins[group],
                                                         .short_rope = sequence->short_rope};
    }
}

void attention_plan(attention_work *out, const batch *step, int32_t group, int32_t window, int32_t wave_items) {
    const batch_sequence *end = step->sequences + step->sequence_count;
    int32_t even_tokens = even_part_tokens(step, window, wave_items), short_rows = 0;
    out->counts = (attention_counts){0};
    for (const batch_sequence *in = step->sequences; in < end; in++) {
        if (!attends_by_rows(in, &short_rows)) {
            add_tiles(out, in, group);
        }
    }
    out->counts.attended_tiles = out->counts.tiles;
    short_rows = 0;
    for (const batch_sequence *in = step->sequences; in < end; in++) {
        if (attends_by_rows(in, &short_rows)) {
            add_items(out, in, group, window, even_tokens);
            add_tiles(out, in, group);
        }
    }
}

attention_counts attention_most_work(int32_t sequences, int32_t rows, int32_t wave_items) {
    int32_t tiles = sequences + rows / PREFILL_TILE_ROWS;
    return (attention_counts){sequences + MAX_SHORT_ROWS + wave_items, tiles, tiles};
}

attention_counts attention_most_decode_work(int32_t sequences, int32_t wave_items) {
    return (attention_counts){.items = sequences + wave_items};
}

/* Hopper's kernel takes heads that fill whole cache lines, and does not cap scores. */
prefill_kernel attention_prefill_kernel(const attend_op *op, bool has_hopper_kernels) {
    bool is_plain = op->heads.head_dim % 64 == 0 && !op->score_cap;
    return has_hopper_kernels && is_plain ? PREFILL_HOPPER : PREFILL_PORTABLE;
}
