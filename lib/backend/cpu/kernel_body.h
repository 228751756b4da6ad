/* The kernels of kernels.h, written once. A level_*.c includes this after defining its vector `floats` of LANES lanes,
 * `quad` of four, HAS_F16_INSTRUCTION, and the helpers multiply_add, widen_bf16, widen_f16, extend_bytes and sum_each.
 *
 * Functions marked LEVEL_INLINE are called with constant types and counts, and so become loops over registers. */
#include <math.h>
#include <string.h>

#include "lib/base/mem.h"

#define UNROLLED _Pragma("GCC unroll 8")

enum {
    TILE_WEIGHTS = 4,
    MAX_STREAMED_INPUTS = 2 * TILE_INPUTS, /* for more, widening the weights once beats widening them for each tile */
    TAIL_LANES = BACKEND_COLUMN_MULTIPLE,  /* what is left of a row that LANES does not divide */
    CACHE_LINE_BYTES = 64,
    MIN_PREFETCH_BYTES = 4096,
};

typedef int32_t integers __attribute__((vector_size(sizeof(floats))));

LEVEL_INLINE floats splat(float value) {
    return value - (floats){0};
}

LEVEL_INLINE floats choose(integers mask, floats if_set, floats otherwise) {
    return (floats)((mask & (integers)if_set) | (~mask & (integers)otherwise));
}

LEVEL_INLINE float sum_lanes(floats values) {
    return sum_each(values, values, values, values)[0];
}

LEVEL_INLINE size_t size_of(dtype type) {
    return type == DTYPE_F32 ? sizeof(float) : type == DTYPE_F8 ? sizeof(uint8_t) : sizeof(uint16_t);
}

/* Moved into a half's place, a code is a 256th of its value. The half's highest exponent bit starts as a copy of the
 * sign, and ends as the carry out of the lower bits, which only NaN has. */
LEVEL_INLINE floats widen_f8(const void *from) {
    halves bits = extend_bytes(from) << 7;
    bits ^= (bits + 0x80) & 0x4000;
    return widen_f16(&bits) * 256.0f;
}

/* Lanes from `lanes` on are zero. */
LEVEL_INLINE floats load_as(dtype type, const void *from, int32_t lanes) {
    floats values = {0};
    if (type == DTYPE_F32 || lanes < LANES) {
        memcpy(&values, from, lanes * size_of(type));
        from = &values;
    }
    return type == DTYPE_F32    ? values
           : type == DTYPE_BF16 ? widen_bf16(from)
           : type == DTYPE_F16  ? widen_f16(from)
                                : widen_f8(from);
}

LEVEL_INLINE floats load(const float *from, int32_t lanes) {
    return load_as(DTYPE_F32, from, lanes);
}

LEVEL_INLINE void store(float *to, floats values, int32_t lanes) {
    memcpy(to, &values, lanes * sizeof(float));
}

/* The lanes of the next vector of a row with `left` elements to go. */
LEVEL_INLINE int32_t lanes_for(int32_t left) {
    return (int)LANES <= (int)TAIL_LANES || left >= LANES ? LANES : TAIL_LANES;
}

/* For x <= 0, as 2^n e^r with a Taylor series for e^r. Zero where the result would be subnormal; NaN stays NaN. */
LEVEL_INLINE floats exponential(floats x) {
    static const float SERIES[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    const float rounder = 0x1.8p23f + 127; /* adding it leaves n, with a float's exponent bias, in the lowest bits */
    const float ln2_high = 0x1.63p-1f, ln2_low = -2.12194440e-4f;
    floats rounded = multiply_add(x, splat((float)M_LOG2E), splat(rounder)), n = rounded - rounder;
    floats r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));
    floats series = splat(1.0f / 5040);
    UNROLLED
    for (size_t i = 0; i < COUNT_OF(SERIES); i++) {
        series = multiply_add(series, r, splat(SERIES[i]));
    }
    return choose(x < -87.0f, splat(0), series * (floats)(((integers)rounded & 0xff) << 23));
}

LEVEL_INLINE floats sigmoid(floats x) {
    integers negative = x < 0.0f;
    floats small = exponential(choose(negative, x, -x));
    return choose(negative, small, splat(1)) / (1.0f + small);
}

