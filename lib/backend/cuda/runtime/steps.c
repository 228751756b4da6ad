/* Queues steps. One that only decodes replays a CUDA graph; any other is long enough to hide its launches. */
#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

/* Beyond this, too, a step hides its launches. */
enum { MAX_CAPTURED_ROWS = 1024 };

/* 1, 2, 4, 8, 16, 24, 32, 48, 64, then by 32 to 512, then by 64. */
static int32_t next_bucket(int32_t rows) {
    return rows + (rows < 16 ? rows : rows < 32 ? 8 : rows < 64 ? 16 : rows < 512 ? 32 : 64);
}

static void view_batch(step_state *steps, staging_shape shape) {
    steps->batch = staging_view(steps->batch_memory, shape);
    steps->recurrent = staging_view_recurrent(steps->batch_memory, shape);
}

/* Of the batch that was planned last. */
static status upload(backend *self, step_slot *slot, staging_shape shape, const batch *step) {
    step_state *steps = &self->steps;
    staging_pack(&steps->staging, slot->staged, shape, step, slot->report);
    view_batch(steps, shape);
    CUDA_TRY(cudaMemcpyAsync(steps->batch_memory, slot->staged, staging_bytes(shape, step->block_count),
                             cudaMemcpyHostToDevice, self->queue.stream));
    return STATUS_OK;
}

/* A backend_pass, whose context is the backend. */
static status queue_step(void *context) {
    backend *self = context;
    TRY(self->steps.pass(self->steps.context));
    return count_touched_experts(self);
}

/* Loads the kernels and lets NCCL connect, which must not wait for a capture or for the first request. */
static status run_on_padding(backend *self, int32_t rows) {
    step_state *steps = &self->steps;
    TRY(upload(self, &steps->slots[0], staging_decode_shape(&steps->staging, rows, ADAPTS_NOTHING), &(batch){0}));
    TRY(queue_step(self));
    CUDA_TRY(cudaStreamSynchronize(self->queue.stream));
    return STATUS_OK;
}

status steps_capture(backend *self, cudaGraphExec_t *out, backend_pass *pass, void *context) {
    CUDA_TRY(cudaStreamBeginCapture(self->queue.stream, cudaStreamCaptureModeRelaxed));
    status result = pass(context);
    cudaGraph_t graph = NULL;
    cudaError_t error = cudaStreamEndCapture(self->queue.stream, &graph);
    if (!result && !error) {
        error = cudaGraphInstantiate(out, graph, 0);
    }
    if (graph) {
        cudaGraphDestroy(graph);
    }
    TRY(result);
    return cuda_check(error, "capturing a CUDA graph");
}

static status capture_bucket(backend *self, int32_t rows, adapted_matrices adapts) {
    step_state *steps = &self->steps;
    view_batch(steps, staging_decode_shape(&steps->staging, rows, adapts));
    decode_graph made = {.rows = rows, .adapts = adapts, .is_brief = steps->is_brief};
    TRY(steps_capture(self, &made.graph, queue_step, self));
    VEC_PUSH(&steps->graphs, made);
    CUDA_TRY(cudaGraphUpload(made.graph, self->queue.stream));
    return STATUS_OK;
}

static status capture_buckets(backend *self, int32_t most_rows) {
    const backend_limits *limits = &self->steps.staging.limits;
    self->steps.is_brief = most_rows > 0 && self->steps.brief_context > 0;
    TRY(self->steps.is_brief ? capture_bucket(self, 1, ADAPTS_NOTHING) : STATUS_OK);
    self->steps.is_brief = false;
    for (int32_t rows = 1, last = 0; last < most_rows; rows = next_bucket(rows)) {
        last = MIN_OF(rows, most_rows);
        TRY(capture_bucket(self, last, ADAPTS_NOTHING));
        if (limits->max_adapter_rank) {
            TRY(capture_bucket(self, last, ADAPTS_ANYTHING));
            TRY(limits->has_experts ? capture_bucket(self, last, ADAPTS_ALL_BUT_EXPERTS) : STATUS_OK);
        }
    }
    return STATUS_OK;
}

/* `out` points to a pointer. */
static status allocate_zeros(backend *self, void *out, size_t bytes) {
    void **memory = out;
    if (bytes) {
        CUDA_TRY(cudaMalloc(memory, bytes));
        VEC_PUSH(&self->steps.allocations, *memory);
        CUDA_TRY(cudaMemsetAsync(*memory, 0, bytes, self->queue.stream));
    }
    return STATUS_OK;
}

