/* Queues the kernels of attention, as the lists of the batch being queued need them. */
#include <assert.h>

#include "lib/backend/cuda/attention/launchers.h"
#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

attention_room attention_room_for(const backend_limits *limits, int32_t multiprocessors) {
    const head_layout *heads = &limits->heads;
    int32_t head_blocks = heads->group ? decode_head_blocks(heads) : 0;
    int32_t resident_blocks = multiprocessors * DECODE_BLOCKS_PER_SM(heads->head_dim);
    int32_t wave = MAX_OF(resident_blocks / MAX_OF(head_blocks, 1), 1);
    return (attention_room){.wave_items = {wave, wave, wave, wave},
                            .item_floats = heads->q_heads * (heads->head_dim + DECODE_PARTIAL_EXTRA),
                            .item_arrivals = head_blocks,
                            .head_dim = heads->head_dim};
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

static status attend_with_whole_rotation(backend *self, const attend_op *op) {
    const device_batch *step = &self->steps.batch;
    const attention_work *work = &step->attention[op->cache_group];
    block_table table = {step->blocks + op->table, self->steps.staging.limits.groups[op->cache_group].tables};
    if (work->counts.tiles) {
        CUDA_TRY(launch_rotate_tiles(op, work, table, &self->queue));
    }
    if (work->counts.attended_tiles) {
        bool on_hopper = attention_prefill_kernel(op, self->has_hopper_kernels) == PREFILL_HOPPER;
        CUDA_TRY((on_hopper ? launch_attend_hopper : launch_attend_prefill)(op, work, table, &self->queue));
    }
    if (work->counts.items) {
        CUDA_TRY(launch_attend_decode(op, work, table, self->steps.scratch, &self->queue));
    }
    return STATUS_OK;
}

status operation_attend(backend *self, const attend_op *op) {
    const device_batch *step = &self->steps.batch;
    /* A model that needs either is refused before it is loaded. */
    assert(!op->score_cap || op->heads.head_dim >= 128);
    assert(!op->q_norm || !op->growth.beta);
    if (op->growth.beta) {
        CUDA_TRY(launch_grow_queries(op, step, &self->queue));
    }
    if (!op->unrotated) {
        return attend_with_whole_rotation(self, op);
    }
    CUDA_TRY(launch_rotate_parts(op, step, &self->queue));
    attend_op rest = *op;
    rest.rope_frequencies = rest.short_frequencies = self->steps.zero_frequencies;
    rest.rope_scale = 1;
    rest.q_norm = rest.k_norm = NULL;
    return attend_with_whole_rotation(self, &rest);
}