/* limit * tanh(x / limit). Near zero, where 1 - e^-2u would cancel, it takes the Taylor series. */
LEVEL_INLINE floats capped(floats x, float limit) {
    static const float SERIES[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
    integers negative = x < 0.0f;
    floats u = choose(negative, -x, x) / limit, small = exponential(-2.0f * u), series = splat(62.0f / 2835);
    UNROLLED
    for (size_t i = 0; i < COUNT_OF(SERIES); i++) {
        series = multiply_add(series, u * u, splat(SERIES[i]));
    }
    floats size = choose(u < 0.25f, u * series, (1.0f - small) / (1.0f + small)) * limit;
    return choose(negative, -size, size);
}

/* TILE_WEIGHTS rows of weights against some inputs, over one span. */
typedef struct {
    float *sums;
    size_t sums_stride;
    const char *weights;
    size_t weight_stride_bytes;
    const float *inputs; /* [count, width] */
    int32_t width;
    const char *upcoming; /* the weights to prefetch meanwhile: as many bytes as the tile has */
} tile;

LEVEL_INLINE void accumulate(floats sums[][TILE_WEIGHTS], const tile *part, dtype type, int32_t count, int32_t column,
                             int32_t lanes) {
    floats inputs[TILE_INPUTS];
    UNROLLED
    for (int32_t i = 0; i < count; i++) {
        inputs[i] = load(part->inputs + (size_t)i * part->width + column, lanes);
    }
    UNROLLED
    for (int32_t w = 0; w < TILE_WEIGHTS; w++) {
        floats weights = load_as(type, part->weights + w * part->weight_stride_bytes + column * size_of(type), lanes);
        UNROLLED
        for (int32_t i = 0; i < count; i++) {
            sums[i][w] = multiply_add(weights, inputs[i], sums[i][w]);
        }
    }
}

/* Every dot product is made here, so its bits do not depend on which others are made with it. */
LEVEL_INLINE void multiply_tile(const tile *part, dtype type, int32_t count, bool prefetches) {
    floats sums[TILE_INPUTS][TILE_WEIGHTS];
    UNROLLED
    for (int32_t i = 0; i < count; i++) {
        sums[i][0] = sums[i][1] = sums[i][2] = sums[i][3] = splat(0);
    }
    size_t prefetch_bytes = prefetches ? size_of(type) * LANES * TILE_WEIGHTS : 0;
    int32_t column = 0;
    for (; column + LANES <= part->width; column += LANES) {
        UNROLLED
        for (size_t byte = 0; byte < prefetch_bytes; byte += CACHE_LINE_BYTES) {
            __builtin_prefetch(part->upcoming + size_of(type) * column * TILE_WEIGHTS + byte);
        }
        accumulate(sums, part, type, count, column, LANES);
    }
    if ((int)LANES > (int)TAIL_LANES && column < part->width) {
        accumulate(sums, part, type, count, column, lanes_for(0));
    }
    UNROLLED
    for (int32_t i = 0; i < count; i++) {
        quad total;
        memcpy(&total, part->sums + i * part->sums_stride, sizeof total);
        total += sum_each(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
        memcpy(part->sums + i * part->sums_stride, &total, sizeof total);
    }
}

LEVEL_INLINE void multiply_inputs(tile part, dtype type, int32_t count, bool prefetches) {
    for (; count >= TILE_INPUTS; count -= TILE_INPUTS) {
        multiply_tile(&part, type, TILE_INPUTS, prefetches);
        part.sums += TILE_INPUTS * part.sums_stride;
        part.inputs += (size_t)TILE_INPUTS * part.width;
    }
    UNROLLED
    for (int32_t rest = 1; rest < TILE_INPUTS; rest++) {
        if (count == rest) {
            multiply_tile(&part, type, rest, prefetches);
        }
    }
}

/* All of a tile but its weights. */
LEVEL_INLINE tile tile_over(const kernel_gemm *gemm, int32_t row, int32_t column, int32_t span) {
    int32_t width = MIN_OF(span, gemm->weight.columns - column);
    return (tile){.sums = gemm->sums + row,
                  .sums_stride = gemm->sums_stride,
                  .inputs = gemm->inputs + (size_t)column * gemm->packed_count + (size_t)gemm->first_input * width,
                  .width = width};
}

LEVEL_INLINE tile tile_at(const kernel_gemm *gemm, dtype type, int32_t row, int32_t column, int32_t span) {
    tile part = tile_over(gemm, row, column, span);
    part.weight_stride_bytes = gemm->weight.columns * size_of(type);
    part.weights =
        (const char *)gemm->weight.data + (gemm->first_row + row) * part.weight_stride_bytes + column * size_of(type);
    return part;
}

/* Few inputs: memory sets the pace. A tile reads several rows side by side, which hardware prefetchers follow poorly,
 * so the rows after them are fetched as one stream. */
LEVEL_INLINE void multiply_streaming(const kernel_gemm *gemm, dtype type) {
    int32_t span = kernel_span(gemm->weight.columns);
    for (int32_t row = 0; row < gemm->rows; row += TILE_WEIGHTS) {
        for (int32_t column = 0; column < gemm->weight.columns; column += span) {
            tile part = tile_at(gemm, type, row, column, span);
            size_t lead_bytes = MAX_OF(TILE_WEIGHTS * part.weight_stride_bytes, (size_t)MIN_PREFETCH_BYTES);
            part.upcoming = part.weights + lead_bytes + size_of(type) * column * (TILE_WEIGHTS - 1);
            multiply_inputs(part, type, gemm->input_count, true);
        }
    }
}

/* Also fetches the same span of the next tile's rows. */
LEVEL_INLINE void widen_tile(float *panel, const tile *part, dtype type) {
    for (int32_t w = 0; w < TILE_WEIGHTS; w++) {
        for (int32_t column = 0; column < part->width; column += LANES) {
            const char *from = part->weights + w * part->weight_stride_bytes + column * size_of(type);
            __builtin_prefetch(from + TILE_WEIGHTS * part->weight_stride_bytes, 0, 2);
            store(panel + (size_t)w * KERNEL_MAX_SPAN + column, load_as(type, from, lanes_for(part->width - column)),
                  LANES);
        }
    }
}

/* Many inputs: arithmetic sets the pace. A panel of weights stays in the first cache, and a span of the inputs in the
 * second. */
LEVEL_INLINE void multiply_blocked(const kernel_gemm *gemm, dtype type) {
    _Alignas(CACHE_LINE_BYTES) float panel[TILE_WEIGHTS * KERNEL_MAX_SPAN];
    int32_t span = kernel_span(gemm->weight.columns);
    for (int32_t column = 0; column < gemm->weight.columns; column += span) {
        for (int32_t row = 0; row < gemm->rows; row += TILE_WEIGHTS) {
            tile part = tile_at(gemm, type, row, column, span);
            widen_tile(panel, &part, type);
            part.weights = (const char *)panel;
            part.weight_stride_bytes = KERNEL_MAX_SPAN * sizeof *panel;
            multiply_inputs(part, DTYPE_F32, gemm->input_count, false);
        }
    }
}

LEVEL_INLINE void multiply_as(const kernel_gemm *gemm, dtype type) {
    if (gemm->input_count <= MAX_STREAMED_INPUTS) {
        multiply_streaming(gemm, type);
    } else {
        multiply_blocked(gemm, type);
    }
}

/* The general path, for a format that no loop above reads, or rows that do not fill their last tile: as
 * multiply_blocked, with the format's own conversion. The last row stands in for those that the tile lacks. */
LEVEL_INLINE void multiply_converted(const kernel_gemm *gemm) {
    _Alignas(CACHE_LINE_BYTES) float panel[TILE_WEIGHTS * KERNEL_MAX_SPAN];
    const format_info *format = format_info_of(gemm->weight.format);
    int32_t span = kernel_span(gemm->weight.columns);
    for (int32_t column = 0; column < gemm->weight.columns; column += span) {
        for (int32_t row = 0; row < gemm->rows; row += TILE_WEIGHTS) {
            tile part = tile_over(gemm, row, column, span);
            for (int32_t w = 0; w < TILE_WEIGHTS; w++) {
                format->to_float(panel + (size_t)w * KERNEL_MAX_SPAN, &gemm->weight,
                                 gemm->first_row + MIN_OF(row + w, gemm->rows - 1), column, part.width);
            }
            part.weights = (const char *)panel;
            part.weight_stride_bytes = KERNEL_MAX_SPAN * sizeof *panel;
            multiply_inputs(part, DTYPE_F32, gemm->input_count, false);
        }
    }
}

LEVEL_TARGET static void multiply(const kernel_gemm *gemm) {
    for (size_t i = 0; i < (size_t)gemm->input_count; i++) {
        memset(gemm->sums + i * gemm->sums_stride, 0, sizeof(float) * ROUND_UP((size_t)gemm->rows, TILE_WEIGHTS));
    }
    weight_format format = gemm->rows % TILE_WEIGHTS ? FORMAT_COUNT : gemm->weight.format;
    if (format == FORMAT_F32) {
        multiply_as(gemm, DTYPE_F32);
    } else if (format == FORMAT_BF16) {
        multiply_as(gemm, DTYPE_BF16);
    } else if (format == FORMAT_F16 && HAS_F16_INSTRUCTION) {
        multiply_as(gemm, DTYPE_F16);
    } else if (format == FORMAT_FP8_ROWS) {
        multiply_as(gemm, DTYPE_F8);
    } else {
        multiply_converted(gemm);
    }
}

/* One query's softmax over the pages so far. Floats would lose digits over the thousands of pages of a long context. */
typedef struct {
    float highest;
    float rescale; /* for what was summed before the current page */
    double total, blended[CPU_MAX_HEAD_DIM];
} softmax_state;

/* Turns scores into weights. Those outside [first, last) may come from garbage, and become zero. */
LEVEL_INLINE void weigh(softmax_state *state, float *scores, int32_t first, int32_t last, const kernel_attention *job) {
    static const float TOKENS[BATCH_PAGE_TOKENS] = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                                    16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};
    floats scaled[BATCH_PAGE_TOKENS / LANES], highest_by_lane = splat(state->highest), total = splat(0);
    UNROLLED
    for (size_t i = 0; i < COUNT_OF(scaled); i++) {
        floats tokens = load(TOKENS + i * LANES, LANES);
        integers seen = (tokens >= (float)first) & (tokens < (float)last);
        floats score = load(scores + i * LANES, LANES) * job->score_scale;
        scaled[i] = choose(seen, job->score_cap ? capped(score, job->score_cap) : score, splat(-INFINITY));
        highest_by_lane = choose(scaled[i] > highest_by_lane, scaled[i], highest_by_lane);
    }
    float highest = state->highest;
    UNROLLED
    for (int32_t lane = 0; lane < LANES; lane++) {
        highest = MAX_OF(highest_by_lane[lane], highest);
    }
    UNROLLED
    for (size_t i = 0; i < COUNT_OF(scaled); i++) {
        floats weights = exponential(scaled[i] - highest);
        store(scores + i * LANES, weights, LANES);
        total += weights;
    }
    state->rescale = highest == state->highest ? 1 : expf(state->highest - highest);
    state->total = state->total * state->rescale + sum_lanes(total);
    state->highest = highest;
}

/* out = weights . values */
typedef struct {
    float *out;
    const float *weights; /* [tokens] */
    const float *values;  /* [tokens, head_dim] */
    int32_t tokens, head_dim;
} blend;

enum { BLEND_VECTORS = 8 };

/* Returns the next element. */
LEVEL_INLINE int32_t blend_from(const blend *job, int32_t element, int32_t vectors, int32_t lanes) {
    for (; element + vectors * lanes <= job->head_dim; element += vectors * lanes) {
        floats sums[BLEND_VECTORS];
        UNROLLED
        for (int32_t i = 0; i < vectors; i++) {
            sums[i] = splat(0);
        }
        for (int32_t token = 0; token < job->tokens; token++) {
            const float *values = job->values + (size_t)token * job->head_dim + element;
            UNROLLED
            for (int32_t i = 0; i < vectors; i++) {
                sums[i] = multiply_add(splat(job->weights[token]), load(values + (size_t)i * lanes, lanes), sums[i]);
            }
        }
        UNROLLED
        for (int32_t i = 0; i < vectors; i++) {
            store(job->out + element + (size_t)i * lanes, sums[i], lanes);
        }
    }
    return element;
}

LEVEL_INLINE void blend_values(softmax_state *state, const blend *job) {
    int32_t element = blend_from(job, 0, BLEND_VECTORS, LANES);
    element = blend_from(job, element, BLEND_VECTORS / 2, LANES);
    blend_from(job, element, 1, lanes_for(0));
#pragma omp simd
    for (int32_t i = 0; i < job->head_dim; i++) {
        state->blended[i] = state->blended[i] * state->rescale + job->out[i];
    }
}

/* Gives tokens [first, last) of a head's FP8 page the form of a float one. */
LEVEL_INLINE void widen_page(float *to, const char *page, int32_t head_dim, int32_t first, int32_t last) {
    const float *scales = (const float *)(page + (size_t)2 * BATCH_PAGE_TOKENS * head_dim);
    for (size_t half = 0; half < 2; half++) {
        for (size_t row = half * BATCH_PAGE_TOKENS + first; row < half * BATCH_PAGE_TOKENS + last; row++) {
            float scale = scales[row];
            size_t at = row * head_dim, end = at + head_dim;
            for (; at + LANES <= end; at += LANES) {
                store(to + at, load_as(DTYPE_F8, page + at, LANES) * scale, LANES);
            }
            if (at < end) {
                store(to + at, load_as(DTYPE_F8, page + at, lanes_for(0)) * scale, lanes_for(0));
            }
        }
    }
}

LEVEL_INLINE void attend_page(const kernel_attention *job, softmax_state *states, int32_t page) {
    int32_t head_dim = job->head_dim, start = page * BATCH_PAGE_TOKENS;
    int32_t first = MAX_OF(job->begin - start, 0), last = MIN_OF(job->end - start, BATCH_PAGE_TOKENS);
    int32_t entry = (page - job->begin / BATCH_PAGE_TOKENS) * job->tables;
    const char *stored = job->kv + job->blocks[entry] * job->page_bytes;
    _Alignas(CACHE_LINE_BYTES) float widened[2 * BATCH_PAGE_TOKENS * CPU_MAX_HEAD_DIM];
    if (job->kv_is_fp8) {
        widen_page(widened, stored, head_dim, first - first % TILE_WEIGHTS, ROUND_UP(last, TILE_WEIGHTS));
    }
    const float *keys = job->kv_is_fp8 ? widened : (const float *)stored;
    const float *values = keys + (size_t)BATCH_PAGE_TOKENS * head_dim;
    float scores[KERNEL_MAX_QUERIES * BATCH_PAGE_TOKENS];
    memset(scores, 0, sizeof(float) * job->query_count * BATCH_PAGE_TOKENS);
    for (int32_t token = first - first % TILE_WEIGHTS; token < last; token += TILE_WEIGHTS) {
        tile part = {.sums = scores + token,
                     .sums_stride = BATCH_PAGE_TOKENS,
                     .weights = (const char *)(keys + (size_t)token * head_dim),
                     .weight_stride_bytes = head_dim * sizeof *keys,
                     .inputs = job->queries,
                     .width = head_dim};
        multiply_inputs(part, DTYPE_F32, job->query_count, false);
    }
    for (size_t query = 0; query < (size_t)job->query_count; query++) {
        weigh(&states[query], scores + query * BATCH_PAGE_TOKENS, first, last, job);
    }
    for (size_t query = 0; query < (size_t)job->query_count; query++) {
        blend_values(&states[query], &(blend){job->out + query * head_dim, scores + query * BATCH_PAGE_TOKENS + first,
                                              values + (size_t)first * head_dim, last - first, head_dim});
    }
}

/* The softmax advances page by page, and pages start at fixed positions, so chunking changes nothing. */
LEVEL_TARGET static void attend(const kernel_attention *job) {
    softmax_state states[KERNEL_MAX_QUERIES];
    for (int32_t query = 0; query < job->query_count; query++) {
        states[query].highest = job->sinks ? job->sinks[query] : -INFINITY;
        states[query].total = job->sinks ? 1 : 0;
        memset(states[query].blended, 0, job->head_dim * sizeof *states->blended);
    }
    for (int32_t page = job->begin / BATCH_PAGE_TOKENS; page * BATCH_PAGE_TOKENS < job->end; page++) {
        attend_page(job, states, page);
    }
    for (int32_t query = 0; query < job->query_count; query++) {
        float *out = job->out + (size_t)query * job->head_dim;
        double share = 1 / states[query].total;
#pragma omp simd
        for (int32_t i = 0; i < job->head_dim; i++) {
            out[i] = (float)(states[query].blended[i] * share);
        }
        for (int32_t i = 0; job->gates && i < job->head_dim; i += LANES) {
            int32_t lanes = lanes_for(job->head_dim - i);
            floats gates = load(job->gates + (size_t)query * job->head_dim + i, lanes);
            store(out + i, load(out + i, lanes) * sigmoid(gates), lanes);
        }
    }
}

LEVEL_TARGET static float inverse_rms(const float *values, int32_t count, float epsilon) {
    floats squares = splat(0);
    for (int32_t i = 0; i < count; i += LANES) {
        floats part = load(values + i, lanes_for(count - i));
        squares = multiply_add(part, part, squares);
    }
    return 1 / sqrtf(sum_lanes(squares) / (float)count + epsilon);
}

LEVEL_TARGET static float largest(const float *values, int32_t count) {
    floats by_lane = splat(0);
    for (int32_t i = 0; i < count; i += LANES) {
        floats magnitudes = (floats)((integers)load(values + i, lanes_for(count - i)) & INT32_MAX);
        by_lane = choose(magnitudes > by_lane, magnitudes, by_lane);
    }
    float result = 0;
    UNROLLED
    for (int32_t lane = 0; lane < LANES; lane++) {
        result = MAX_OF(by_lane[lane], result);
    }
    return result;
}

/* Each keeps NaN, so that a fault reaches the logits and is reported. */
LEVEL_INLINE floats apply(activation_function function, floats x) {
    switch (function) {
    case ACTIVATION_SILU:
        return x * sigmoid(x);
    case ACTIVATION_GELU_TANH: /* x (1 + tanh(u)) / 2 is x times the sigmoid of 2u */
        return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case ACTIVATION_GELU: /* erfc, since 1 + erf would cancel for negative x */
        for (int32_t lane = 0; lane < LANES; lane++) {
            x[lane] *= 0.5f * erfcf(x[lane] * (float)-M_SQRT1_2);
        }
        return x;
    case ACTIVATION_RELU:
        break;
    }
    return choose(x < 0.0f, splat(0), x);
}

LEVEL_TARGET static void activate(float *out, const float *in, const float *ups, int32_t count,
                                  activation_function function) {
    for (int32_t i = 0; i < count; i += LANES) {
        int32_t lanes = lanes_for(count - i);
        floats y = apply(function, load(in + i, lanes));
        if (ups) {
            y *= load(ups + i, lanes);
        }
        store(out + i, y, lanes);
    }
}

LEVEL_TARGET static void gate(float *out, const float *gates, const float *ups, int32_t count, gate_function function) {
    if (function != GATE_CLAMPED) {
        activate(out, gates, ups, count, function == GATE_SILU ? ACTIVATION_SILU : ACTIVATION_GELU_TANH);
        return;
    }
    for (int32_t i = 0; i < count; i += LANES) {
        int32_t lanes = lanes_for(count - i);
        floats g = load(gates + i, lanes), u = load(ups + i, lanes), limit = splat(GATE_LIMIT);
        /* NaN fails each comparison, and so is kept. */
        g = choose(g > limit, limit, g);
        u = choose(u > limit, limit, choose(u < -limit, -limit, u));
        store(out + i, g * sigmoid(GATE_SLOPE * g) * (u + 1.0f), lanes);
    }
}

LEVEL_TARGET static void cap(float *out, const float *in, int32_t count, float limit) {
    for (int32_t i = 0; i < count; i += LANES) {
        int32_t lanes = lanes_for(count - i);
        store(out + i, capped(load(in + i, lanes), limit), lanes);
    }
}

const cpu_kernels LEVEL_KERNELS = {.multiply = multiply,
                                   .attend = attend,
                                   .inverse_rms = inverse_rms,
                                   .largest = largest,
                                   .activate = activate,
                                   .gate = gate,
                                   .cap = cap};
