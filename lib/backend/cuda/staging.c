#include "lib/backend/cuda/staging.h"

#include <string.h>

#include "lib/base/mem.h"

/* A shorter part of a context costs more to merge than it saves. */
enum { MIN_PART_TOKENS = 128, ARRAY_ALIGN_BYTES = 16 };

typedef struct {
    size_t rows, outputs, items, tiles, pages;
} offsets;

static offsets offsets_of(staging_shape shape) {
    offsets at = {.rows = ARRAY_ALIGN_BYTES}; /* after the pointer to the results */
    at.outputs = at.rows + ROUND_UP(shape.rows * sizeof(device_row), ARRAY_ALIGN_BYTES);
    at.items = at.outputs + ROUND_UP(shape.outputs * sizeof(batch_output), ARRAY_ALIGN_BYTES);
    at.tiles = at.items + shape.items * sizeof(decode_item);
    at.pages = at.tiles + shape.tiles * sizeof(prefill_tile);
    return at;
}

/* Contexts are cut into parts of about this length, so that few or unequal ones still fill the device evenly. */
static int32_t part_tokens(const staging_limits *limits, const batch *step) {
    int64_t total = 0;
    for (int32_t i = 0; i < step->sequence_count; i++) {
        total += step->sequences[i].rows == 1 ? step->sequences[i].position + 1 : 0;
    }
    return (int32_t)MAX_OF(DIVIDE_UP(total, limits->wave_items), MIN_PART_TOKENS);
}

/* Rounded down, so that a batch has at most wave_items more parts than sequences. */
static int32_t parts_of(const batch_sequence *sequence, int32_t tokens) {
    return sequence->rows == 1 ? MAX_OF((sequence->position + 1) / tokens, 1) : 0;
}

static int32_t tiles_of(const batch_sequence *sequence) {
    return sequence->rows == 1 ? 0 : DIVIDE_UP(sequence->rows, PREFILL_TILE_ROWS);
}

staging_shape staging_decode_shape(const staging_limits *limits, int32_t rows) {
    return (staging_shape){rows, rows, rows + limits->wave_items, 0};
}

staging_shape staging_exact_shape(const staging_limits *limits, const batch *step) {
    staging_shape shape = {step->rows, step->output_count, 0, 0};
    int32_t tokens = part_tokens(limits, step);
    for (int32_t i = 0; i < step->sequence_count; i++) {
        shape.items += parts_of(&step->sequences[i], tokens);
        shape.tiles += tiles_of(&step->sequences[i]);
    }
    return shape;
}

staging_shape staging_largest_shape(const staging_limits *limits) {
    const backend_limits *most = &limits->batch;
    return (staging_shape){most->max_rows, most->max_outputs, most->max_sequences + limits->wave_items,
                           most->max_sequences + most->max_rows / PREFILL_TILE_ROWS};
}

size_t staging_bytes(staging_shape shape, int32_t pages) {
    return offsets_of(shape).pages + pages * sizeof(int32_t);
}

device_batch staging_view(void *block, staging_shape shape) {
    offsets at = offsets_of(shape);
    char *base = block;
    return (device_batch){.row_count = shape.rows,
                          .output_count = shape.outputs,
                          .item_count = shape.items,
                          .tile_count = shape.tiles,
                          .results = block,
                          .rows = (device_row *)(base + at.rows),
                          .outputs = (batch_output *)(base + at.outputs),
                          .items = (decode_item *)(base + at.items),
                          .tiles = (prefill_tile *)(base + at.tiles),
                          .pages = (int32_t *)(base + at.pages)};
}

void staging_pack(void *block, staging_shape shape, const staging_limits *limits, const batch *step,
                  batch_result *results) {
    offsets at = offsets_of(shape);
    char *base = memset(block, 0, at.pages);
    *(batch_result **)block = results;

    device_row *row = (device_row *)(base + at.rows);
    decode_item *item = (decode_item *)(base + at.items);
    prefill_tile *tile = (prefill_tile *)(base + at.tiles);
    int32_t tokens = part_tokens(limits, step);
    for (int32_t s = 0; s < step->sequence_count; s++) {
        const batch_sequence *in = &step->sequences[s];
        for (int32_t i = 0; i < in->rows; i++) {
            *row++ = (device_row){step->tokens[in->first_row + i], in->slot};
        }
        for (int32_t part = 0, parts = parts_of(in, tokens); part < parts; part++) {
            *item++ = (decode_item){in->first_row, in->position, in->first_page, (int16_t)part, (int16_t)parts};
        }
        for (int32_t i = 0; i < tiles_of(in); i++) {
            int32_t done = i * PREFILL_TILE_ROWS;
            *tile++ = (prefill_tile){in->first_row + done, MIN_OF(in->rows - done, PREFILL_TILE_ROWS),
                                     in->position + done, in->first_page};
        }
    }
    batch_output *outputs = (batch_output *)(base + at.outputs);
    for (int32_t i = 0; i < shape.outputs; i++) {
        outputs[i] = i < step->output_count ? step->outputs[i] : (batch_output){.slot = -1};
    }
    if (step->page_count) {
        memcpy(base + at.pages, step->pages, step->page_count * sizeof *step->pages);
    }
}
