/* Products of many rows, by cuBLASLt. It thinks in columns, so it is asked for out^T = weight * in^T. */
#include <string.h>

#include "lib/backend/cuda/state.h"
#include "lib/base/mem.h"

#define WORKSPACE_BYTES (32 * MIB) /* what NVIDIA recommends for Hopper */

static status blas_check(cublasStatus_t error, const char *call) {
    return error ? status_fail(STATUS_DEVICE, "%s: %s", call, cublasLtGetStatusString(error)) : STATUS_OK;
}

#define BLAS_TRY(call) TRY(blas_check(call, #call))

typedef struct {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t weight, in, out;
} description;

static status describe(description *out, int32_t rows, const project_op *op) {
    int32_t outputs = op->weight.rows, inputs = op->weight.columns;
    cublasOperation_t transpose = CUBLAS_OP_T;
    BLAS_TRY(cublasLtMatmulDescInit(&out->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    BLAS_TRY(
        cublasLtMatmulDescSetAttribute(&out->operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof transpose));
    if (op->bias) {
        cublasLtEpilogue_t add_bias = CUBLASLT_EPILOGUE_BIAS;
        BLAS_TRY(
            cublasLtMatmulDescSetAttribute(&out->operation, CUBLASLT_MATMUL_DESC_EPILOGUE, &add_bias, sizeof add_bias));
        BLAS_TRY(cublasLtMatmulDescSetAttribute(&out->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, &op->bias,
                                                sizeof op->bias));
    }
    BLAS_TRY(cublasLtMatrixLayoutInit(&out->weight, CUDA_R_16BF, inputs, outputs, inputs));
    BLAS_TRY(cublasLtMatrixLayoutInit(&out->in, CUDA_R_16BF, inputs, rows, inputs));
    BLAS_TRY(cublasLtMatrixLayoutInit(&out->out, op->epilogue == PROJECT_LOGITS ? CUDA_R_32F : CUDA_R_16BF, outputs,
                                      rows, outputs));
    return STATUS_OK;
}

static status ask_for_algorithm(matmul_state *self, cublasLtMatmulAlgo_t *out, description *product) {
    cublasLtMatmulPreferenceOpaque_t wishes;
    uint64_t workspace_bytes = WORKSPACE_BYTES;
    /* The other schemes for a split sum round its parts to bf16. */
    uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    BLAS_TRY(cublasLtMatmulPreferenceInit(&wishes));
    BLAS_TRY(cublasLtMatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes,
                                                  sizeof workspace_bytes));
    BLAS_TRY(cublasLtMatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions,
                                                  sizeof reductions));
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    BLAS_TRY(cublasLtMatmulAlgoGetHeuristic(self->handle, &product->operation, &product->weight, &product->in,
                                            &product->out, &product->out, &wishes, 1, &best, &found));
    if (!found) {
        return status_fail(STATUS_DEVICE, "cuBLASLt has no algorithm for one of the model's products");
    }
    *out = best.algo;
    return STATUS_OK;
}

static status choose_algorithm(matmul_state *self, const cublasLtMatmulAlgo_t **out, matmul_shape shape,
                               description *product) {
    for (int32_t i = 0; i < MATMUL_CHOICES; i++) {
        if (memcmp(&self->shapes[i], &shape, sizeof shape) == 0) {
            *out = &self->algorithms[i];
            return STATUS_OK;
        }
    }
    TRY(ask_for_algorithm(self, &self->algorithms[self->oldest], product));
    self->shapes[self->oldest] = shape;
    *out = &self->algorithms[self->oldest];
    self->oldest = (self->oldest + 1) % MATMUL_CHOICES;
    return STATUS_OK;
}

status matmul_run(backend *self, void *out, const void *in, int32_t rows, const project_op *op) {
    description product;
    const cublasLtMatmulAlgo_t *algorithm = NULL;
    matmul_shape shape = {rows, op->weight.rows, op->weight.columns, op->epilogue, op->bias != NULL};
    TRY(describe(&product, rows, op));
    TRY(choose_algorithm(&self->matmul, &algorithm, shape, &product));
    float one = 1, keep = op->epilogue == PROJECT_ADD ? 1 : 0;
    return blas_check(cublasLtMatmul(self->matmul.handle, &product.operation, &one, op->weight.data, &product.weight,
                                     in, &product.in, &keep, out, &product.out, out, &product.out, algorithm,
                                     self->matmul.workspace, WORKSPACE_BYTES, self->queue.stream),
                      "cublasLtMatmul");
}

status matmul_open(backend *self) {
    BLAS_TRY(cublasLtCreate(&self->matmul.handle));
    return memory_allocate(self, &self->matmul.workspace, WORKSPACE_BYTES);
}

void matmul_close(backend *self) {
    if (self->matmul.handle) {
        cublasLtDestroy(self->matmul.handle);
    }
}
