/* The part of a model that one rank holds. Weights, adapters and the KV cache are all cut by shard_cut, so they cannot
 * disagree. Pure: any thread may call these. */
#pragma once

#include "lib/arch/tensors.h"
#include "lib/base/vec.h"

typedef struct {
    int32_t first, count;
} range;

enum { SHARD_USUAL_TOKENS = -1 };

/* Each stage of the pipeline has a run of layers, whose tensors its tp_size ranks share out. */
typedef struct {
    int32_t tp_size, stages;
    int32_t expert_parallel; /* as world.expert_parallel, so it divides tp_size; 0 to choose it from the shapes */
    int32_t added_tokens;    /* as lora.max_added_tokens, with 0 for no room and SHARD_USUAL_TOKENS for the default */
} shard_grid;

typedef struct {
    int32_t tp_rank, tp_size;
    int32_t stages; /* of the whole pipeline */
    /* A stage's ranks form this many equal runs. Each run is dealt a range of the experts, and its ranks share out the
     * width of those. It is 1 for a model without experts. */
    int32_t expert_parallel;
    int32_t scale_block;  /* the longest run of a matrix's inputs that share a scale; 0 if there are no such blocks */
    int32_t added_tokens; /* the vocabulary is padded with at least so many rows of zeros, for adapters' tokens */
    range layers;
    bool embeds;  /* its stage is the first, which holds the embedding */
    bool samples; /* its stage is the last, which holds the head */
} shard;

/* `rank` counts through the stages in order. Fails if the model cannot be cut so. */
MUST_USE status shard_make(shard *out, const architecture *model, shard_grid grid, int32_t rank);

/* The drafter's part on the rank that has the target's part `of_target`. The last stage holds all of a drafter, and the
 * others nothing. A matrix that it borrows is cut as the target's is. Fails if it cannot be cut so. */
MUST_USE status shard_make_drafter(shard *out, const architecture *drafter, const shard *of_target);

/* How many tokens an adapter may have beyond the model's. */
int32_t shard_added_tokens(const architecture *model, shard_grid grid);

/* The most tokens that any adapter may have. */
static inline int32_t shard_vocabulary_room(const shard *self, const architecture *model) {
    return model->spec.vocab_size + self->added_tokens;
}

bool shard_holds_block(const shard *self, int32_t block);
/* Whether the rank has memory for the tensor, if only for padding. Of an expert's tensor it may still have no expert.
 */
bool shard_holds(const shard *self, const tensor_spec *tensor);
/* For a tensor that it holds. Where ranks share out the columns, their results are summed, so only the first of them
 * adds the bias. */
bool shard_holds_bias(const shard *self, const tensor_spec *tensor);
/* The rank's range of a layer's `count` experts, which may be empty. A tensor whose `experts` is 0 counts as one
 * matrix, which every rank has. */
range shard_experts(const shard *self, int32_t count);

/* A rank's share of a tensor's rows or columns, which is the same in each of its experts. */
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
