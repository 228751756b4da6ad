#include "tests/kernels/formats.h"

#include <string.h>

#include "lib/backend/cpu/cpu.h"
#include "lib/backend/fp8.h"
#include "lib/backend/sampling.h"
#include "lib/base/mem.h"
#include "tests/kernels/pool.h"

enum { PAGE_HEADS = 2 * BATCH_PAGE_TOKENS, FP8_NAN = 0x7f };

typedef struct {
    size_t codes, scale;
} head_offsets;

static dtype held_type(const scene *from, int index, backend_kind kind) {
    return from->tensors[index].storage == AS_ACTIVATION ? backend_activation_type(kind) : scene_type(from, index);
}

static head_offsets locate_head(size_t head, size_t head_dim) {
    size_t page = head / PAGE_HEADS * fp8_kv_head_bytes((int32_t)head_dim);
    return (head_offsets){page + head % PAGE_HEADS * head_dim,
                          page + PAGE_HEADS * head_dim + head % PAGE_HEADS * sizeof(float)};
}

/* Three kinds, all of which decode to NaN. Returns the scale. */
static float encode_garbage(char *codes, size_t head, size_t head_dim) {
    static const float SCALES[] = {NAN, INFINITY, 3e38f};
    size_t kind = head % COUNT_OF(SCALES);
    for (size_t i = 0; i < head_dim; i++) {
        codes[i] = (char)(kind == 0 ? sampling_mix(head * head_dim + i) : kind == 1 ? 0 : FP8_NAN);
    }
    return SCALES[kind];
}

static float encode_head(char *codes, const float *values, size_t head_dim) {
    float largest = 0, scaled[CPU_MAX_HEAD_DIM];
    for (size_t i = 0; i < head_dim; i++) {
        largest = MAX_OF(largest, fabsf(values[i]));
    }
    float scale = fp8_kv_scale(largest);
    for (size_t i = 0; i < head_dim; i++) {
        scaled[i] = values[i] / scale;
    }
    dtype_convert(codes, DTYPE_F8, scaled, DTYPE_F32, head_dim);
    return scale;
}

static void encode_pages(char *encoded, const float *values, size_t count, size_t head_dim) {
    for (size_t head = 0; head < count / head_dim; head++, values += head_dim) {
        head_offsets at = locate_head(head, head_dim);
        float scale = isnan(*values) ? encode_garbage(encoded + at.codes, head, head_dim)
                                     : encode_head(encoded + at.codes, values, head_dim);
        memcpy(encoded + at.scale, &scale, sizeof scale);
    }
}

static void decode_pages(float *values, const char *encoded, size_t count, size_t head_dim) {
    for (size_t head = 0; head < count / head_dim; head++, values += head_dim) {
        head_offsets at = locate_head(head, head_dim);
        float scale;
        memcpy(&scale, encoded + at.scale, sizeof scale);
        dtype_convert(values, DTYPE_F32, encoded + at.codes, DTYPE_F8, head_dim);
        for (size_t i = 0; i < head_dim; i++) {
            values[i] *= scale;
        }
    }
}

size_t format_bytes(const scene *from, int index, backend_kind kind, size_t count) {
    if (from->tensors[index].storage == AS_FP8_KV) {
        int32_t head_dim = from->shape->heads.head_dim;
        return count / head_dim / PAGE_HEADS * fp8_kv_head_bytes(head_dim);
    }
    return from->tensors[index].storage == AS_BYTES ? count : count * dtype_size(held_type(from, index, kind));
}

/* Integers pass as f32, which is a plain copy. */
void format_encode(char *encoded, const scene *from, int index, backend_kind kind, const float *values, size_t count) {
    storage held = from->tensors[index].storage;
    if (held == AS_POOL) {
        pool_encode(encoded, from, index, backend_activation_type(kind));
    } else if (held == AS_BYTES) {
        memcpy(encoded, values, count);
    } else if (held == AS_FP8_KV) {
        encode_pages(encoded, values, count, from->shape->heads.head_dim);
    } else {
        dtype_convert(encoded, held_type(from, index, kind), values, DTYPE_F32, count);
    }
}

void format_decode(float *values, const scene *from, int index, backend_kind kind, const char *encoded, size_t count) {
    if (from->tensors[index].storage == AS_FP8_KV) {
        decode_pages(values, encoded, count, from->shape->heads.head_dim);
    } else {
        dtype_convert(values, DTYPE_F32, encoded, held_type(from, index, kind), count);
    }
}
