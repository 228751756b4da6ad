/* The CUDA backend's state, shared by its files. See backend.h for which thread may do what. */
#pragma once

#include <cublasLt.h>
#include <nccl.h>

#include "lib/backend/backend.h"
#include "lib/backend/cuda/gemm/tuning_cache.h"
#include "lib/backend/cuda/moe/launchers.h"
#include "lib/backend/cuda/runtime/staging.h"
#include "lib/backend/method_choice.h"
#include "lib/backend/nvidia.h"
#include "lib/backend/step_work.h"
#include "lib/base/vec.h"

#if CUDART_VERSION < NVIDIA_OLDEST_CUDA
#error "This CUDA toolkit is too old: see docs/requirements.md. `make CUDA_HOME=` builds without the CUDA backend."
#endif
#if NCCL_VERSION_CODE < NVIDIA_OLDEST_NCCL
#error "This NCCL is too old: see docs/requirements.md. `make CUDA_HOME=` builds without the CUDA backend."
#endif

enum {
    WRITE_BUFFERS = 8,
    WRITE_BUFFER_BYTES = 2 << 20,
    MATMUL_RECENT = 8, /* more than the distinct GEMMs of a step */
};

/* Pinned buffers, used in turn, through which `write` copies without waiting for the device. */
typedef struct {
    char *memory; /* [WRITE_BUFFERS][WRITE_BUFFER_BYTES] */
    cudaEvent_t drained[WRITE_BUFFERS];
    int32_t current;
    size_t used_bytes;
} write_ring;

/* The pinned buffer of `upload`, which belongs to the thread that calls it. */
typedef struct {
    char *memory; /* [WRITE_BUFFER_BYTES] */
    cudaStream_t stream;
    cudaEvent_t drained;
} upload_path;

typedef struct {
    char *start;
    size_t bytes;
} allocation;

typedef struct {
    cublasLtHandle_t handle;
    void *workspace;
    matmul_choices choices;
    bool may_time;
    cudaEvent_t trial_ends[2];
    size_t trial_runs;
    /* Every layer asks for the same few shapes, so the latest algorithms are kept. */
    matmul_shape shapes[MATMUL_RECENT];
    cublasLtMatmulAlgo_t algorithms[MATMUL_RECENT];
    int32_t oldest;
} matmul_state;

enum { TARGET_PASS = -1 };

/* What decides the launches of a pass that is captured. It is compared as bytes. */
typedef struct {
    int32_t pass; /* TARGET_PASS, or one of the drafter's */
    staging_bucket bucket;
    int32_t is_brief; /* 1 if it takes only batches that are */
} graph_key;

typedef struct {
    graph_key key;
    bool is_lazy;       /* it was captured at its first use, and may be dropped */
    uint64_t last_step; /* that used it */
    cudaGraphExec_t graph;
} pass_graph;

/* One of a step's batches, once it is packed. */
typedef struct {
    staging_shape shape;
    size_t offset; /* of its arrays, in the staged step and in the device's copy of that */
    graph_key key; /* its bucket counts only if it has a graph */
    bool has_graph;
    bool resumes; /* it is the drafter's, and its states go on after this step's accepted drafts */
} packed_batch;

typedef struct {
    char *staged;       /* pinned: the step on its way to the device */
    step_report report; /* pinned, and written by the device */
    int32_t result_count, outcome_count;
    /* Both are pinned, and NULL for a pass without pooling. */
    pooled_run *staged_runs; /* [max_sequences], on their way to the device */
    float *vectors;          /* [max_sequences, vector_width], written by the device */
    cudaEvent_t done;
} step_slot;

