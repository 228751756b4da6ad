#include "lib/backend/attention_work.h"

#include <stdlib.h>

#include "lib/base/mem.h"

enum {
    /* A thread block reads a part of QUICK_TOKENS in one go. Beyond QUICK_PARTS, merging costs more than a second go.
     */
    QUICK_TOKENS = 64,
    QUICK_PARTS = 16,
    /* So few rows, such as a token and its drafts, attend faster as decodes, which split a long context. */
    SHORT_SEQUENCE_ROWS = 8,
    MAX_SHORT_ROWS = 256,
    /* Starting an item and merging its result takes about as long as reading so many tokens. */
    ITEM_COST_TOKENS = 64,
    MAX_PLACES = 1024, /* no GPU runs more items at once */
};

/* `short_rows` counts those of the sequences before. Only decode items can see past their own rows. An unsettled
 * sequence may be a little longer, so that a drafter's rows for a whole draft and its sample still fit a graph. */
static bool attends_by_rows(const batch *step, const batch_sequence *sequence, int32_t *short_rows) {
    int32_t most = sequence->unsettled ? DECODE_MAX_ROWS : SHORT_SEQUENCE_ROWS;
    bool is_short = sequence->rows > 1 && sequence->rows <= MIN_OF(most, MAX_SHORT_ROWS - *short_rows);
    *short_rows += is_short ? sequence->rows : 0;
    return is_short || sequence->rows == 1 || step->sees_block;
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
        if (attends_by_rows(step, in, &short_rows)) {
            total += (int64_t)in->rows * seen_tokens(in->position + in->rows - 1, window);
        }
    }
    return (int32_t)DIVIDE_UP(total, wave_items);
}

static int32_t useful_parts(int32_t tokens) {
    return MAX_OF(MIN_OF(DIVIDE_UP(tokens, QUICK_TOKENS), QUICK_PARTS), tokens / (2 * QUICK_TOKENS));
}

/* The even share is rounded down, so that a batch has at most wave_items more parts than rows. */
static int32_t part_count(int32_t tokens, int32_t even_tokens) {
    return MIN_OF(useful_parts(tokens), MAX_OF(tokens / even_tokens, 1));
}

