/* Where a rank's layers keep their keys and values, and their recurrent states: the groups of proto/plan.h, and what
 * lies in a block.
 *
 * The memory is [planes, blocks, cell_bytes], so a block is one cell in each plane. A cell holds a page of one layer,
 * or of several if theirs are smaller than those of other layers. Layers with the same window form a group. One page of
 * a group takes a block for every `planes` cells that its layers fill: those are its tables. So to a kernel a layer is
 * only a base address, a stride, a group and a table.
 *
 * The recurrent layers' states are cut into small pieces, which fill the cells of state_blocks blocks (state_place). So
 * any block can serve a page or a state.
 *
 * A drafter's layers count as further layers of the last stage, so their KV lives and dies with the model's pages, and
 * their recurrent state with the model's.
 *
 * The groups follow from all ranks' parts of the whole model, so they are the same on every rank. The size of a block
 * is the rank's own. A layout is plain data, and any thread may call these. */
#pragma once

#include "lib/arch/spec.h"
#include "lib/base/status.h"
#include "proto/plan.h"

typedef enum {
    KV_PAGES,
    KV_SHARED_PAGES, /* it reads those of the last earlier layer with its window that has its own */
    KV_STATE,
} kv_kind;

/* What one layer keeps on one rank of its stage. */
typedef struct {
    int32_t stage;  /* of the pipeline, which holds it */
    int32_t window; /* 0: every position */
    size_t bytes;   /* of a page of PLAN_PAGE_TOKENS positions, or of one piece of a state */
    kv_kind kind;
    int32_t pieces; /* of a state */
    /* Its pages stay when they have left its window. A drafter's do, since it may have to catch up from any position.
     */
    bool keeps_all;
} kv_need;

typedef struct {
    const kv_need *layers; /* [tp_size, layer_count]; the ranks differ only in `bytes` and `pieces` */
    int32_t layer_count, tp_size;
} kv_model;

/* A layer with KV_SHARED_PAGES has the place of the one whose pages it reads. */
typedef struct {
    kv_kind kind;
    int32_t group, table; /* the group is -1 for a state */
    int32_t plane;
    int32_t offset;      /* of a page in its cell, in bytes; of a layer's first piece in a state, in pieces */
    int32_t cell_pieces; /* of a state: how many of the layer's pieces a cell holds */
} kv_place;

typedef struct {
    int32_t planes;
    size_t cell_bytes;
    kv_place places[MODEL_MAX_LAYERS]; /* by the model's layers; more than a kind and a group only for the rank's own */
} kv_layout;

/* Lays out one rank's layers, and sets the groups and state_blocks of `limits`. Where windows would save no memory at
 * its max_context, there is one full group. */
MUST_USE status kv_layout_make(kv_layout *out, plan_limits *limits, kv_model model, int32_t stage, int32_t tp_rank);

static inline size_t kv_block_bytes(const kv_layout *self) {
    return self->planes * self->cell_bytes;
}

/* Where a layer's page in block 0 starts, in a cache of so many blocks. */
static inline size_t kv_layer_offset(const kv_layout *self, int32_t layer, int32_t blocks) {
    return self->places[layer].plane * self->cell_bytes * blocks + self->places[layer].offset;
}

/* The longest context, up to max_context, for which kv_blocks hold one sequence at its peak. */
int32_t kv_longest_context(const plan_limits *limits);
/* How many sequences of max_context tokens kv_blocks hold at once, while one of them is still in its prefill. */
int64_t kv_whole_sequences(const plan_limits *limits);
/* The most entries that a plan's `blocks` can have. Sequences may share blocks, so kv_blocks is no bound. */
int64_t kv_most_plan_blocks(const plan_limits *limits);
