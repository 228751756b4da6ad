#include "lib/backend/backend.h"

#include "lib/backend/cpu/cpu.h"
#include "lib/backend/cuda_library.h"
#include "lib/backend/experts_choice.h"
#include "lib/backend/kernel_choice.h"
#include "lib/base/mem.h"

status backend_find(const backend_interface **out, backend_kind kind) {
    if (kind == BACKEND_CUDA) {
        return cuda_library_load(out);
    }
    *out = &cpu_backend;
    return STATUS_OK;
}

const char *backend_name(backend_kind kind) {
    return kind == BACKEND_CUDA ? "cuda" : "cpu";
}

dtype backend_activation_type(backend_kind kind) {
    return kind == BACKEND_CUDA ? DTYPE_BF16 : DTYPE_F32;
}

weight_format backend_weight_format(backend_kind kind, dtype stored) {
    return kind == BACKEND_CUDA ? FORMAT_BF16 : format_of_type(stored);
}

size_t backend_weight_scratch_bytes(backend_kind kind, const matrix *weight, bool input_has_codes) {
    bool dequantizes = kind == BACKEND_CUDA && gemm_needs_dequantizing(weight->format, input_has_codes);
    return dequantizes ? (size_t)dequantized_slab_rows(weight) * weight->columns * dtype_size(DTYPE_BF16) : 0;
}

size_t backend_block_scratch_bytes(backend_kind kind, int32_t max_rows, int32_t columns) {
    if (kind == BACKEND_CPU) {
        return BACKEND_ALIGN_BYTES; /* it rounds the input as it packs it, so the scratch only has to exist */
    }
    size_t codes = (size_t)max_rows * columns, scales = (size_t)max_rows * DIVIDE_UP(columns, BACKEND_BLOCK_COLUMNS);
    return ROUND_UP(codes, BACKEND_ALIGN_BYTES) + ROUND_UP(scales * sizeof(float), BACKEND_ALIGN_BYTES);
}

size_t backend_experts_scratch_bytes(backend_kind kind, const experts_shape *shape) {
    return kind == BACKEND_CUDA ? experts_layout_of(shape).bytes : cpu_experts_scratch_bytes(shape);
}

status backend_check_capped_head_dim(backend_kind kind, int32_t head_dim) {
    if (kind == BACKEND_CUDA && head_dim != 128 && head_dim != 256) {
        return status_fail(
            STATUS_UNSUPPORTED,
            "attn_logit_softcapping with head size %d is not supported: the CUDA backend caps scores at 128 and 256",
            head_dim);
    }
    return STATUS_OK;
}

status backend_check_head_dim(backend_kind kind, int32_t head_dim) {
    if (kind == BACKEND_CUDA && head_dim != 64 && head_dim != 96 && head_dim != 128 && head_dim != 256 &&
        head_dim != 512) {
        return status_fail(STATUS_UNSUPPORTED,
                           "head size %d is not supported: the CUDA backend takes 64, 96, 128, 256 and 512", head_dim);
    }
    if (head_dim <= 0 || head_dim > CPU_MAX_HEAD_DIM || head_dim % BACKEND_COLUMN_MULTIPLE) {
        return status_fail(STATUS_UNSUPPORTED,
                           "head size %d is not supported: the CPU backend takes multiples of %d up to %d", head_dim,
                           BACKEND_COLUMN_MULTIPLE, CPU_MAX_HEAD_DIM);
    }
    return STATUS_OK;
}