/* All that `prepare` makes. */
typedef struct {
    backend_pass *pass;
    void *context;
    staging staging, drafter_staging;
    int32_t brief_context, drafter_brief_context; /* as attention_room gave them */
    int32_t most_decodes;                         /* that have a graph */
    char *step_memory;                            /* the device's copy of a staged step */
    size_t anchor;                                /* its offset there; see staging.h */
    char *drafter_memory; /* each of the drafter's batches is settled into this, where its graphs find it */
    draft_memory drafts;
    int32_t *caps; /* [max_sequences], on the device */

    /* The step that was submitted last. */
    drafts_needs needs;
    packed_batch drafter_batches[BATCH_MAX_DRAFTER_BATCHES];

    device_batch batch;   /* what the operations now being queued work on */
    device_batch on_host; /* the same in the staged step, so with nominal positions */
    delta_work recurrent; /* its lists for recurrent layers */
    int32_t pass_number;  /* as in graph_key */
    bool is_brief;        /* it is one row that sees at most its brief context */

    decode_scratch scratch;
    float *zero_frequencies; /* [head_dim / 2]: a rotation that changes nothing */
    shrunk_rows shrunk;
    row_term *terms; /* [MAX_ROW_TERMS] */
    route_state routes;
    pooled_run *pooled_runs; /* [max_sequences], on the device */
    int32_t pooled_count;    /* of the batch being queued; 0 while a graph is captured */
    VEC(void *) allocations;
    VEC(pass_graph) graphs;
    step_slot slots[BACKEND_STEPS_IN_FLIGHT];
    uint64_t submitted, collected;
    uint64_t touched_experts; /* as the step that was collected last reported it */
} step_state;

typedef struct {
    void *memory, *registration;
    size_t bytes;
    bool taken;
} shared_buffer;

struct backend {
    backend_options options;
    struct cudaDeviceProp properties;
    kernel_queue queue;
    ncclComm_t all_ranks, stage_ranks; /* each is NULL where a rank would be alone in it */
    int32_t ranks_on_node;
    bool stage_spans_nodes;
    size_t free_shared_bytes; /* of /dev/shm, before NCCL took any */
    VEC(shared_buffer) buffers;
    peer_links peers;
    method_choice reduces, gathers;
    bool uses_peers; /* for any size of either */
    bool has_hopper_kernels;
    bool has_hopper_tiles; /* the tiled GEMM is among them */
    bool multiplies_fp8;
    VEC(allocation) allocations;
    write_ring writes;
    upload_path uploads;
    matmul_state matmul;
    step_state steps;
};

/* Of the batch being queued, for operations on all of its rows. */
static inline step_facts facts_of_rows(const backend *self) {
    const device_batch *step = &self->steps.batch;
    return (step_facts){step->row_count, step->adapted_rows.count > 0, self->multiplies_fp8};
}

MUST_USE status cuda_check(cudaError_t error, const char *call);
#define CUDA_TRY(call) TRY(cuda_check(call, #call))

/* memory.c */
MUST_USE status memory_open(backend *self);
void memory_close(backend *self);
status memory_allocate(backend *self, void **out, size_t bytes);
status memory_load(backend *self, const backend_piece *pieces, size_t count, backend_reader *reader, void *context);
status memory_write(backend *self, void *to, const void *from, size_t bytes);
status memory_upload(backend *self, void *to, const void *from, size_t bytes);
allocation memory_holding(const backend *self, const void *address);
status memory_read(backend *self, void *to, const void *from, size_t bytes);

/* cublas.c */
MUST_USE status matmul_open(backend *self);
void matmul_close(backend *self);
/* Whether the library multiplies FP8 with a scale for each row of both operands on such a device. */
bool matmul_has_fp8(const struct cudaDeviceProp *properties);
/* Before any step: a new shape is then timed with each algorithm, which leaves garbage in its `out`. */
void matmul_allow_timing(backend *self, bool allowed);
/* For an op that has no norm and only stores or adds. With FP8 weights it reads the input's codes. The rows of its
 * `out` lie `out_width` apart. */
MUST_USE status matmul_run(backend *self, const gemm_op *op, int32_t rows, int32_t out_width);

/* collectives.c */
int32_t collectives_version(void);
MUST_USE status collectives_open(backend *self);
void collectives_close(backend *self, bool in_order);
status collectives_take_buffer(backend *self, void **out, size_t bytes);
void collectives_return_buffer(backend *self, void *buffer);
status collectives_run(backend *self, const collective_op *op);
MUST_USE status collectives_gather(backend *self, float *all, const float *mine, size_t count);

