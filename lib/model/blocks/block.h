/* What a kind of block is. Each kind is one file of this folder, which declares its tensors, says what memory it needs,
 * and runs. The residual, the norms around a block and the sum over ranks are the forward pass's job, so a block only
 * turns its input into this rank's term of its output.
 *
 * `declare`, `check` and `needs` are pure. `run` is called only by the thread that submits steps. */
#pragma once

#include "lib/model/network.h"

/* A block's tensors are numbered by slot. Those of its own kind start with the matrix that reads its input. The last
 * slots of a feed-forward block are layer_end.h's. */
enum { SLOT_NORM_BEFORE, SLOT_NORM_AFTER, SLOT_FIRST_OWN, SLOT_LAYER_END = BLOCK_MAX_SLOTS - 6 };

/* A rank's rows of a TENSOR_GATES are padded to this. */
enum { BLOCK_GATES_MULTIPLE = ADAPTER_PART_MULTIPLE };

/* What a block needs on one rank. */
typedef struct {
    /* The columns that it uses of the scratch activations, which all blocks share. */
    int32_t wide_columns, inner_columns, gate_columns;
    /* What it keeps in the KV cache for each position. A block without kv_heads keeps nothing. */
    head_layout heads;
    int32_t window; /* how many of the last positions it reads; 0 for all */
    bool shares_kv; /* it reads the pages of the last earlier layer with its window that has some, and keeps none */
    /* What a block of another kind keeps there instead; otherwise zeros. */
    latent_layout latent;
    delta_layout delta;
    /* Of a block that routes its rows; otherwise zeros. The width is this rank's, with padding. */
    int32_t expert_count, chosen_experts, expert_width;
} block_needs;

/* One run of a block. */
typedef struct {
    const network *net;
    const block_spec *spec;
    const weight *weights; /* by slot */
    int32_t layer;         /* counted from the model's first */
    /* The forward pass has begun the block's first GEMM, with its input and any norm, and its last, with where the
     * result goes. block_gemm gives each the rest. */
    gemm_op first, last;
    bool only_stores; /* a drafter's mixer is only to extend its KV cache, and has no result */
} block_call;

typedef struct {
    /* Fills the slots from SLOT_FIRST_OWN on, which are zeroed. */
    void (*declare)(tensor_spec *slots, const model_spec *model, const block_spec *spec);
    /* Fails if the backend has no kernel for it with weights of this format. NULL if that cannot happen. */
    status (*check)(const block_spec *spec, backend_kind kind, const format_info *format);
    block_needs (*needs)(const block_spec *spec, const shard *part);
    status (*run)(const block_call *call);
    /* What it uses of the buffers' `mixer_scratch`; NULL for none. */
    size_t (*scratch_bytes)(const block_spec *spec, const shard *part, backend_kind kind, const budget *plan);
} block_type;

extern const block_type attention_block, latent_block, delta_block, mlp_block, experts_block;

const block_type *block_type_of(const block_spec *spec);

/* For `declare`. A norm of kind NORM_NONE gives an empty slot. */
tensor_spec block_declare_norm(const char *role, norm_spec norm, tensor_extent size);
/* A matrix with a few outputs for each row, which a rank pads so that any GEMM can take it. */
tensor_spec block_declare_gates(const char *role, const model_spec *model, tensor_extent outputs, tensor_cut cut);
tensor_extent block_hidden_extent(const model_spec *model);

/* For `run`. A norm with its loaded gains and bias. */
norm_params block_norm(norm_spec norm, const weight *gains);
/* One of the buffers, with its codes only if this reader would take them, so that none are made in vain. */
activation block_activation_for(activation buffer, const weight *reader);
/* Gives `op` this weight, its bias, its adapters and the scratch that it needs. */
gemm_op block_gemm_op(const network *net, gemm_op op, const weight *by);
/* Runs that. */
MUST_USE status block_gemm(const network *net, gemm_op op, const weight *by);
/* The same for a GEMM that reads the buffer `inner`, whose maker has left only its values. */
MUST_USE status block_project_inner(const network *net, gemm_op op, const weight *by);
/* Sums one of the exchanged buffers over the stage's ranks, in place. Collective. */
MUST_USE status block_sum_ranks(const network *net, void *rows, int32_t width);