static status allocate_step_memory(backend *self, attention_room attention) {
    step_state *steps = &self->steps;
    const backend_limits *limits = &steps->staging.limits;
    staging_shape largest = staging_largest_shape(&steps->staging);
    size_t batch_bytes = staging_bytes(largest, limits->max_blocks), rows = largest.rows;
    size_t items = 0; /* layers attend one after another, so the groups share the scratch */
    for (int32_t group = 0; group < limits->group_count; group++) {
        items = MAX_OF(items, (size_t)largest.attention[group].items);
    }
    steps->shrunk.max_rank = ROUND_UP(limits->max_adapter_rank, ADAPTER_RANK_MULTIPLE);
    size_t shrunk = MAX_OF(rows, SHRINK_SPLIT_ROWS) * ADAPTER_MAX_PARTS * steps->shrunk.max_rank;
    TRY(allocate_zeros(self, &steps->batch_memory, batch_bytes));
    TRY(allocate_zeros(self, &steps->scratch.partials, items * attention.item_floats * sizeof(float)));
    TRY(allocate_zeros(self, &steps->scratch.arrivals, items * attention.item_arrivals * sizeof(uint32_t)));
    TRY(allocate_zeros(self, &steps->zero_frequencies, attention.head_dim / 2 * sizeof(float)));
    TRY(allocate_zeros(self, &steps->shrunk.values, shrunk * sizeof(float)));
    TRY(allocate_zeros(self, &steps->terms, shrunk ? MAX_ROW_TERMS * sizeof(row_term) : 0));
    size_t packets = MIN_OF(rows, FUSED_ROUTE_ROWS) * EXPERTS_MAX_COUNT;
    TRY(allocate_zeros(self, &steps->routes.packets, packets * sizeof(uint32_t)));
    TRY(allocate_zeros(self, &steps->routes.touched, (size_t)COUNTED_ROUTES * EXPERTS_MAX_COUNT));
    TRY(allocate_zeros(self, &steps->routes.touched_total, sizeof(uint64_t)));
    for (step_slot *slot = steps->slots; slot < steps->slots + BACKEND_STEPS_IN_FLIGHT; slot++) {
        step_report *report = &slot->report;
        CUDA_TRY(cudaMallocHost(&slot->staged, batch_bytes));
        CUDA_TRY(cudaMallocHost((void **)&report->results, MAX_OF(limits->max_outputs, 1) * sizeof *report->results));
        CUDA_TRY(cudaMallocHost((void **)&report->touched_experts, sizeof *report->touched_experts));
        *report->touched_experts = 0;
        CUDA_TRY(cudaEventCreateWithFlags(&slot->done, cudaEventBlockingSync | cudaEventDisableTiming));
    }
    return STATUS_OK;
}

static status allocate_pooling_memory(backend *self) {
    step_state *steps = &self->steps;
    size_t sequences = steps->staging.limits.max_sequences, width = steps->staging.limits.vector_width;
    TRY(allocate_zeros(self, &steps->pooled_runs, sequences * sizeof(pooled_run)));
    for (step_slot *slot = steps->slots; slot < steps->slots + BACKEND_STEPS_IN_FLIGHT; slot++) {
        CUDA_TRY(cudaMallocHost((void **)&slot->staged_runs, sequences * sizeof(pooled_run)));
        CUDA_TRY(cudaMallocHost((void **)&slot->vectors, sequences * width * sizeof(float)));
    }
    return STATUS_OK;
}

status steps_prepare(backend *self, const backend_limits *limits, backend_pass *pass, void *context) {
    CUDA_TRY(cudaStreamSynchronize(self->queue.stream));
    steps_close(self);
    self->steps = (step_state){.pass = pass, .context = context};
    /* Ranks that share a GPU run at once under MPS, and each would fill it with blocks that have no work. */
    int32_t multiprocessors =
        MAX_OF(self->properties.multiProcessorCount / MAX_OF(self->options.ranks_on_device, 1), 1);
    attention_room attention = (limits->latent.heads ? latent_room_for : attention_room_for)(limits, multiprocessors);
    staging_init(&self->steps.staging, limits, attention.wave_items);
    self->steps.brief_context = attention.brief_context;
    TRY(allocate_step_memory(self, attention));
    TRY(limits->vector_width ? allocate_pooling_memory(self) : STATUS_OK);

    int32_t most =
        MIN_OF(MIN_OF(limits->max_sequences, limits->max_rows), MIN_OF(limits->max_outputs, MAX_CAPTURED_ROWS));
    if (most > 0) {
        TRY(run_on_padding(self, 1));
        TRY(run_on_padding(self, most));
        TRY(self->uses_peers ? peers_check(self) : STATUS_OK);
    }
    /* On a shared GPU, the times would be those of the other ranks' work. */
    matmul_allow_timing(self, self->options.ranks_on_device == 1);
    TRY(capture_buckets(self, most));
    matmul_allow_timing(self, false);
    CUDA_TRY(cudaStreamSynchronize(self->queue.stream));
    return STATUS_OK;
}

/* Sets pooled_count. It queues nothing for a batch without pooled sequences. */
static status upload_pooled_runs(backend *self, step_slot *slot, const batch *step) {
    step_state *steps = &self->steps;
    steps->pooled_count = 0;
    for (int32_t i = 0; slot->staged_runs && i < step->sequence_count; i++) {
        const batch_sequence *in = &step->sequences[i];
        if (in->pooled) {
            slot->staged_runs[steps->pooled_count++] = (pooled_run){in->slot, in->position, in->first_row, in->rows};
        }
    }
    if (steps->pooled_count) {
        CUDA_TRY(cudaMemcpyAsync(steps->pooled_runs, slot->staged_runs, steps->pooled_count * sizeof(pooled_run),
                                 cudaMemcpyHostToDevice, self->queue.stream));
    }
    return STATUS_OK;
}

