#include "lib/backend/latent_needs.h"

#include "lib/backend/latent_work.h"

static bool fits_cpu(int32_t size) {
    return size % BACKEND_COLUMN_MULTIPLE == 0 && size <= LATENT_CPU_MAX_WIDTH;
}

status latent_check(backend_kind kind, const latent_layout *heads, int32_t query_rank) {
    int32_t latent = heads->latent_dim, rope = heads->rope_dim, plain = heads->plain_dim, value = heads->value_dim;
    int32_t multiple = kind == BACKEND_CUDA ? ADAPTER_PART_MULTIPLE : BACKEND_COLUMN_MULTIPLE;
    bool fits = kind == BACKEND_CUDA
                    ? latent == LATENT_GPU_DIM && rope == LATENT_GPU_ROPE_DIM && (plain == 128 || plain == 192) &&
                          (value == 128 || value == 256)
                    : fits_cpu(latent) && fits_cpu(latent + rope) && fits_cpu(plain) && fits_cpu(value);
    if (!fits) {
        return status_fail(
            STATUS_UNSUPPORTED,
            "kv_lora_rank %d, qk_rope_head_dim %d, qk_nope_head_dim %d and v_head_dim %d are not "
            "supported: the %s",
            latent, rope, plain, value,
            kind == BACKEND_CUDA
                ? "CUDA backend takes 512, 64, 128 or 192, and 128 or 256"
                : "CPU backend takes multiples of 8 up to 768, which also bounds the first two together");
    }
    if (query_rank % multiple) {
        return status_fail(STATUS_UNSUPPORTED, "q_lora_rank is %d, but the %s backend needs a multiple of %d",
                           query_rank, kind == BACKEND_CUDA ? "CUDA" : "CPU", multiple);
    }
    return STATUS_OK;
}

size_t latent_scratch_bytes(backend_kind kind, const latent_layout *heads, int32_t max_rows) {
    size_t absorbed = (size_t)max_rows * heads->heads * latent_cached_width(heads);
    return kind == BACKEND_CUDA ? latent_scratch_of(heads, max_rows).bytes : absorbed * sizeof(float);
}
