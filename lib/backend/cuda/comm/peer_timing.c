/* Times reduces and gathers over peer memory and by NCCL, for method_choice.h. They are replayed from a CUDA graph, as
 * in a decode step, since launching them one by one would time the host. */
#include <math.h>

#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

enum {
    REPEATS = 4, /* in the graph */
    REPLAYS = 3, /* the first waits for the last rank to come, and the fastest counts */
    TYPICAL_WIDTH = 4096,
    LARGEST_REDUCE_BYTES = PEER_MAX_ROWS * PEER_MAX_WIDTH * 2,
    LARGEST_GATHER_BYTES = PEER_GATHER_PACKETS * PEER_PACKET_BYTES / 2,
    /* What is gathered, then a rank's share, which is at most half. A reduce's four arrays fit the former. */
    SCRATCH_BYTES = LARGEST_GATHER_BYTES + LARGEST_GATHER_BYTES / 2,
};
_Static_assert(4 * LARGEST_REDUCE_BYTES <= SCRATCH_BYTES, "a reduce fits");

typedef struct {
    backend *self;
    char *scratch; /* zeros, which stay zeros however often they are summed */
    cudaEvent_t marks[REPLAYS + 1];
    backend_pass *queue_once;
    size_t bytes;
    bool by_peers;
} timing;

static status queue_reduce(void *context) {
    const timing *job = context;
    int32_t values = (int32_t)(job->bytes / 2), width = MAX_OF(TYPICAL_WIDTH, values / PEER_MAX_ROWS);
    reduce_op op = {.partial = job->scratch,
                    .residual = job->scratch + LARGEST_REDUCE_BYTES,
                    .normed.values = job->scratch + (size_t)2 * LARGEST_REDUCE_BYTES,
                    .norm = {.kind = NORM_RMS, .epsilon = 1, .gains = job->scratch + (size_t)3 * LARGEST_REDUCE_BYTES},
                    .width = width};
    return reduce_all_rows(job->self, &op, values / width, job->by_peers);
}

static status queue_gather(void *context) {
    const timing *job = context;
    size_t pairs = job->bytes / (2 * sizeof(float)) / job->self->options.tp_size;
    return gather_floats(job->self, (float *)job->scratch, (float *)(job->scratch + LARGEST_GATHER_BYTES), 2 * pairs,
                         job->by_peers);
}

static status queue_repeats(void *context) {
    const timing *job = context;
    for (int32_t i = 0; i < REPEATS; i++) {
        TRY(job->queue_once(context));
    }
    return STATUS_OK;
}

static status replay(const timing *job, cudaGraphExec_t graph, method_time *out) {
    cudaStream_t stream = job->self->queue.stream;
    CUDA_TRY(cudaEventRecord(job->marks[0], stream));
    for (int32_t i = 1; i <= REPLAYS; i++) {
        CUDA_TRY(cudaGraphLaunch(graph, stream));
        CUDA_TRY(cudaEventRecord(job->marks[i], stream));
    }
    CUDA_TRY(cudaStreamSynchronize(stream));
    float least_ms = INFINITY;
    for (int32_t i = 1; i <= REPLAYS; i++) {
        float ms;
        CUDA_TRY(cudaEventElapsedTime(&ms, job->marks[i - 1], job->marks[i]));
        least_ms = MIN_OF(least_ms, ms);
    }
    out->each_us = least_ms * 1000 / REPEATS;
    /* Not from the clock: a rank that the system held up once must not cut the timing short. */
    out->spent_us = out->each_us * (1 + REPLAYS * REPEATS);
    return STATUS_OK;
}

static status time_method(void *context, size_t bytes, bool by_peers, method_time *out) {
    timing *job = context;
    job->bytes = bytes;
    job->by_peers = by_peers;
    /* This loads the kernels and lets NCCL connect, neither of which may wait for the capture. */
    TRY(job->queue_once(job));
    CUDA_TRY(cudaStreamSynchronize(job->self->queue.stream));
    cudaGraphExec_t graph;
    TRY(graphs_capture(job->self, &graph, queue_repeats, job));
    status result = replay(job, graph, out);
    cudaGraphExecDestroy(graph);
    return result;
}

static status choose_both(timing *job) {
    backend *self = job->self;
    /* From the pool, since NCCL may be faster on a registered buffer, which a step's is. */
    TRY(collectives_take_buffer(self, (void **)&job->scratch, SCRATCH_BYTES));
    for (size_t i = 0; i < COUNT_OF(job->marks); i++) {
        CUDA_TRY(cudaEventCreate(&job->marks[i]));
    }
    job->queue_once = queue_reduce;
    TRY(method_choose(&self->reduces, &self->options, time_method, job));
    job->queue_once = queue_gather;
    return method_choose(&self->gathers, &self->options, time_method, job);
}

/* From the lowest bit: the sizes of reduces, those of gathers, and a 1 that tells "none" from "not chosen yet". */
uint32_t peer_timing_encode(const backend *self) {
    return self->reduces.by_peers | self->gathers.by_peers << METHOD_SIZES | 1u << 2 * METHOD_SIZES;
}

void peer_timing_restore(backend *self, uint32_t peer_sizes) {
    self->reduces = (method_choice){LARGEST_REDUCE_BYTES >> (METHOD_SIZES - 1), peer_sizes & METHOD_ALL_SIZES};
    self->gathers =
        (method_choice){LARGEST_GATHER_BYTES >> (METHOD_SIZES - 1), peer_sizes >> METHOD_SIZES & METHOD_ALL_SIZES};
}

void peer_timing_assume(backend *self, bool by_peers) {
    peer_timing_restore(self, by_peers ? UINT32_MAX : 0);
}

status peer_timing_choose(backend *self) {
    timing job = {.self = self};
    peer_timing_assume(self, true);
    status result = choose_both(&job);
    collectives_return_buffer(self, job.scratch);
    for (size_t i = 0; i < COUNT_OF(job.marks) && job.marks[i]; i++) {
        cudaEventDestroy(job.marks[i]);
    }
    return status_context(result, "timing peer memory against NCCL");
}
