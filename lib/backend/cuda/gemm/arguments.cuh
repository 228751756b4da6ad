/* What the GEMM kernels and the adapters' kernels are given of a gemm_op. */
#pragma once

#include "lib/backend/cuda/runtime/primitives.cuh"

/* A kernel's parameters lie in constant memory, whose cache is cold at each launch. These kernels last microseconds and
 * read some parameters only after their input is ready, so every further cache line shows in the time of a decode step.
 * They therefore take only the members that they read, which is a fraction of the operation. */
struct gemm_arguments {
    void *out;
    const void *in;
    struct {
        const void *data;
        int32_t rows, columns;
    } weight;
    norm_params norm;
    const void *bias;
    gemm_epilogue epilogue;
    int32_t out_width;
    adapter_site adapters;

    explicit gemm_arguments(const gemm_op *op)
        : out(op->out.values), in(op->in.values), weight{op->weight.data, op->weight.rows, op->weight.columns},
          norm(op->norm), bias(op->bias), epilogue(op->epilogue), out_width(gemm_out_width(op)),
          adapters(op->adapters) {}
};
