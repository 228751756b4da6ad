#include "lib/backend/cuda/runtime/staging.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/mem.h"

enum {
    /* A block reads a part of QUICK_TOKENS in one go. Beyond QUICK_PARTS, merging costs more than a second go. */
    QUICK_TOKENS = 64,
    QUICK_PARTS = 16,
    /* So few rows, such as a token and its drafts, attend faster as decodes, which split a long context. */
    SHORT_SEQUENCE_ROWS = 8,
    MAX_SHORT_ROWS = 256,
    /* Few rows of one adapter are spread over more tiles than they need, so as to reach more of the device. */
    LEAST_ADAPTER_TILES = 32,
    ARRAY_ALIGN_BYTES = 16,
};

void staging_init(staging *self, const backend_limits *limits, int32_t wave_items) {
    *self = (staging){.limits = *limits, .wave_items = wave_items};
    staging_shape most = staging_largest_shape(self);
    self->rows = mem_alloc(most.rows, sizeof *self->rows);
    self->items = mem_alloc(most.items, sizeof *self->items);
    self->tiles = mem_alloc(most.tiles, sizeof *self->tiles);
    self->short_tiles = mem_alloc(most.tiles, sizeof *self->short_tiles);
    self->row_adapter_tiles = mem_alloc(most.row_adapter_tiles, sizeof *self->row_adapter_tiles);
    self->output_adapter_tiles = mem_alloc(most.output_adapter_tiles, sizeof *self->output_adapter_tiles);
    self->sort_keys = mem_alloc(MAX_OF(most.rows, most.outputs), sizeof *self->sort_keys);
}

void staging_free(staging *self) {
    free(self->rows);
    free(self->items);
    free(self->tiles);
    free(self->short_tiles);
    free(self->row_adapter_tiles);
    free(self->output_adapter_tiles);
    free(self->sort_keys);
}

/* `short_rows` counts those of the sequences before. */
static bool attends_by_rows(const batch_sequence *sequence, int32_t *short_rows) {
    bool is_short = sequence->rows > 1 && sequence->rows <= MIN_OF(SHORT_SEQUENCE_ROWS, MAX_SHORT_ROWS - *short_rows);
    *short_rows += is_short ? sequence->rows : 0;
    return is_short || sequence->rows == 1;
}

/* Contexts are cut into parts no shorter than this, so that few or unequal ones still fill the device evenly. */
static int32_t even_part_tokens(const staging *self, const batch *step) {
    int64_t total = 1;
    int32_t short_rows = 0;
    for (const batch_sequence *in = step->sequences; in < step->sequences + step->sequence_count; in++) {
        total += attends_by_rows(in, &short_rows) ? (int64_t)in->rows * (in->position + in->rows) : 0;
    }
    return (int32_t)DIVIDE_UP(total, self->wave_items);
}

/* The even share is rounded down, so that a batch has at most wave_items more parts than rows. */
static void add_items(staging *self, const batch_sequence *sequence, int32_t even_tokens) {
    for (int32_t i = 0; i < sequence->rows; i++) {
        int32_t tokens = sequence->position + i + 1;
        int32_t useful = MAX_OF(MIN_OF(DIVIDE_UP(tokens, QUICK_TOKENS), QUICK_PARTS), tokens / (2 * QUICK_TOKENS));
        int32_t parts = MIN_OF(useful, MAX_OF(tokens / even_tokens, 1));
        for (int32_t part = 0; part < parts; part++) {
            self->items[self->shape.items++] = (decode_item){.row = sequence->first_row + i,
                                                             .position = tokens - 1,
                                                             .first_page = sequence->first_page,
                                                             .part = (int16_t)part,
                                                             .parts = (int16_t)parts,
                                                             .rotated = sequence->rows > 1,
                                                             .short_rope = sequence->short_rope};
        }
    }
}

static void plan_attention(staging *self, const batch *step) {
    int32_t even_tokens = even_part_tokens(self, step), short_rows = 0, short_tiles = 0;
    for (const batch_sequence *in = step->sequences; in < step->sequences + step->sequence_count; in++) {
        bool by_rows = attends_by_rows(in, &short_rows);
        if (by_rows) {
            add_items(self, in, even_tokens);
        }
        for (int32_t done = 0; in->rows > 1 && done < in->rows; done += PREFILL_TILE_ROWS) {
            prefill_tile *tile =
                by_rows ? &self->short_tiles[short_tiles++] : &self->tiles[self->shape.attended_tiles++];
            *tile = (prefill_tile){in->first_row + done, MIN_OF(in->rows - done, PREFILL_TILE_ROWS),
                                   in->position + done, in->first_page, in->short_rope};
        }
    }
    memcpy(self->tiles + self->shape.attended_tiles, self->short_tiles, short_tiles * sizeof *self->tiles);
    self->shape.tiles = self->shape.attended_tiles + short_tiles;
}

