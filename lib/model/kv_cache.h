/* Where a rank's layers keep their keys and values: the groups of proto/plan.h, and what lies in a block.
 *
 * Layers with the same window form a group. A block holds one page of `block_layers` layers, so one page of a group
 * takes a block for every so many of its layers: those are its tables. The memory is [block_layers, blocks, a layer's
 * page], so that to a kernel a layer is only a base address, a group and a table.
 *
 * The groups follow from the whole model, so they are the same on every rank. A layout is plain data, and any thread
 * may call these. */
#pragma once

#include "lib/arch/spec.h"
#include "lib/base/status.h"
#include "proto/plan.h"

/* What one layer keeps. */
typedef struct {
    int32_t stage;     /* of the pipeline, which holds it */
    int32_t window;    /* 0: every position */
    size_t page_bytes; /* for PLAN_PAGE_TOKENS positions; only read for the rank's own layers */
} kv_need;

typedef struct {
    int32_t group, table;
    int32_t block_layer; /* which of a block's layers it is */
} kv_place;

typedef struct {
    int32_t block_layers;
    size_t layer_page_bytes;
    kv_place places[MODEL_MAX_LAYERS]; /* by the model's layers; a table and a block_layer only for the rank's own */
} kv_layout;

/* Lays out the layers of `stage`, and sets the groups of `limits`. Where windows would save no memory at its
 * max_context, there is one full group. */
MUST_USE status kv_layout_make(kv_layout *out, plan_limits *limits, const kv_need *layers, int32_t layer_count,
                               int32_t stage);

static inline size_t kv_block_bytes(const kv_layout *self) {
    return self->block_layers * self->layer_page_bytes;
}

/* Where a layer's part of block 0 starts, in a cache of so many blocks. */
static inline size_t kv_layer_offset(const kv_layout *self, int32_t layer, int32_t blocks) {
    return self->places[layer].block_layer * self->layer_page_bytes * blocks;
}

/* The longest context, up to max_context, for which kv_blocks hold one sequence at its peak. */
int32_t kv_longest_context(const plan_limits *limits);
/* How many sequences of max_context tokens kv_blocks hold at once, while one of them is still in its prefill. */
int64_t kv_whole_sequences(const plan_limits *limits);
/* The most entries that a plan's `blocks` can have. Sequences may share blocks, so kv_blocks is no bound. */
int64_t kv_most_plan_blocks(const plan_limits *limits);
