/* Queues the kernels of attention, as the lists of the batch being queued need them. */
#include <assert.h>

#include "lib/backend/cuda/attention/launchers.h"
#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

static int32_t head_blocks_of(const head_layout *heads) {
    return heads->group ? decode_head_blocks(heads) : 0;
}

static int32_t wave_items_of(const head_layout *heads, int32_t multiprocessors) {
    int32_t resident_blocks = multiprocessors * DECODE_BLOCKS_PER_SM(heads->head_dim);
    return MAX_OF(resident_blocks / MAX_OF(head_blocks_of(heads), 1), 1);
}

static int32_t item_floats_of(const head_layout *heads) {
    return heads->q_heads * (heads->head_dim + DECODE_PARTIAL_EXTRA);
}

/* The scratch holds either layout of heads. The limits do not say which one a cache group has, and a wrong guess costs
 * only speed: contexts without a bound get the finer split, which they need most, and windows the coarser. */
attention_room attention_room_for(const backend_limits *limits, int32_t multiprocessors) {
    const head_layout *one = &limits->heads, *other = limits->other_heads.group ? &limits->other_heads : one;
    attention_room room = {.item_floats = MAX_OF(item_floats_of(one), item_floats_of(other)),
                           .item_arrivals = MAX_OF(head_blocks_of(one), head_blocks_of(other)),
                           .head_dim = MAX_OF(one->head_dim, other->head_dim)};
    int32_t waves[] = {wave_items_of(one, multiprocessors), wave_items_of(other, multiprocessors)};
    for (int32_t group = 0; group < BATCH_MAX_GROUPS; group++) {
        room.wave_items[group] = limits->groups[group].window ? MIN_OF(waves[0], waves[1]) : MAX_OF(waves[0], waves[1]);
    }
    return room;
}

/* Every rank adds up the same gathered sums in the same order, so those that share a KV head give it the same bits. */
status operation_wide_norm(backend *self, const wide_norm_op *op) {
    int32_t rows = self->steps.batch.row_count, ranks = self->options.tp_size;
    size_t count = 2 * (size_t)rows;
    float *of_ranks = ranks > 1 ? op->squares + count : op->squares;
    CUDA_TRY(launch_square_heads(op, rows, &self->queue));
    TRY(ranks > 1 ? gather_over_stage(self, of_ranks, op->squares, count) : STATUS_OK);
    CUDA_TRY(launch_scale_heads(op, of_ranks, ranks, rows, &self->queue));
    return STATUS_OK;
}

static status rotate_and_attend(backend *self, const attend_op *op) {
    const device_batch *step = &self->steps.batch;
    const attention_work *work = &step->attention[op->cache_group];
    block_table table = {step->blocks + op->table, self->steps.staging.limits.groups[op->cache_group].tables};
    if (work->counts.tiles || !op->out) {
        CUDA_TRY(launch_rotate_tiles(op, work, table, &self->queue));
    }
    if (!op->out) {
        return STATUS_OK;
    }
    if (work->counts.attended_tiles && attention_prefill_kernel(op, self->has_hopper_kernels) == PREFILL_HOPPER) {
        int32_t splits = attention_key_splits(&self->steps.on_host.attention[op->cache_group], op,
                                              self->properties.multiProcessorCount);
        CUDA_TRY(launch_attend_hopper(op, work, table, splits, &self->queue));
    } else if (work->counts.attended_tiles) {
        CUDA_TRY(launch_attend_prefill(op, work, table, &self->queue));
    }
    if (work->counts.items) {
        CUDA_TRY(launch_attend_decode(op, work, table, self->steps.scratch, &self->queue));
    }
    return STATUS_OK;
}

status operation_attend(backend *self, const attend_op *op) {
    const device_batch *step = &self->steps.batch;
    /* A model that needs either is refused before it is loaded. */
    assert(!op->score_cap || op->heads.head_dim == 128 || op->heads.head_dim == 256);
    assert(!op->q_norm || !op->growth.beta);
    attend_op rest = *op;
    if (!op->block_stride) {
        rest.block_stride = op->heads.kv_heads * kv_head_bytes(op->heads.head_dim, op->kv_is_fp8);
    }
    if (op->growth.beta) {
        CUDA_TRY(launch_grow_queries(op, step, &self->queue));
    }
    if (rotation_fits_lanes(op)) {
        return rotate_and_attend(self, &rest);
    }
    if (op->sources == ATTEND_KEY_AS_VALUE) { /* since the next kernel overwrites the keys */
        return status_fail(STATUS_UNSUPPORTED,
                           "on a GPU, keys that serve as values need a rope on a multiple of 16 "
                           "elements, and this one is on %d",
                           op->heads.head_dim - op->unrotated);
    }
    CUDA_TRY(launch_rotate_parts(op, step, &self->queue));
    rest.unrotated = 0;
    rest.rope_frequencies = rest.short_frequencies = self->steps.zero_frequencies;
    rest.rope_scale = 1;
    rest.q_norm = rest.k_norm = NULL;
    return rotate_and_attend(self, &rest);
}
