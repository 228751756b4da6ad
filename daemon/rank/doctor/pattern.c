#include "daemon/rank/doctor/pattern.h"

#include <assert.h>
#include <math.h>

#include "lib/base/mem.h"

enum {
    BF16_EXACT_UP_TO = 256,
    NORM_ROUNDINGS = 4, /* of the root, the quotient and the product, and one for a fast reciprocal */
};

static uint64_t noise(int32_t rank, size_t index) {
    uint64_t bits = ((uint64_t)(rank + 1) << 32 | index) * 0x9E3779B97F4A7C15;
    return ((bits ^ bits >> 29) * 0xBF58476D1CE4E5B9) >> 32;
}

static float given(int32_t rank, size_t index, rank_group among, reduction how) {
    static const float FACTORS[] = {-2, -1, -0.5F, 0.5F, 1, 2};
    if (how == REDUCTION_PROD) {
        return FACTORS[noise(rank, index) % COUNT_OF(FACTORS)];
    }
    /* A sum leaves room for one more term, the residual. */
    int32_t most =
        how == REDUCTION_MIN || how == REDUCTION_MAX ? BF16_EXACT_UP_TO : BF16_EXACT_UP_TO / (among.count + 1);
    return (float)((int32_t)(noise(rank, index) % (2 * most + 1)) - most);
}

static float combine(float a, float b, reduction how) {
    return how == REDUCTION_MIN    ? fminf(a, b)
           : how == REDUCTION_MAX  ? fmaxf(a, b)
           : how == REDUCTION_PROD ? a * b
                                   : a + b;
}

/* The largest relative error of one rounding. */
static float roundoff(dtype type) {
    return type == DTYPE_F32 ? 0x1p-24F : 0x1p-8F;
}

void pattern_of_rank(pattern *out, int32_t rank, rank_group among, reduction how) {
    for (size_t i = 0; i < PATTERN_PERIOD; i++) {
        out->values[i] = given(rank, i, among, how);
        out->slack[i] = 0;
    }
}

void pattern_reduced(pattern *out, rank_group among, reduction how, dtype type) {
    pattern_of_rank(out, among.first, among, how);
    float ranks = (float)among.count;
    bool divides_exactly = (among.count & (among.count - 1)) == 0;
    for (size_t i = 0; i < PATTERN_PERIOD; i++) {
        float magnitude = fabsf(out->values[i]);
        for (int32_t rank = among.first + 1; rank < among.first + among.count; rank++) {
            float value = given(rank, i, among, how);
            out->values[i] = combine(out->values[i], value, how);
            magnitude += fabsf(value);
        }
        if (how == REDUCTION_AVG) {
            /* NCCL rounds 1/n, each term's product with it, and each partial sum; our own quotient is rounded too. */
            out->values[i] /= ranks;
            out->slack[i] = divides_exactly ? 0 : (ranks + 2) * roundoff(type) * magnitude / ranks;
        }
    }
}

/* How many elements from `at` on lie within one period and before `end`. */
static size_t run_length(size_t at, size_t end) {
    return MIN_OF(PATTERN_PERIOD - at % PATTERN_PERIOD, end - at);
}

void pattern_fill(void *buffer, dtype type, const pattern *self, size_t first, size_t count) {
    for (size_t at = first, end = first + count; at < end; at += run_length(at, end)) {
        dtype_convert((char *)buffer + (at - first) * dtype_size(type), type, self->values + at % PATTERN_PERIOD,
                      DTYPE_F32, run_length(at, end));
    }
}

static status compare_run(const void *buffer, dtype type, const float *expected, const float *slack, size_t first,
                          size_t count) {
    float found[PATTERN_PERIOD];
    dtype_convert(found, DTYPE_F32, buffer, type, count);
    for (size_t i = 0; i < count; i++) {
        if (!(fabsf(found[i] - expected[i]) <= slack[i])) {
            return status_fail(STATUS_DEVICE, "%s element %zu is %g instead of %g", dtype_name(type), first + i,
                               found[i], expected[i]);
        }
    }
    return STATUS_OK;
}

status pattern_compare(const void *buffer, dtype type, const pattern *self, size_t first, size_t count) {
    for (size_t at = first, end = first + count; at < end; at += run_length(at, end)) {
        size_t phase = at % PATTERN_PERIOD;
        TRY(compare_run((const char *)buffer + (at - first) * dtype_size(type), type, self->values + phase,
                        self->slack + phase, at, run_length(at, end)));
    }
    return STATUS_OK;
}

status pattern_compare_normed(const void *buffer, dtype type, const pattern *sums, const pattern *weights, int32_t rows,
                              int32_t width, float epsilon) {
    assert(width <= PATTERN_MAX_WIDTH);
    /* The squares are added in floats. */
    float tolerance = NORM_ROUNDINGS * roundoff(type) + (float)width * roundoff(DTYPE_F32);
    float expected[PATTERN_MAX_WIDTH], slack[PATTERN_MAX_WIDTH];
    for (size_t first = 0; first < (size_t)rows * width; first += width) {
        pattern_fill(expected, DTYPE_F32, sums, first, width);
        double squares = 0;
        for (int32_t i = 0; i < width; i++) {
            squares += (double)expected[i] * expected[i];
        }
        float scale = (float)(1 / sqrt(squares / width + epsilon));
        for (int32_t i = 0; i < width; i++) {
            expected[i] *= scale * weights->values[i];
            slack[i] = tolerance * fabsf(expected[i]);
        }
        TRY(compare_run((const char *)buffer + first * dtype_size(type), type, expected, slack, first, width));
    }
    return STATUS_OK;
}