static void add_items(attention_work *out, const batch *step, const batch_sequence *sequence, int32_t group,
                      int32_t window, int32_t even_tokens) {
    for (int32_t i = 0; i < sequence->rows; i++) {
        int32_t position = sequence->position + (step->sees_block ? sequence->rows - 1 : i);
        int32_t parts = part_count(seen_tokens(position, window), even_tokens);
        for (int32_t part = 0; part < parts; part++) {
            out->items[out->counts.items++] = (decode_item){.row = sequence->first_row + i,
                                                            .position = position,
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

/* Balancing. The cut above leaves parts of up to two even shares, and a launch lasts as long as its busiest place. So
 * where contexts differ, a few other cuts are tried. The device gives each item in turn to the first place that is
 * free, which is easy to simulate, and does best with the longest first. */

static int32_t part_tokens(const decode_item *item, int32_t window) {
    return DIVIDE_UP(seen_tokens(item->position, window), item->parts);
}

/* Parts that are about equal, or all short, gain nothing. */
static bool is_uneven(const attention_work *work, int32_t window, int32_t even_tokens) {
    int64_t longest = 0, total = 0;
    for (const decode_item *item = work->items; item < work->items + work->counts.items; item++) {
        int32_t tokens = part_tokens(item, window);
        longest = MAX_OF(longest, tokens);
        total += tokens;
    }
    return longest > MAX_OF(even_tokens / 4, 8 * ITEM_COST_TOKENS) && 4 * longest * work->counts.items > 5 * total;
}

static int compare_longest_first(const void *a, const void *b, void *window) {
    const decode_item *first = a, *second = b;
    int32_t longer = part_tokens(second, *(int32_t *)window) - part_tokens(first, *(int32_t *)window);
    return longer ? longer : first->row - second->row;
}

/* `rows` has one item for each row. Cuts them into parts of at most `most_tokens`, sorts them, and counts the parts. */
static int32_t cut_rows(decode_item *rows, int32_t count, int32_t window, int32_t most_tokens) {
    int32_t parts = 0;
    for (decode_item *row = rows; row < rows + count; row++) {
        int32_t tokens = seen_tokens(row->position, window);
        row->parts = (int16_t)MIN_OF(useful_parts(tokens), DIVIDE_UP(tokens, most_tokens));
        parts += row->parts;
    }
    qsort_r(rows, count, sizeof *rows, compare_longest_first, &window);
    return parts;
}

/* In tokens. `ends` is a heap of the times at which the places become free, with the earliest on top. */
static int64_t finishing_time(const decode_item *rows, int32_t count, int32_t window, int32_t places) {
    int64_t ends[MAX_PLACES] = {0}, latest = 0;
    for (const decode_item *row = rows; row < rows + count; row++) {
        for (int32_t part = 0; part < row->parts; part++) {
            int64_t end = ends[0] + part_tokens(row, window) + ITEM_COST_TOKENS;
            int32_t at = 0;
            for (int32_t child = 1; child < places; at = child, child = 2 * at + 1) {
                child += child + 1 < places && ends[child + 1] < ends[child];
                if (ends[child] >= end) {
                    break;
                }
                ends[at] = ends[child];
            }
            ends[at] = end;
            latest = MAX_OF(latest, end);
        }
    }
    return latest;
}

static void balance_items(attention_work *work, int32_t window, int32_t wave_items, int32_t even_tokens) {
    /* Of the even share. Parts of a whole share or more are always within attention_most_work. */
    static const int32_t PERCENTS[] = {100, 55, 70, 85, 107, 115, 130, 160};
    decode_item *items = work->items;
    int32_t rows = 0, best_tokens = even_tokens;
    for (int32_t i = 0; i < work->counts.items; i += items[i].parts) {
        items[rows++] = items[i];
    }
    int64_t best_time = INT64_MAX;
    for (size_t i = 0; i < COUNT_OF(PERCENTS); i++) {
        int32_t most_tokens = (int32_t)DIVIDE_UP((int64_t)even_tokens * PERCENTS[i], 100);
        if (cut_rows(items, rows, window, most_tokens) <= rows + wave_items) {
            int64_t time = finishing_time(items, rows, window, MIN_OF(wave_items, MAX_PLACES));
            best_tokens = time < best_time ? most_tokens : best_tokens;
            best_time = MIN_OF(time, best_time);
        }
    }
    /* From the end, so that no row's item is overwritten before its turn. */
    int32_t next = work->counts.items = cut_rows(items, rows, window, best_tokens);
    while (rows-- > 0) {
        decode_item item = items[rows];
        for (item.part = (int16_t)(item.parts - 1); item.part >= 0; item.part--) {
            items[--next] = item;
        }
    }
}

void attention_plan(attention_work *out, const batch *step, int32_t group, int32_t window, int32_t wave_items) {
    const batch_sequence *end = step->sequences + step->sequence_count;
    int32_t even_tokens = even_part_tokens(step, window, wave_items), short_rows = 0;
    out->counts = (attention_counts){0};
    for (const batch_sequence *in = step->sequences; in < end; in++) {
        if (!attends_by_rows(step, in, &short_rows)) {
            add_tiles(out, in, group);
        }
    }
    out->counts.attended_tiles = out->counts.tiles;
    short_rows = 0;
    for (const batch_sequence *in = step->sequences; in < end; in++) {
        if (attends_by_rows(step, in, &short_rows)) {
            add_items(out, step, in, group, window, even_tokens);
            add_tiles(out, in, group);
        }
    }
    if (is_uneven(out, window, even_tokens)) {
        balance_items(out, window, wave_items, even_tokens);
    }
}

bool attention_has_only_items(const batch *step) {
    bool only_items = true;
    for (int32_t i = 0, short_rows = 0; i < step->sequence_count; i++) {
        only_items &= attends_by_rows(step, &step->sequences[i], &short_rows);
    }
    return only_items;
}

attention_counts attention_most_work(int32_t sequences, int32_t rows, int32_t wave_items) {
    int32_t tiles = sequences + rows / PREFILL_TILE_ROWS;
    return (attention_counts){sequences + MAX_SHORT_ROWS + wave_items, tiles, tiles};
}

attention_counts attention_most_decode_work(int32_t sequences, int32_t wave_items) {
    return (attention_counts){.items = sequences + wave_items};
}

/* Hopper's kernel takes heads that fill whole cache lines, and does not cap scores. Its copy engine sees pages of bf16
 * as one array of heads, so blocks must lie a whole number of heads apart. */
prefill_kernel attention_prefill_kernel(const attend_op *op, bool has_hopper_kernels) {
    bool is_one_array = op->kv_is_fp8 || op->block_stride % (op->heads.head_dim * sizeof(uint16_t)) == 0;
    bool is_plain = op->heads.head_dim % 64 == 0 && !op->score_cap && is_one_array;
    return has_hopper_kernels && is_plain ? PREFILL_HOPPER : PREFILL_PORTABLE;
}

/* The blocks of a cluster must lie in one part of the GPU, so clusters cannot use all of its multiprocessors. */
int32_t attention_key_splits(const attention_work *work, const attend_op *op, int32_t multiprocessors) {
    enum { MOST_SPLITS = 4, LEAST_SPLIT_TOKENS = 1024 };
    int32_t blocks = work->counts.attended_tiles * op->heads.q_heads * (op->heads.head_dim > 256 ? 2 : 1);
    int32_t splits = MIN_OF(multiprocessors * 7 / 8 / blocks, MOST_SPLITS), longest = 0;
    for (int32_t i = 0; splits > 1 && i < work->counts.attended_tiles; i++) {
        longest = MAX_OF(longest, seen_tokens(work->tiles[i].position, op->window));
    }
    return MAX_OF(MIN_OF(splits, longest / LEAST_SPLIT_TOKENS), 1);
}