/* peers.c */
MUST_USE status peers_open(backend *self);
void peers_close(backend *self);
/* Fails if a finished kernel gave up waiting for another rank. */
MUST_USE status peers_check(const backend *self);

/* peer_timing.c. The first three set `reduces` and `gathers`: to one method; collectively, to the faster at each size;
 * and to what peer_timing_encode gave in an earlier world, which is never 0. */
void peer_timing_assume(backend *self, bool by_peers);
MUST_USE status peer_timing_choose(backend *self);
void peer_timing_restore(backend *self, uint32_t peer_sizes);
uint32_t peer_timing_encode(const backend *self);

/* graphs.c */
/* Captures what `pass` queues, without running it. The caller destroys the graph. */
MUST_USE status graphs_capture(backend *self, cudaGraphExec_t *out, backend_pass *pass, void *context);
/* The graph for a key, which lasts until the next call. If there is none yet, it captures `queue` on the backend. */
MUST_USE status graphs_get(backend *self, cudaGraphExec_t *out, const graph_key *key, backend_pass *queue);
void graphs_close(backend *self);

/* steps.c */
status steps_prepare(backend *self, const backend_limits *limits, backend_pass *pass, void *context);
status steps_submit(backend *self, const batch *step);
status steps_sample_late(backend *self, const batch *step, const sample_op *op);
status steps_collect(backend *self, const batch_result **results, int32_t *count);
uint64_t steps_touched_experts(backend *self);
const float *steps_vectors(backend *self);
const batch_outcome *steps_outcomes(backend *self, int32_t *count);
status steps_pooling(backend *self, const pooling_op *op);
void steps_close(backend *self);

/* What a pass's attention needs of the step's lists and scratch. */
typedef struct {
    int32_t wave_items[BATCH_MAX_GROUPS]; /* decode items that the device runs at once */
    int32_t item_floats, item_arrivals;   /* what each takes of the decode_scratch */
    int32_t head_dim;                     /* the largest that is rotated */
    int32_t brief_context; /* a lone row that sees no more positions has kernels and a graph of its own; 0 for none */
} attention_room;

/* attend.c, latent.c, delta.c */
attention_room attention_room_for(const backend_limits *limits, int32_t multiprocessors);
status operation_wide_norm(backend *self, const wide_norm_op *op);
status operation_attend(backend *self, const attend_op *op);
attention_room latent_room_for(const backend_limits *limits, int32_t multiprocessors);
status operation_latent(backend *self, const latent_op *op);
status operation_delta(backend *self, const delta_op *op);

/* experts.c */
bool folds_shared_expert(const backend *self, bool is_gated);
status operation_route(backend *self, const route_op *op);
status operation_experts(backend *self, const experts_op *op);
/* At the end of a pass. It queues nothing if that has routed nothing. */
MUST_USE status count_touched_experts(backend *self);

/* operations.c, gemm.c, reduce.c */
status operation_embed(backend *self, const embed_op *op);
status operation_join(backend *self, const join_op *op);
status operation_copy(backend *self, const copy_op *op);
status operation_arrange(backend *self, const matrix *first, int32_t count);
status operation_gemm(backend *self, const gemm_op *op);
status operation_quantize(backend *self, const quantize_op *op);
status operation_reduce(backend *self, const reduce_op *op);
status operation_relay(backend *self, const relay_op *op);
/* By the given method, which must be able to take that size. */
MUST_USE status reduce_all_rows(backend *self, const reduce_op *op, int32_t rows, bool by_peers);
MUST_USE status gather_floats(backend *self, float *all, const float *mine, size_t count, bool by_peers);
MUST_USE status gather_over_stage(backend *self, float *all, const float *mine, size_t count);
/* Either the late outputs or the others, from logits that are already gathered. */
MUST_USE status sample_outputs(backend *self, const sample_op *op, bool late);
status operation_sample(backend *self, const sample_op *op);
