/* The part of each weight that one rank holds. Weights, adapters and the KV cache are all cut by this map, so they
 * cannot disagree. Pure: any thread may call it. */
#pragma once

#include "lib/arch/roles.h"
#include "lib/backend/operations.h"
#include "lib/base/status.h"

typedef struct {
    int32_t first, count;
} range;

typedef struct {
    range q_heads;
    range kv_heads; /* overlaps a neighbour's when a KV head's query heads span two ranks */
    range mlp_rows; /* may be empty, like vocab_rows, when a tiny model meets many ranks */
    range vocab_rows;
    range layers;
    bool embeds, samples; /* its stage is the first, which holds the embedding; the last, which holds the head */
    int32_t mlp_width;    /* mlp_rows, padded with zeros */
    int32_t vocab_width;  /* vocab_rows, padded with zeros to the same count on every rank */
    head_layout heads;
} shard;

/* Each stage of the pipeline has a run of layers, which its ranks share out. */
typedef struct {
    int32_t stage_ranks, stages;
} shard_grid;

/* `rank` counts through the stages in order. Fails if the model cannot be cut so. */
MUST_USE status shard_make(shard *out, const model_config *config, shard_grid grid, int32_t rank);

/* A rank's share of a matrix: columns of o and down, and rows of any other. */
typedef struct {
    range held;
    int32_t room; /* what they take once padded with zeros */
} shard_span;

shard_span shard_span_of(const shard *self, tensor_role matrix_role);
