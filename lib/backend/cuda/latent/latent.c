/* Queues the kernels of latent attention. Decodes and short chunks take the absorbed form, and long chunks the expanded
 * one, as latent_work.h decides. A step that only decodes attends for no tile, so its launches depend on its shape
 * alone. */
#include "lib/backend/cuda/latent/launchers.h"
#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

attention_room latent_room_for(const backend_limits *limits, int32_t multiprocessors) {
    int32_t heads = limits->latent.heads, resident = multiprocessors * LATENT_BLOCKS_PER_SM(latent_head_tiles(heads));
    attention_room room = {.item_floats = heads * LATENT_PARTIAL_FLOATS, .brief_context = LATENT_BRIEF_CONTEXT};
    for (int32_t group = 0; group < BATCH_MAX_GROUPS; group++) {
        room.wave_items[group] = MAX_OF(resident / latent_head_blocks(heads), 1);
    }
    return room;
}

static latent_call call_of(const backend *self, const latent_op *op) {
    const device_batch *step = &self->steps.batch;
    const gemm_op *up = &op->query_up;
    return (latent_call){
        .heads = op->heads.heads,
        .plain_dim = op->heads.plain_dim,
        .value_dim = op->heads.value_dim,
        .query_stride = up->weight.rows ? up->weight.rows : latent_input_width(op),
        .queries = up->weight.rows ? up->out.values : op->in,
        .absorbed = op->scratch,
        .out = op->out,
        .kv_up = op->kv_up.data,
        .rows = step->rows,
        .rope_frequencies = op->rope_frequencies,
        .short_frequencies = op->short_frequencies,
        .rope_scale = op->rope_scale,
        .interleaved_rope = op->interleaved_rope,
        .score_scale = op->score_scale,
        .on_hopper = self->has_hopper_kernels,
        .block_stride = op->block_stride,
        .kv = op->kv,
        .table = {step->blocks + op->table, self->steps.staging.limits.groups[op->cache_group].tables},
        .items = step->attention[op->cache_group].items,
        .tiles = step->attention[op->cache_group].tiles,
        .partials = self->steps.scratch.partials,
        .latents = (const char *)op->in + latent_input_offset(op) * dtype_size(DTYPE_BF16),
        .latent_gains = op->latent_norm.gains,
        .latent_stride = latent_input_width(op),
        .latent_epsilon = op->latent_norm.epsilon,
    };
}

/* A lone row's low-rank vector is a GEMM's input where it lies, and that GEMM has the norm folded in. */
static status make_queries(backend *self, const latent_op *op) {
    gemm_op up = op->query_up;
    if (self->steps.batch.row_count == 1) {
        up.in = (activation){.values = op->in};
    } else {
        up.in = up.normed;
        up.norm = (norm_params){0};
        TRY(operation_quantize(self, &(quantize_op){up.in, up.weight.columns}));
    }
    return operation_gemm(self, &up);
}

/* From the host's copy of the lists. */
static latent_chunk chunk_at(const backend *self, const latent_op *op, int32_t tile) {
    const device_batch *planned = &self->steps.on_host;
    latent_chunk chunk = latent_chunk_at(&planned->attention[op->cache_group], tile);
    bool adapted = op->adapters.pool && self->steps.batch.adapted_rows.count;
    chunk.adapter = adapted ? planned->rows[chunk.first_row].adapter : ADAPTER_NONE;
    return chunk;
}

static latent_scratch scratch_of(const backend *self, const latent_op *op) {
    return latent_scratch_of(&op->heads, self->steps.staging.limits.max_rows);
}

static status attend_tiles(backend *self, const latent_op *op, const latent_call *call, const latent_rows *rows) {
    const attention_work *work = &self->steps.on_host.attention[op->cache_group];
    latent_splits splits = latent_split_tiles(work, rows, op->heads.heads, self->queue.multiprocessors);
    if (!splits.count) {
        CUDA_TRY(launch_latent_tiles(call, rows, work->counts.attended_tiles, &self->queue));
        return STATUS_OK;
    }
    float *partials = (float *)((char *)op->scratch + scratch_of(self, op).partials);
    CUDA_TRY(launch_latent_splits(call, &splits, partials, &self->queue));
    CUDA_TRY(launch_latent_merge_splits(call, &splits, partials, &self->queue));
    return STATUS_OK;
}

