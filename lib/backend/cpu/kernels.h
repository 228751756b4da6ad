/* The inner loops, compiled once for each level of vector instructions. Pure: any thread may call them. Lengths are
 * multiples of 8, and nothing needs to be aligned. */
#pragma once

#include "lib/backend/cpu/cpu.h"

enum {
    KERNEL_MAX_SPAN = 768,
    KERNEL_MAX_QUERIES = 6,
};

/* A dot product is summed one span of columns at a time, so that its operands stay in cache. The spans depend on the
 * number of columns alone, which makes the order of additions the same for every batch. */
static inline int32_t kernel_span(int32_t columns) {
    int32_t spans = (columns + KERNEL_MAX_SPAN - 1) / KERNEL_MAX_SPAN;
    return ((columns + spans - 1) / spans + 31) / 32 * 32;
}

/* sums[i, r] = weight[first_row + r] . inputs[first_input + i]. The scales of FORMAT_FP8_ROWS are left to the caller,
 * who can apply them to the sums. In a format without scales `rows` may be any number, and the sums are then written up
 * to the next multiple of 4. */
typedef struct {
    float *sums; /* [input_count, sums_stride] */
    int32_t sums_stride;
    matrix weight;
    int32_t first_row, rows;
    const float *inputs; /* for each span in turn, [packed_count, its columns] */
    int32_t packed_count, first_input, input_count;
} kernel_gemm;

/* Attention of one row's queries that share a KV head, over positions [begin, end). */
typedef struct {
    float *out;           /* [query_count, head_dim] */
    const float *queries; /* [query_count, head_dim] */
    int32_t query_count, head_dim;
    const char *kv; /* the head's keys and values in block 0 */
    bool kv_is_fp8;
    size_t page_bytes;
    const int32_t *blocks; /* of the page that holds `begin`, and `tables` entries further on of each next one */
    int32_t tables;
    int32_t begin, end;
    float score_scale, score_cap;
    const float *sinks; /* [query_count], or NULL */
    const float *gates; /* [query_count, head_dim], whose sigmoid multiplies `out`; or NULL */
} kernel_attention;

typedef struct {
    void (*multiply)(const kernel_gemm *gemm);
    void (*attend)(const kernel_attention *attention);
    /* What RMSNorm multiplies by. */
    float (*inverse_rms)(const float *values, int32_t count, float epsilon);
    /* The largest magnitude, passing over NaN. */
    float (*largest)(const float *values, int32_t count);
    /* out = function(in) * ups, or function(in) if `ups` is NULL */
    void (*activate)(float *out, const float *in, const float *ups, int32_t count, activation_function function);
    void (*gate)(float *out, const float *gates, const float *ups, int32_t count, gate_function function);
    /* out = limit * tanh(in / limit) */
    void (*cap)(float *out, const float *in, int32_t count, float limit);
} cpu_kernels;

extern const cpu_kernels cpu_kernels_portable, cpu_kernels_avx2, cpu_kernels_avx512;

const cpu_kernels *cpu_kernels_for(cpu_level level);
