/* GEMMs of many rows, by cuBLASLt. It thinks in columns, so it is asked for out^T = weight * in^T. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "lib/backend/cuda/runtime/state.h"
#include "lib/base/mem.h"

#define WORKSPACE_BYTES (32 * MIB) /* what NVIDIA recommends for Hopper */
/* A GEMM with smaller weights is not worth timing, and one with larger needs no repeats. */
#define LEAST_TIMED_BYTES (4 * MIB)
#define TRIAL_BYTES (400 * MIB)
/* The library's first suggestion stands unless another beats it by more than the noise. */
#define WORTHWHILE_SHARE 0.98f

/* The tensor cores sum FP8 products in fewer bits than a float has, and lose more as the sum grows longer. Beyond this
 * length the library moves partial sums into floats, which costs a fifth of its speed. */
enum { MAX_FAST_SUM_COLUMNS = 5120 };

enum { SUGGESTIONS = 8, MAX_TRIAL_REPEATS = 4, ROW_SCALES_VERSION = 120900, FP8_ARCHITECTURE = 9 };

static status blas_check(cublasStatus_t error, const char *call) {
    return error ? status_fail(STATUS_DEVICE, "%s: %s", call, cublasLtGetStatusString(error)) : STATUS_OK;
}

#define BLAS_TRY(call) TRY(blas_check(call, #call))
#define SET(operation, name, value)                                                                                    \
    BLAS_TRY(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_##name, &(value), sizeof(value)))

typedef struct {
    const gemm_op *op;
    const void *in; /* its values or its codes */
    matmul_shape shape;
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t weight_layout, in_layout, out_layout;
} matmul;

static status describe_scales(cublasLtMatmulDesc_t operation, const float *of_weights, const float *of_rows) {
#if CUBLAS_VERSION >= 120900
    int32_t by_rows = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
    SET(operation, A_SCALE_MODE, by_rows);
    SET(operation, B_SCALE_MODE, by_rows);
#endif
    SET(operation, A_SCALE_POINTER, of_weights);
    SET(operation, B_SCALE_POINTER, of_rows);
    return STATUS_OK;
}

static status describe(matmul *out, const gemm_op *op, int32_t rows, int32_t out_width) {
    int32_t outputs = op->weight.rows, inputs = op->weight.columns;
    bool in_fp8 = op->weight.format == FORMAT_FP8_ROWS;
    out->op = op;
    out->in = in_fp8 ? op->in.codes : op->in.values;
    out->shape = (matmul_shape){rows, outputs, inputs, (int32_t)op->epilogue * 4 + in_fp8 * 2 + !!op->bias};
    cublasOperation_t transpose = CUBLAS_OP_T;
    cublasLtEpilogue_t add_bias = CUBLASLT_EPILOGUE_BIAS;
    BLAS_TRY(cublasLtMatmulDescInit(&out->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    SET(&out->operation, TRANSA, transpose);
    if (op->bias) {
        SET(&out->operation, EPILOGUE, add_bias);
        SET(&out->operation, BIAS_POINTER, op->bias);
    }
    if (in_fp8) {
        int8_t fast = inputs <= MAX_FAST_SUM_COLUMNS ? 1 : 0;
        SET(&out->operation, FAST_ACCUM, fast);
        TRY(describe_scales(&out->operation, op->weight.scales, op->in.scales));
    }
    cudaDataType_t type = in_fp8 ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
    BLAS_TRY(cublasLtMatrixLayoutInit(&out->weight_layout, type, inputs, outputs, inputs));
    BLAS_TRY(cublasLtMatrixLayoutInit(&out->in_layout, type, inputs, rows, inputs));
    BLAS_TRY(cublasLtMatrixLayoutInit(&out->out_layout, op->epilogue == GEMM_LOGITS ? CUDA_R_32F : CUDA_R_16BF, outputs,
                                      rows, out_width));
    return STATUS_OK;
}

static cublasStatus_t queue(matmul_state *self, matmul *wanted, const void *weights,
                            const cublasLtMatmulAlgo_t *algorithm, cudaStream_t stream) {
    float one = 1, keep = wanted->op->epilogue == GEMM_ADD ? 1 : 0;
    return cublasLtMatmul(self->handle, &wanted->operation, &one, weights, &wanted->weight_layout, wanted->in,
                          &wanted->in_layout, &keep, wanted->op->out.values, &wanted->out_layout,
                          wanted->op->out.values, &wanted->out_layout, algorithm, self->workspace, WORKSPACE_BYTES,
                          stream);
}

static status suggest(matmul_state *self, cublasLtMatmulHeuristicResult_t *suggestions, int *count, matmul *wanted) {
    cublasLtMatmulPreferenceOpaque_t wishes;
    uint64_t workspace_bytes = WORKSPACE_BYTES;
    /* The other schemes for a split sum round its parts to bf16. */
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    BLAS_TRY(cublasLtMatmulPreferenceInit(&wishes));
    BLAS_TRY(cublasLtMatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes,
                                                  sizeof workspace_bytes));
    BLAS_TRY(cublasLtMatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions,
                                                  sizeof reductions));
    BLAS_TRY(cublasLtMatmulAlgoGetHeuristic(self->handle, &wanted->operation, &wanted->weight_layout,
                                            &wanted->in_layout, &wanted->out_layout, &wanted->out_layout, &wishes,
                                            *count, suggestions, count));
    if (!*count) {
        return status_fail(STATUS_DEVICE, "cuBLASLt has no algorithm for %d rows of a %d x %d matrix",
                           wanted->shape.rows, wanted->shape.outputs, wanted->shape.inputs);
    }
    return STATUS_OK;
}

/* In a step the weights are never in the cache, so each run takes other bytes of the model for them. The stream is one
 * of its own, since the backend's is being captured. */
static status time_algorithm(backend *self, float *ms, matmul *wanted, const cublasLtMatmulAlgo_t *algorithm) {
    matmul_state *state = &self->matmul;
    allocation model = memory_holding(self, wanted->op->weight.data);
    size_t bytes = ROUND_UP(matrix_data_bytes(&wanted->op->weight), BACKEND_ALIGN_BYTES),
           places = MAX_OF(model.bytes / bytes, 1);
    size_t repeats = MIN_OF(DIVIDE_UP(TRIAL_BYTES, bytes), MAX_TRIAL_REPEATS);
    for (size_t run = 0; run <= repeats; run++) {
        if (queue(state, wanted, model.start + state->trial_runs++ % places * bytes, algorithm, cudaStreamPerThread)) {
            *ms = INFINITY;
            return STATUS_OK;
        }
        if (run == 0 || run == repeats) {
            CUDA_TRY(cudaEventRecord(state->trial_ends[run > 0], cudaStreamPerThread));
        }
    }
    CUDA_TRY(cudaEventSynchronize(state->trial_ends[1]));
    CUDA_TRY(cudaEventElapsedTime(ms, state->trial_ends[0], state->trial_ends[1]));
    return STATUS_OK;
}

static status find_fastest(backend *self, int32_t *place, matmul *wanted,
                           const cublasLtMatmulHeuristicResult_t *suggestions, int count) {
    float to_beat = INFINITY;
    *place = 0;
    for (int32_t i = 0; i < count; i++) {
        float ms;
        TRY(time_algorithm(self, &ms, wanted, &suggestions[i].algo));
        if (ms < to_beat) {
            *place = i;
            to_beat = i == 0 ? ms * WORTHWHILE_SHARE : ms;
        }
    }
    choices_add(&self->matmul.choices, (matmul_choice){wanted->shape, *place});
    return STATUS_OK;
}

static status choose(backend *self, cublasLtMatmulAlgo_t *out, matmul *wanted) {
    matmul_state *state = &self->matmul;
    int32_t place = choices_find(&state->choices, wanted->shape);
    bool times = place < 0 && state->may_time && matrix_data_bytes(&wanted->op->weight) >= LEAST_TIMED_BYTES;
    cublasLtMatmulHeuristicResult_t suggestions[SUGGESTIONS];
    int count = times || place > 0 ? SUGGESTIONS : 1;
    TRY(suggest(state, suggestions, &count, wanted));
    if (times) {
        TRY(find_fastest(self, &place, wanted, suggestions, count));
    }
    *out = suggestions[place > 0 && place < count ? place : 0].algo;
    return STATUS_OK;
}

status matmul_run(backend *self, const gemm_op *op, int32_t rows, int32_t out_width) {
    matmul_state *state = &self->matmul;
    matmul wanted;
    TRY(describe(&wanted, op, rows, out_width));
    int32_t at = 0;
    while (at < MATMUL_RECENT && memcmp(&state->shapes[at], &wanted.shape, sizeof wanted.shape) != 0) {
        at++;
    }
    if (at == MATMUL_RECENT) {
        at = state->oldest;
        TRY(choose(self, &state->algorithms[at], &wanted));
        state->shapes[at] = wanted.shape;
        state->oldest = (at + 1) % MATMUL_RECENT;
    }
    return blas_check(queue(state, &wanted, op->weight.data, &state->algorithms[at], self->queue.stream),
                      "cublasLtMatmul");
}

void matmul_allow_timing(backend *self, bool allowed) {
    self->matmul.may_time = allowed;
    memset(self->matmul.shapes, 0, sizeof self->matmul.shapes);
}

bool matmul_has_fp8(const struct cudaDeviceProp *properties) {
    return properties->major == FP8_ARCHITECTURE && MIN_OF(cublasLtGetVersion(), CUBLAS_VERSION) >= ROW_SCALES_VERSION;
}

status matmul_open(backend *self) {
    matmul_state *state = &self->matmul;
    char device[320];
    snprintf(device, sizeof device, "%s %d %zu", self->properties.name, self->properties.multiProcessorCount,
             cublasLtGetVersion());
    choices_open(&state->choices, device);
    BLAS_TRY(cublasLtCreate(&state->handle));
    CUDA_TRY(cudaEventCreate(&state->trial_ends[0]));
    CUDA_TRY(cudaEventCreate(&state->trial_ends[1]));
    return memory_allocate(self, &state->workspace, WORKSPACE_BYTES);
}

void matmul_close(backend *self) {
    matmul_state *state = &self->matmul;
    for (size_t i = 0; i < COUNT_OF(state->trial_ends) && state->trial_ends[i]; i++) {
        cudaEventDestroy(state->trial_ends[i]);
    }
    if (state->handle) {
        cublasLtDestroy(state->handle);
    }
    choices_close(&state->choices);
}
