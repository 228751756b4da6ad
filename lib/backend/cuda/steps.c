/* Queues steps. One that only decodes replays a graph; any other is long enough to hide its launches. */
#include "lib/backend/cuda/state.h"
#include "lib/base/mem.h"

/* Beyond this, too, a step hides its launches. */
enum { MAX_RECORDED_ROWS = 1024 };

/* 1, 2, 4, 8, 16, 24, 32, 48, 64, then by 32 to 512, then by 64. */
static int32_t next_bucket(int32_t rows) {
    return rows + (rows < 16 ? rows : rows < 32 ? 8 : rows < 64 ? 16 : rows < 512 ? 32 : 64);
}

static status upload(backend *self, step_slot *slot, staging_shape shape, const batch *step) {
    step_state *steps = &self->steps;
    staging_pack(slot->staged, shape, &steps->limits, step, slot->results);
    steps->batch = staging_view(steps->batch_memory, shape);
    CUDA_TRY(cudaMemcpyAsync(steps->batch_memory, slot->staged, staging_bytes(shape, step->page_count),
                             cudaMemcpyHostToDevice, self->queue.stream));
    return STATUS_OK;
}

/* Loads the kernels and lets NCCL connect, which must not wait for a capture or for the first request. */
static status run_on_padding(backend *self, int32_t rows) {
    step_state *steps = &self->steps;
    TRY(upload(self, &steps->slots[0], staging_decode_shape(&steps->limits, rows), &(batch){0}));
    TRY(steps->pass(steps->context));
    CUDA_TRY(cudaStreamSynchronize(self->queue.stream));
    return STATUS_OK;
}

static status record(backend *self, int32_t rows) {
    step_state *steps = &self->steps;
    steps->batch = staging_view(steps->batch_memory, staging_decode_shape(&steps->limits, rows));
    CUDA_TRY(cudaStreamBeginCapture(self->queue.stream, cudaStreamCaptureModeRelaxed));
    status result = steps->pass(steps->context);
    cudaGraph_t graph = NULL;
    cudaError_t error = cudaStreamEndCapture(self->queue.stream, &graph);
    recording made = {.rows = rows};
    if (!result && !error) {
        error = cudaGraphInstantiate(&made.graph, graph, 0);
    }
    if (graph) {
        cudaGraphDestroy(graph);
    }
    TRY(result);
    TRY(cuda_check(error, "recording a graph"));
    VEC_PUSH(&steps->recordings, made);
    CUDA_TRY(cudaGraphUpload(made.graph, self->queue.stream));
    return STATUS_OK;
}

static status allocate_step_memory(backend *self) {
    step_state *steps = &self->steps;
    const backend_limits *limits = &steps->limits.batch;
    staging_shape largest = staging_largest_shape(&steps->limits);
    size_t batch_bytes = staging_bytes(largest, limits->max_pages);
    size_t partials = (size_t)largest.items * limits->heads.q_heads * (limits->heads.head_dim + DECODE_PARTIAL_EXTRA);
    size_t arrival_bytes = sizeof(uint32_t) * largest.items * decode_head_blocks(&limits->heads);
    CUDA_TRY(cudaMalloc(&steps->batch_memory, batch_bytes));
    CUDA_TRY(cudaMalloc((void **)&steps->scratch.partials, partials * sizeof(float)));
    CUDA_TRY(cudaMalloc((void **)&steps->scratch.arrivals, arrival_bytes));
    CUDA_TRY(cudaMemsetAsync(steps->scratch.arrivals, 0, arrival_bytes, self->queue.stream));
    for (step_slot *slot = steps->slots; slot < steps->slots + BACKEND_STEPS_IN_FLIGHT; slot++) {
        CUDA_TRY(cudaMallocHost(&slot->staged, batch_bytes));
        CUDA_TRY(cudaMallocHost((void **)&slot->results, MAX_OF(limits->max_outputs, 1) * sizeof *slot->results));
        CUDA_TRY(cudaEventCreateWithFlags(&slot->done, cudaEventBlockingSync | cudaEventDisableTiming));
    }
    return STATUS_OK;
}

status steps_prepare(backend *self, const backend_limits *limits, backend_pass *pass, void *context) {
    CUDA_TRY(cudaStreamSynchronize(self->queue.stream));
    steps_close(self);
    int32_t resident_blocks = self->properties.multiProcessorCount * DECODE_BLOCKS_PER_SM;
    int32_t head_blocks = limits->heads.group ? decode_head_blocks(&limits->heads) : 1;
    self->steps =
        (step_state){.pass = pass, .context = context, .limits = {*limits, MAX_OF(resident_blocks / head_blocks, 1)}};
    TRY(allocate_step_memory(self));

    int32_t most =
        MIN_OF(MIN_OF(limits->max_sequences, limits->max_rows), MIN_OF(limits->max_outputs, MAX_RECORDED_ROWS));
    if (most > 0) {
        TRY(run_on_padding(self, 1));
        TRY(run_on_padding(self, most));
    }
    for (int32_t rows = 1, last = 0; last < most; rows = next_bucket(rows)) {
        last = MIN_OF(rows, most);
        TRY(record(self, last));
    }
    CUDA_TRY(cudaStreamSynchronize(self->queue.stream));
    return STATUS_OK;
}

static const recording *recording_for(const step_state *steps, const batch *step) {
    if (step->sequence_count == step->rows && step->output_count == step->rows) {
        VEC_EACH (candidate, &steps->recordings) {
            if (candidate->rows >= step->rows) {
                return candidate;
            }
        }
    }
    return NULL;
}

status steps_submit(backend *self, const batch *step) {
    step_state *steps = &self->steps;
    if (step->page_count > steps->limits.batch.max_pages) {
        return status_fail(STATUS_INVALID, "a step names %d pages, and at most %d were planned for", step->page_count,
                           steps->limits.batch.max_pages);
    }
    step_slot *slot = &steps->slots[steps->submitted++ % BACKEND_STEPS_IN_FLIGHT];
    const recording *recorded = recording_for(steps, step);
    if (recorded) {
        TRY(upload(self, slot, staging_decode_shape(&steps->limits, recorded->rows), step));
        CUDA_TRY(cudaGraphLaunch(recorded->graph, self->queue.stream));
    } else {
        TRY(upload(self, slot, staging_exact_shape(&steps->limits, step), step));
        TRY(steps->pass(steps->context));
    }
    slot->result_count = step->output_count;
    CUDA_TRY(cudaEventRecord(slot->done, self->queue.stream));
    return STATUS_OK;
}

status steps_collect(backend *self, const batch_result **results, int32_t *count) {
    const step_slot *slot = &self->steps.slots[self->steps.collected++ % BACKEND_STEPS_IN_FLIGHT];
    CUDA_TRY(cudaSetDevice(self->options.device));
    TRY(cuda_check(cudaEventSynchronize(slot->done), "running a step"));
    *results = slot->results;
    *count = slot->result_count;
    return STATUS_OK;
}

void steps_close(backend *self) {
    step_state *steps = &self->steps;
    VEC_EACH (recorded, &steps->recordings) {
        cudaGraphExecDestroy(recorded->graph);
    }
    VEC_FREE(&steps->recordings);
    for (step_slot *slot = steps->slots; slot < steps->slots + BACKEND_STEPS_IN_FLIGHT; slot++) {
        if (slot->done) {
            cudaEventDestroy(slot->done);
        }
        cudaFreeHost(slot->results);
        cudaFreeHost(slot->staged);
    }
    cudaFree(steps->scratch.arrivals);
    cudaFree(steps->scratch.partials);
    cudaFree(steps->batch_memory);
}
