/* The part of a model that one rank holds. Weights, adapters and the KV cache are all cut by shard_cut, so they cannot
 * disagree. Pure: any thread may call these. */
#pragma once

#include "lib/arch/tensors.h"
#include "lib/base/vec.h"

typedef struct {
    int32_t first, count;
} range;

/* Each stage of the pipeline has a run of layers, whose tensors its tp_size ranks share out. */
typedef struct {
    int32_t tp_size, stages;
} shard_grid;

typedef struct {
    int32_t tp_rank, tp_size;
    int32_t stages; /* of the whole pipeline */
    range layers;
    bool embeds;  /* its stage is the first, which holds the embedding */
    bool samples; /* its stage is the last, which holds the head */
} shard;

/* `rank` counts through the stages in order. Fails if the model cannot be cut so. */
MUST_USE status shard_make(shard *out, const architecture *model, shard_grid grid, int32_t rank);

bool shard_holds_block(const shard *self, int32_t block);
/* Whether the rank has memory for the tensor, if only for padding. */
bool shard_holds(const shard *self, const tensor_spec *tensor);

/* A rank's share of a tensor's rows or columns. */
typedef struct {
    range held;   /* may be empty when a tiny model meets many ranks; neighbours may both hold a KV head */
    int32_t room; /* what they take once they are padded with zeros */
} shard_span;

shard_span shard_cut(const shard *self, const tensor_cut *cut, int32_t size);
shard_span shard_rows(const shard *self, const tensor_spec *tensor);
shard_span shard_columns(const shard *self, const tensor_spec *tensor);

typedef struct {
    const char *name; /* static, such as "KV heads" */
    range held;
} shard_share;

typedef VEC(shard_share) shard_shares;

/* For reports: the rank's layers, and then its range of everything that the model's cuts name, from the first tensor
 * with each. All ranks list the same names. The caller frees the list. */
shard_shares shard_describe(const shard *self, const architecture *model);
