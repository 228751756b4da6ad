#include <math.h>
#include <string.h>

#include "lib/base/mem.h"
#include "tests/kernels/scene.h"

enum { MAX_REPORTED = 3 };

static const double F32_TOLERANCE = 1e-5;
static const double LOGPROB_TOLERANCE = 1e-4;
/* One element may be this many tolerances off, of the row's RMS plus its own size. */
static const double ELEMENT_ALLOWANCE = 5;

typedef struct {
    strbuf text;
    size_t faults;
    size_t last_row; /* that was wrong */
    double worst;
} findings;

PRINTF_LIKE(2, 3) static void report(findings *found, const char *format, ...) {
    if (found->faults++ < MAX_REPORTED) {
        va_list arguments;
        va_start(arguments, format);
        strbuf_add(&found->text, STR("\n    "));
        strbuf_vprintf(&found->text, format, arguments);
        va_end(arguments);
    }
}

typedef struct {
    const tensor *item;
    size_t index, width;
    const float *actual, *expected;
} row_pair;

static void compare_integers(findings *found, const row_pair *row) {
    const int32_t *actual = (const int32_t *)row->actual, *expected = (const int32_t *)row->expected;
    for (size_t i = 0; i < row->width; i++) {
        if (actual[i] != expected[i]) {
            report(found, "%s[%zu, %zu] is %#x, not %#x", row->item->name, row->index, i, actual[i], expected[i]);
            found->last_row = row->index;
        }
    }
}

static double share_of(double error, double bound) {
    return error == 0 ? 0 : isnan(error / bound) ? INFINITY : error / bound;
}

static void compare_floats(findings *found, const row_pair *row, double tolerance, double least_rms) {
    double squares = 0, error_squares = 0, worst_element = 0;
    for (size_t i = 0; i < row->width; i++) {
        squares += isnan(row->expected[i]) ? 0 : (double)row->expected[i] * row->expected[i];
    }
    double rms = fmax(sqrt(squares / (double)row->width), least_rms);
    size_t worst_at = 0, far_off = 0, first_off = 0, last_off = 0;
    for (size_t i = 0; i < row->width; i++) {
        if (row->item->role == STATE && isnan(row->expected[i]) && isnan(row->actual[i])) {
            continue;
        }
        double error = fabs((double)row->actual[i] - row->expected[i]);
        double share = share_of(error, ELEMENT_ALLOWANCE * tolerance * (rms + fabsf(row->expected[i])));
        error_squares += error * error;
        if (share > 1) {
            first_off = far_off++ ? first_off : i;
            last_off = i;
        }
        if (share > worst_element) {
            worst_element = share;
            worst_at = i;
        }
    }
    double rms_error = sqrt(error_squares / (double)row->width);
    double worst = fmax(worst_element, share_of(rms_error, tolerance * rms));
    if (worst > 1) {
        report(found,
               "%s[%zu, %zu] is %.8g, not %.8g; the row's RMS is %.3g and its error %.3g; %zu of its %zu are far off, "
               "from %zu to %zu",
               row->item->name, row->index, worst_at, row->actual[worst_at], row->expected[worst_at], rms, rms_error,
               far_off, row->width, first_off, last_off);
        found->last_row = row->index;
    } else {
        found->worst = fmax(found->worst, worst);
    }
}

static bool is_near(float actual, float expected, double tolerance) {
    return fabs((double)actual - expected) <= tolerance * (1 + 0.1 * fabsf(expected));
}

static void compare_result(findings *found, int32_t index, const batch_output *asked, const batch_result *actual,
                           const batch_result *expected, double tolerance) {
    if (actual->token != expected->token || !actual->finite != !expected->finite) {
        report(found,
               "output %d (temperature %g, top_k %d, top_p %g, min_p %g, target %d) has token %d and finite %d, "
               "not %d and %d",
               index, asked->temperature, asked->top_k, asked->top_p, asked->min_p, asked->target, actual->token,
               actual->finite, expected->token, expected->finite);
        return;
    }
    if (!expected->finite || asked->top_logprobs < 0) {
        return;
    }
    if (!is_near(actual->logprob, expected->logprob, tolerance) || actual->top_count != expected->top_count) {
        report(found, "output %d has logprob %.8g and top_count %d, not %.8g and %d", index, actual->logprob,
               actual->top_count, expected->logprob, expected->top_count);
        return;
    }
    for (int32_t i = 0; i < expected->top_count; i++) {
        if (actual->top_tokens[i] != expected->top_tokens[i] ||
            !is_near(actual->top_logprobs[i], expected->top_logprobs[i], tolerance)) {
            report(found, "output %d has token %d with %.8g in place %d, not %d with %.8g", index,
                   actual->top_tokens[i], actual->top_logprobs[i], i, expected->top_tokens[i],
                   expected->top_logprobs[i]);
            return;
        }
    }
}

status outcome_compare(const scene *from, const outcome *actual, const outcome *expected, strictness level,
                       double *worst) {
    double tolerance = level == SAME_BITS ? 0 : level == WITHIN_F32 ? F32_TOLERANCE : from->bf16_tolerance;
    findings found = {.worst = *worst};
    for (int i = 0; i < SCENE_MAX_TENSORS; i++) {
        const tensor *item = &from->tensors[i];
        size_t width = item->compare_width ? item->compare_width : item->count;
        for (size_t index = 0; item->role >= OUTPUT && index < scene_elements(from, i) / width; index++) {
            row_pair row = {item, index, width, actual->values[i] + index * width, expected->values[i] + index * width};
            if (item->storage == AS_INTEGER) {
                compare_integers(&found, &row);
            } else if (item->role == OUTPUT ||
                       memcmp((const void *)row.actual, row.expected, width * sizeof(float)) != 0) {
                compare_floats(&found, &row, item->storage == AS_FP8_KV ? 0 : tolerance, from->least_rms);
            }
        }
    }
    for (int32_t i = 0; from->has_results && i < from->step.output_count; i++) {
        compare_result(&found, i, &from->outputs[i], &actual->results[i], &expected->results[i],
                       level == SAME_BITS ? 0 : LOGPROB_TOLERANCE);
    }
    *worst = found.worst;
    status result = found.faults ? status_fail(STATUS_INVALID, "%zu wrong, up to row %zu%s", found.faults,
                                               found.last_row, found.text.ptr)
                                 : STATUS_OK;
    strbuf_free(&found.text);
    return result;
}