static status attend_absorbed(backend *self, const latent_op *op, const latent_call *call, const latent_rows *rows,
                              bool has_tiles) {
    const device_batch *step = &self->steps.batch;
    attention_counts counts = step->attention[op->cache_group].counts;
    bool adapted = op->adapters.pool && step->adapted_rows.count, is_lone = step->row_count == 1;
    /* A brief context has so few parts that the kernel for values merges them. But an adapter reads the result too. */
    bool values_merge = self->steps.is_brief && !adapted;
    kernel_queue *queue = &self->queue;
    if (values_merge && self->has_hopper_tiles && op->heads.heads <= LATENT_BRIEF_HEADS) {
        CUDA_TRY(launch_latent_brief(call, queue));
        return STATUS_OK;
    }
    CUDA_TRY(adapted ? launch_latent_adapt_queries(call, &op->adapters, rows, queue) : cudaSuccess);
    CUDA_TRY(launch_latent_absorb(call, rows, adapted, is_lone, queue));
    TRY(has_tiles ? attend_tiles(self, op, call, rows) : STATUS_OK);
    CUDA_TRY(counts.items ? launch_latent_items(call, counts.items, queue) : cudaSuccess);
    CUDA_TRY(counts.items && !values_merge ? launch_latent_merge(call, counts.items, step->row_count, queue)
                                           : cudaSuccess);
    CUDA_TRY(launch_latent_values(call, rows, values_merge, queue));
    CUDA_TRY(adapted ? launch_latent_adapt_values(call, &op->adapters, rows, queue) : cudaSuccess);
    return STATUS_OK;
}

typedef struct {
    const latent_op *op;
    const latent_call *call;
    latent_arrays arrays;
    latent_pass pass;
    int32_t merged_adapter; /* whose matrix `merged` holds */
} expansion;

/* Leaves the pass empty. */
static status run_pass(backend *self, expansion *job) {
    latent_pass *pass = &job->pass;
    gemm_op expand = {.out.values = job->arrays.expanded, .in.values = job->arrays.latents, .weight = job->op->kv_up};
    if (pass->adapter != ADAPTER_NONE) {
        expand.weight.data = job->arrays.merged;
    }
    if (pass->adapter != ADAPTER_NONE && pass->adapter != job->merged_adapter) {
        CUDA_TRY(launch_latent_merge_adapter(job->call, &job->op->adapters, pass->adapter, job->arrays.merged,
                                             &self->queue));
        job->merged_adapter = pass->adapter;
    }
    CUDA_TRY(launch_latent_gather(job->call, pass, job->arrays, &self->queue));
    TRY(matmul_run(self, &expand, pass->keys, expand.weight.rows));
    CUDA_TRY((job->call->on_hopper ? launch_latent_expanded_hopper
                                   : launch_latent_expanded)(job->call, pass, job->arrays, &self->queue));
    *pass = (latent_pass){0};
    return STATUS_OK;
}

static status attend_expanded(backend *self, const latent_op *op, const latent_call *call,
                              const latent_rows *absorbed) {
    latent_scratch at = scratch_of(self, op);
    char *base = op->scratch;
    latent_arrays arrays = {base + at.latents, base + at.rotated, base + at.expanded, base + at.merged,
                            (float *)(base + at.carried)};
    expansion job = {op, call, arrays, .merged_adapter = ADAPTER_NONE};
    for (int32_t tile = 0; tile < self->steps.batch.attention[op->cache_group].counts.attended_tiles;) {
        latent_chunk chunk = chunk_at(self, op, tile);
        int32_t position = 0;
        while (!latent_rows_hold(absorbed, chunk.first_row) &&
               !latent_pass_add(&job.pass, &chunk, &position, at.most_keys)) {
            TRY(run_pass(self, &job));
        }
        tile += chunk.tiles;
    }
    return job.pass.piece_count ? run_pass(self, &job) : STATUS_OK;
}

status operation_latent(backend *self, const latent_op *op) {
    const device_batch *step = &self->steps.batch;
    attention_counts counts = step->attention[op->cache_group].counts;
    latent_call call = call_of(self, op);
    if (!op->out) {
        latent_op without_queries = *op;
        without_queries.query_up.weight.rows = 0;
        CUDA_TRY(launch_latent_store(&call, &without_queries, counts, step->row_count, &self->queue));
        return STATUS_OK;
    }
    CUDA_TRY(step->row_count > 1 ? launch_latent_store(&call, op, counts, step->row_count, &self->queue) : cudaSuccess);
    TRY(op->query_up.weight.rows ? make_queries(self, op) : STATUS_OK);

    latent_rows absorbed = latent_all_rows(step->row_count);
    int32_t expanded_tiles = 0;
    for (int32_t tile = 0; tile < counts.attended_tiles;) {
        latent_chunk chunk = chunk_at(self, op, tile);
        expanded_tiles += latent_rows_expand(&absorbed, &chunk) ? chunk.tiles : 0;
        tile += chunk.tiles;
    }
    TRY(absorbed.count ? attend_absorbed(self, op, &call, &absorbed, expanded_tiles < counts.attended_tiles)
                       : STATUS_OK);
    return expanded_tiles ? attend_expanded(self, op, &call, &absorbed) : STATUS_OK;
}
