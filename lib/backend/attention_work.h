/* Which of a GPU's attention kernels takes each row of a batch, and how the work is cut into thread blocks. The lists
 * are plain data that the kernels read. Pure, and free of CUDA: any thread may call these. */
#pragma once

#include "lib/backend/attend.h"

enum {
    PREFILL_TILE_ROWS = 128,
    DECODE_MAX_ROWS = BATCH_MAX_MOVING_ROWS, /* no longer sequence has its rows as decode items */
};

/* One part of what one row sees, for the decode kernel. A row's parts are adjacent, but rows are in no order. The
 * rows of one sequence are cut about alike and run side by side, so that they share its pages in the L2 cache. */
typedef struct {
    int32_t row;
    int32_t position;    /* the last that it sees; its own, unless it is `rotated` and sees its block */
    int32_t origin;      /* its sequence's, in the group */
    int16_t part, parts; /* no parts: padding */
    bool rotated;        /* it is a row of a tile, so its queries are rotated and its key and value stored already */
    bool short_rope;
} decode_item;

/* Up to PREFILL_TILE_ROWS rows of a sequence with several. */
typedef struct {
    int32_t first_row, rows, position, origin;
    bool short_rope;
} prefill_tile;

typedef struct {
    int32_t items, tiles;
    int32_t attended_tiles; /* the first so many; the others are so short that their rows are decode items */
} attention_counts;

/* The lists of one cache group, in the caller's memory. */
typedef struct {
    attention_counts counts;
    decode_item *items;
    prefill_tile *tiles;
} attention_work;

/* Fills lists that have room for attention_most_work. `window` is that of the group, and `wave_items` is how many
 * decode items the device runs at once. Contexts are cut by their nominal lengths, and settling only makes them longer.
 */
void attention_plan(attention_work *out, const batch *step, int32_t group, int32_t window, int32_t wave_items);
/* Whether all of its rows become decode items. */
bool attention_has_only_items(const batch *step);
/* No batch of so many sequences and rows needs more, but that one with `sees_block` may add an item for each row. */
attention_counts attention_most_work(int32_t sequences, int32_t rows, int32_t wave_items);
/* The same for sequences that have one row each. */
attention_counts attention_most_decode_work(int32_t sequences, int32_t wave_items);

typedef enum { PREFILL_PORTABLE, PREFILL_HOPPER } prefill_kernel;

/* Which kernel attends for the attended tiles. */
prefill_kernel attention_prefill_kernel(const attend_op *op, bool has_hopper_kernels);
/* Among how many thread blocks Hopper's kernel splits each attended tile's keys, so that few tiles still fill the GPU.
 */
int32_t attention_key_splits(const attention_work *work, const attend_op *op, int32_t multiprocessors);