static const decode_graph *graph_for(const step_state *steps, const batch *step) {
    if (step->sequence_count == step->rows && step->output_count == step->rows && !steps->pooled_count) {
        VEC_EACH (candidate, &steps->graphs) {
            if (candidate->rows >= step->rows && candidate->adapts == steps->staging.adapts &&
                (steps->is_brief || !candidate->is_brief)) {
                return candidate;
            }
        }
    }
    return NULL;
}

status steps_submit(backend *self, const batch *step) {
    step_state *steps = &self->steps;
    if (step->block_count > steps->staging.limits.max_blocks) {
        return status_fail(STATUS_INVALID, "a step names %d blocks, and at most %d were planned for", step->block_count,
                           steps->staging.limits.max_blocks);
    }
    step_slot *slot = &steps->slots[steps->submitted++ % BACKEND_STEPS_IN_FLIGHT];
    staging_plan(&steps->staging, step);
    steps->is_brief = step->rows == 1 && step->sequences->position < steps->brief_context;
    TRY(upload_pooled_runs(self, slot, step));
    const decode_graph *captured = graph_for(steps, step);
    if (captured) {
        TRY(upload(self, slot, staging_decode_shape(&steps->staging, captured->rows, captured->adapts), step));
        CUDA_TRY(cudaGraphLaunch(captured->graph, self->queue.stream));
    } else {
        TRY(upload(self, slot, steps->staging.shape, step));
        TRY(queue_step(self));
    }
    slot->result_count = self->options.later_stages ? 0 : step->output_count;
    if (!step->samples_late) {
        CUDA_TRY(cudaEventRecord(slot->done, self->queue.stream));
    }
    return STATUS_OK;
}

status steps_sample_late(backend *self, const batch *step, const sample_op *op) {
    (void)step; /* it is still on the device */
    step_state *steps = &self->steps;
    self->queue.after_collective = true;
    TRY(sample_outputs(self, op, true));
    CUDA_TRY(cudaEventRecord(steps->slots[(steps->submitted - 1) % BACKEND_STEPS_IN_FLIGHT].done, self->queue.stream));
    return STATUS_OK;
}

status steps_collect(backend *self, const batch_result **results, int32_t *count) {
    const step_slot *slot = &self->steps.slots[self->steps.collected++ % BACKEND_STEPS_IN_FLIGHT];
    CUDA_TRY(cudaSetDevice(self->options.device));
    TRY(cuda_check(cudaEventSynchronize(slot->done), "running a step"));
    self->steps.touched_experts = *slot->report.touched_experts;
    *results = slot->report.results;
    *count = slot->result_count;
    return self->uses_peers ? peers_check(self) : STATUS_OK;
}

uint64_t steps_touched_experts(backend *self) {
    return self->steps.touched_experts;
}

const float *steps_vectors(backend *self) {
    return self->steps.slots[(self->steps.collected - 1) % BACKEND_STEPS_IN_FLIGHT].vectors;
}

/* The norm is the one that a GEMM's input gets, of all rows: that costs less than a layer's two norms. */
status steps_pooling(backend *self, const pooling_op *op) {
    step_state *steps = &self->steps;
    if (!steps->pooled_count) {
        return STATUS_OK;
    }
    gemm_op input = {.in.values = (void *)op->in, .weight.columns = op->width, .norm = op->norm};
    float *vectors = steps->slots[(steps->submitted - 1) % BACKEND_STEPS_IN_FLIGHT].vectors;
    CUDA_TRY(launch_norm(&input, (activation){.values = op->normed}, steps->batch.row_count, NULL, &self->queue));
    CUDA_TRY(launch_pooling(op, steps->pooled_runs, steps->pooled_count, vectors, &self->queue));
    return STATUS_OK;
}

void steps_close(backend *self) {
    step_state *steps = &self->steps;
    VEC_EACH (captured, &steps->graphs) {
        cudaGraphExecDestroy(captured->graph);
    }
    VEC_FREE(&steps->graphs);
    for (step_slot *slot = steps->slots; slot < steps->slots + BACKEND_STEPS_IN_FLIGHT; slot++) {
        if (slot->done) {
            cudaEventDestroy(slot->done);
        }
        cudaFreeHost(slot->report.touched_experts);
        cudaFreeHost(slot->report.results);
        cudaFreeHost(slot->staged);
        cudaFreeHost(slot->staged_runs);
        cudaFreeHost(slot->vectors);
    }
    VEC_EACH (memory, &steps->allocations) {
        cudaFree(*memory);
    }
    VEC_FREE(&steps->allocations);
    staging_free(&steps->staging);
}