static int compare_keys(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

/* Of the rows themselves, or of `outputs` if that is not NULL. Returns the count of tiles. */
static int32_t group_by_adapter(staging *self, adapter_tile *tiles, int32_t count, const batch_output *outputs) {
    for (int32_t i = 0; i < count; i++) {
        self->sort_keys[i] = (uint64_t)self->rows[outputs ? outputs[i].row : i].adapter << 32 | (uint32_t)i;
    }
    qsort(self->sort_keys, count, sizeof *self->sort_keys, compare_keys);
    int32_t made = 0, places = MAX_OF(DIVIDE_UP(count, LEAST_ADAPTER_TILES), 2);
    for (int32_t i = 0; i < count; made++) {
        adapter_tile *tile = &tiles[made];
        tile->adapter = (int32_t)(self->sort_keys[i] >> 32);
        for (int32_t place = 0; place < ADAPTER_TILE_ROWS; place++) {
            bool belongs = place < places && i < count && (int32_t)(self->sort_keys[i] >> 32) == tile->adapter;
            tile->rows[place] = belongs ? (int32_t)(self->sort_keys[i++] & UINT32_MAX) : -1;
        }
    }
    return made;
}

void staging_plan(staging *self, const batch *step) {
    self->shape = (staging_shape){.rows = step->rows, .outputs = step->output_count};
    bool adapted = false;
    for (const batch_sequence *in = step->sequences; in < step->sequences + step->sequence_count; in++) {
        adapted |= in->adapter != ADAPTER_NONE && self->limits.max_adapter_rank;
        for (int32_t row = in->first_row; row < in->first_row + in->rows; row++) {
            self->rows[row] = (device_row){step->tokens[row], in->slot, in->adapter, in->position + row - in->first_row,
                                           in->short_rope};
        }
    }
    plan_attention(self, step);
    if (adapted) {
        self->shape.row_adapter_tiles = group_by_adapter(self, self->row_adapter_tiles, step->rows, NULL);
        self->shape.output_adapter_tiles =
            group_by_adapter(self, self->output_adapter_tiles, step->output_count, step->outputs);
    }
}

staging_shape staging_decode_shape(const staging *self, int32_t rows, bool adapted) {
    return (staging_shape){rows, rows, rows + self->wave_items, 0, 0, adapted ? rows : 0, adapted ? rows : 0};
}

staging_shape staging_largest_shape(const staging *self) {
    const backend_limits *most = &self->limits;
    int32_t tiles = most->max_sequences + most->max_rows / PREFILL_TILE_ROWS, adapted = most->max_adapter_rank > 0;
    return (staging_shape){
        .rows = most->max_rows,
        .outputs = most->max_outputs,
        .items = most->max_sequences + MAX_SHORT_ROWS + self->wave_items,
        .tiles = tiles,
        .attended_tiles = tiles,
        .row_adapter_tiles = adapted * (most->max_sequences + most->max_rows / ADAPTER_TILE_ROWS + LEAST_ADAPTER_TILES),
        .output_adapter_tiles = adapted * most->max_outputs};
}

typedef struct {
    size_t rows, outputs, items, tiles, row_adapter_tiles, output_adapter_tiles, pages;
} offsets;

static size_t after(size_t start, int32_t count, size_t size) {
    return start + ROUND_UP(count * size, ARRAY_ALIGN_BYTES);
}

static offsets offsets_of(staging_shape shape) {
    offsets at = {.rows = after(0, 1, sizeof(batch_result *))};
    at.outputs = after(at.rows, shape.rows, sizeof(device_row));
    at.items = after(at.outputs, shape.outputs, sizeof(batch_output));
    at.tiles = after(at.items, shape.items, sizeof(decode_item));
    at.row_adapter_tiles = after(at.tiles, shape.tiles, sizeof(prefill_tile));
    at.output_adapter_tiles = after(at.row_adapter_tiles, shape.row_adapter_tiles, sizeof(adapter_tile));
    at.pages = after(at.output_adapter_tiles, shape.output_adapter_tiles, sizeof(adapter_tile));
    return at;
}

size_t staging_bytes(staging_shape shape, int32_t pages) {
    return offsets_of(shape).pages + pages * sizeof(int32_t);
}

device_batch staging_view(void *block, staging_shape shape) {
    offsets at = offsets_of(shape);
    char *base = block;
    return (device_batch){
        .row_count = shape.rows,
        .output_count = shape.outputs,
        .item_count = shape.items,
        .tile_count = shape.tiles,
        .attended_tiles = shape.attended_tiles,
        .adapted_rows = {(adapter_tile *)(base + at.row_adapter_tiles), shape.row_adapter_tiles},
        .adapted_outputs = {(adapter_tile *)(base + at.output_adapter_tiles), shape.output_adapter_tiles},
        .results = block,
        .rows = (device_row *)(base + at.rows),
        .outputs = (batch_output *)(base + at.outputs),
        .items = (decode_item *)(base + at.items),
        .tiles = (prefill_tile *)(base + at.tiles),
        .pages = (int32_t *)(base + at.pages)};
}

static void pack_adapter_tiles(adapter_tile *to, int32_t room, const adapter_tile *from, int32_t count) {
    memcpy(to, from, count * sizeof *to);
    for (adapter_tile *padding = to + count; padding < to + room; padding++) {
        memset(padding->rows, -1, sizeof padding->rows);
    }
}

void staging_pack(const staging *self, void *block, staging_shape shape, const batch *step, batch_result *results) {
    offsets at = offsets_of(shape);
    char *base = memset(block, 0, at.pages);
    *(batch_result **)block = results;
    memcpy(base + at.rows, self->rows, self->shape.rows * sizeof *self->rows);
    memcpy(base + at.items, self->items, self->shape.items * sizeof *self->items);
    memcpy(base + at.tiles, self->tiles, self->shape.tiles * sizeof *self->tiles);
    pack_adapter_tiles((adapter_tile *)(base + at.row_adapter_tiles), shape.row_adapter_tiles, self->row_adapter_tiles,
                       self->shape.row_adapter_tiles);
    pack_adapter_tiles((adapter_tile *)(base + at.output_adapter_tiles), shape.output_adapter_tiles,
                       self->output_adapter_tiles, self->shape.output_adapter_tiles);
    batch_output *outputs = (batch_output *)(base + at.outputs);
    for (int32_t i = 0; i < shape.outputs; i++) {
        outputs[i] = i < step->output_count ? step->outputs[i] : (batch_output){.slot = -1};
    }
    if (step->page_count) {
        memcpy(base + at.pages, step->pages, step->page_count * sizeof *step->pages);
    }
}
