/* The CUDA backend's state, shared by its files. See backend.h for which thread may do what. */
#pragma once

#include <cublasLt.h>
#include <nccl.h>

#include "lib/backend/backend.h"
#include "lib/backend/cuda/staging.h"
#include "lib/base/vec.h"

enum {
    WRITE_BUFFERS = 8,
    WRITE_BUFFER_BYTES = 2 << 20,
    MATMUL_CHOICES = 8, /* more than the distinct products of a step */
};

/* Pinned buffers, used in turn, through which `write` copies without waiting for the device. */
typedef struct {
    char *memory; /* [WRITE_BUFFERS][WRITE_BUFFER_BYTES] */
    cudaEvent_t drained[WRITE_BUFFERS];
    int32_t current;
    size_t used_bytes;
} write_ring;

typedef struct {
    int32_t rows, outputs, inputs, epilogue, has_bias;
} matmul_shape;

typedef struct {
    cublasLtHandle_t handle;
    void *workspace;
    /* Every layer asks for the same few shapes, so the latest choices are kept. */
    matmul_shape shapes[MATMUL_CHOICES];
    cublasLtMatmulAlgo_t algorithms[MATMUL_CHOICES];
    int32_t oldest;
} matmul_state;

/* The pass, recorded for steps that only decode and have at most `rows` rows. */
typedef struct {
    int32_t rows;
    cudaGraphExec_t graph;
} recording;

typedef struct {
    void *staged;          /* pinned: the batch on its way to the device */
    batch_result *results; /* pinned, and written by the device */
    int32_t result_count;
    cudaEvent_t done;
} step_slot;

/* All that `prepare` makes. */
typedef struct {
    backend_pass *pass;
    void *context;
    staging_limits limits;
    void *batch_memory;
    device_batch batch; /* what the operations now being queued work on */
    decode_scratch scratch;
    VEC(recording) recordings; /* by rising rows */
    step_slot slots[BACKEND_STEPS_IN_FLIGHT];
    uint64_t submitted, collected;
} step_state;

struct backend {
    backend_options options;
    struct cudaDeviceProp properties;
    kernel_queue queue;
    ncclComm_t communicator; /* NULL in a world of one */
    VEC(void *) allocations;
    write_ring writes;
    matmul_state matmul;
    step_state steps;
};

MUST_USE status cuda_check(cudaError_t error, const char *call);
#define CUDA_TRY(call) TRY(cuda_check(call, #call))

/* memory.c */
MUST_USE status memory_open(backend *self);
void memory_close(backend *self);
status memory_allocate(backend *self, void **out, size_t bytes);
status memory_load(backend *self, const backend_piece *pieces, size_t count, backend_reader *reader, void *context);
status memory_write(backend *self, void *to, const void *from, size_t bytes);
status memory_read(backend *self, void *to, const void *from, size_t bytes);

/* matmul.c: out[rows, weight.rows] from in[rows, weight.columns], with the op's weight, bias, sum and output type. */
MUST_USE status matmul_open(backend *self);
void matmul_close(backend *self);
MUST_USE status matmul_run(backend *self, void *out, const void *in, int32_t rows, const project_op *op);

/* collectives.c */
int32_t collectives_version(void);
MUST_USE status collectives_open(backend *self);
void collectives_close(backend *self, bool in_order);
MUST_USE status collectives_sum(backend *self, void *values, size_t count, ncclDataType_t type);
MUST_USE status collectives_gather(backend *self, float *all, const float *mine, size_t count);

/* steps.c */
status steps_prepare(backend *self, const backend_limits *limits, backend_pass *pass, void *context);
status steps_submit(backend *self, const batch *step);
status steps_collect(backend *self, const batch_result **results, int32_t *count);
void steps_close(backend *self);

/* operations.c */
status operation_embed(backend *self, const embed_op *op);
status operation_project(backend *self, const project_op *op);
status operation_attend(backend *self, const attend_op *op);
status operation_reduce(backend *self, const reduce_op *op);
status operation_sample(backend *self, const sample_op *op);
