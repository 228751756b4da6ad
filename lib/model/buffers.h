/* What a rank keeps in backend memory besides weights and KV: a step's activations, and each slot's sampling state.
 *
 * A drafter runs when the model has sampled, so the two share these, and each is as large as either needs. The drafter
 * finds the model's last residual still in place. */
#pragma once

#include "lib/model/budget.h"
#include "lib/model/carver.h"

typedef struct {
    void *residual;     /* [rows, hidden] */
    void *partial;      /* [rows, hidden]: this rank's term of a sum over ranks */
    void *branch;       /* the same for experts that are normed apart from the MLP beside them, or NULL */
    void *layer_inputs; /* [rows, layers, their width] in a model with per-layer embeddings, or NULL */
    void *taps;         /* [rows, taps, hidden]: the model's residual at the layers that its drafter reads, or NULL */
    void *carried;      /* [rows, hidden]: the residual of a drafter's passes that draft, or NULL */
    activation normed;  /* [rows, hidden]; like `inner`, it has codes only if the budget says so */
    /* Scratch for whichever block runs, as wide as the widest needs. */
    void *wide;           /* what a block's first GEMM computes, and any GEMM before its epilogue */
    activation inner;     /* what its last GEMM reads */
    void *gates;          /* what a GEMM with a TENSOR_GATES computes, or NULL */
    void *weight_scratch; /* where a GPU dequantizes one matrix at a time, or NULL */
    void *block_scratch;  /* where a GEMM quantizes its input in blocks, or NULL */
    void *mixer_scratch;  /* for whichever block runs, or NULL; see block_type */
    /* Only on a rank whose layers have experts. */
    row_routes routes; /* with room for the layer that chooses most */
    void *experts_scratch;
    struct {
        float *frequencies, *short_frequencies;
    } ropes[MODEL_MAX_ROPES]; /* copies of the spec's */
    int32_t *last_tokens;     /* [slots] */
    float *pooled_totals;     /* [slots, hidden], only on the rank that pools */
    /* The rest only on the last stage of a model with a head. */
    float *logits;       /* [outputs, vocab_width] */
    float *gathered;     /* [tp_size, outputs, vocab_width] */
    uint32_t *marks;     /* [slots, tp_size * vocab_width] */
    float *biases;       /* [slots, SAMPLING_BIAS_SLOTS] */
    int32_t *token_map;  /* [head_tokens] of a drafter that maps them; otherwise NULL */
    uint32_t *masks;     /* [buffers_mask_count, sampling_mask_words(vocab_size)] */
    uint32_t *own_masks; /* the same with the tokens that adapters may add, for sequences with their own vocabulary */
} buffers;

/* The two allocations that they are cut from. With NULL bases, they are only measured. */
typedef struct {
    carver own;
    carver exchanged; /* what passes between ranks, laid out alike on all of a stage; empty in a world of one */
} buffer_memory;

/* Every rank of the last stage ends up with all rows, and only the first one's results are used. */
static inline bool rank_pools(const architecture *model, const shard *part) {
    return model->spec.head.pooling != POOLING_NONE && part->samples && part->tp_rank == 0;
}

static inline bool rank_samples(const architecture *model, const shard *part) {
    return part->samples && !model->lacks_head;
}

/* A mask for each slot, and then those of drafts. */
static inline int32_t buffers_mask_count(const plan_limits *limits) {
    return limits->max_sequences + PLAN_DRAFT_MASKS;
}

/* `of_drafter` is left alone on a rank that holds none. Of the plan it reads the limits, the GEMMs' needs, the states'
 * tentative rows and the adapters' rank. */
void buffers_carve(buffers *out, buffers *of_drafter, buffer_memory *memory, const held_model *target,
                   const held_model *drafter, backend_kind kind, const budget *plan);
