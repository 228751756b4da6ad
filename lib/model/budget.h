/* How a rank spends its device's memory, worked out before anything is loaded. Pure: any thread may call it. */
#pragma once

#include "lib/arch/shard.h"
#include "lib/backend/backend.h"
#include "lib/model/kv_cache.h"
#include "proto/settings.h"

typedef struct {
    engine_settings settings;
    /* After a recovery: the context of the first ranks, which clients rely on, and for which a part of the reserve may
     * be spent. Otherwise 0. */
    int32_t promised_context;
    /* The ranks on this rank's device, itself included: of all replicas, and of its own world. 0 counts as 1. */
    int32_t ranks_on_device, world_ranks_on_device;
    size_t allowed_bytes;        /* its part of a device that replicas share, or 0 */
    bool unified_memory;         /* the device's memory is the host's, so the KV cache is sized as there */
    bool lacks_fp8_gemm;         /* the device has no `multiplies_fp8` */
    const architecture *drafter; /* or NULL; model_open takes it from the checkpoint */
} budget_request;

/* What the GEMMs of a rank's weights need beside their activations' values. */
typedef struct {
    bool take_codes;             /* those with FORMAT_FP8_ROWS multiply in FP8 */
    bool quantize_blocks;        /* those with FORMAT_FP8_BLOCKS are asked to */
    size_t weight_scratch_bytes; /* for the largest matrix that must be dequantized */
} gemm_needs;

typedef struct {
    size_t weight_bytes;
    size_t drafter_bytes;   /* those of them that are the drafter's */
    size_t buffer_bytes;    /* activations, logits and sampling state */
    size_t exchanged_bytes; /* those of them that pass between ranks */
    size_t adapter_bytes;   /* the pool, with its unused first unit */
    size_t reserve_bytes;   /* left free for the backend's libraries and graphs */
    gemm_needs gemms, drafter_gemms;
    kv_layout kv;             /* the drafter's layers follow the model's */
    int32_t tentative_rows;   /* that a recurrent state has room for */
    int32_t max_adapter_rank; /* as the kernels pad it; 0 without a pool */
    plan_limits limits;       /* kv_blocks and max_context are this rank's own until budget_agree */
    bool has_room_for_twin;   /* what is left of the rank's share would hold the same again, as for new weights */
} budget;

/* A model or its drafter, with one rank's part of it. Where there is no drafter, its `model` is NULL. */
typedef struct {
    const architecture *model;
    shard part;
} held_model;

/* For a shard_grid. */
static inline int32_t budget_added_tokens(const engine_settings *settings) {
    return !settings->has_adapters ? 0 : settings->max_added_tokens ? settings->max_added_tokens : SHARD_USUAL_TOKENS;
}

static inline size_t budget_kv_bytes(const budget *self) {
    return kv_block_bytes(&self->kv) * self->limits.kv_blocks;
}

/* What PLAN_PAGE_TOKENS positions take in all of the rank's layers. */
static inline size_t budget_page_bytes(const budget *self) {
    return kv_block_bytes(&self->kv) * plan_page_blocks(&self->limits);
}

/* What one sequence's recurrent state takes; 0 without such layers. */
static inline size_t budget_state_bytes(const budget *self) {
    return kv_block_bytes(&self->kv) * self->limits.state_blocks;
}

/* A rank's share of its device: an even part of what is free for its world, but no more than replicas and
 * world.memory_share leave it. */
size_t budget_share(const backend_device *device, backend_kind kind, const budget_request *request);

/* `free_bytes` is this rank's share of its device; if that is too little, the error gives free against needed memory.
 * SIZE_MAX stands for a device that is not at hand. */
MUST_USE status budget_make(budget *out, const architecture *model, const shard *part, backend_kind kind,
                            const budget_request *request, size_t free_bytes);

/* Whether `model.quantization` changes any of the model's weights as they are loaded. */
bool budget_quantizes_weights(const architecture *model, const engine_settings *settings);

/* Takes the smallest count of blocks of any rank. A default context that no longer fits is lowered, which the caller
 * sees by comparing it with the model's; an explicit or promised one is refused with the size that fits. So is any
 * lowering with a drafter that the operator did not ask for. */
MUST_USE status budget_agree(budget *self, const budget_request *request, int32_t kv_blocks);
