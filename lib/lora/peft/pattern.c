#include "lib/lora/peft/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "lib/base/map.h"
#include "lib/base/mem.h"

enum {
    MAX_STEPS = 200000, /* in one match */
    MAX_HEAP_KIB = 4096,
    MAX_CODE_BYTES = 16 << 20, /* over all expressions, like the time */
    MAX_SECONDS = 2,
    TESTS_BETWEEN_CLOCKS = 64,
    QUOTED_BYTES = 120,
};

/* Both dialects accept these, and mean different things by them. */
static const char *const ambiguous[] = {"{,", "[:"};

struct name_matcher {
    map codes; /* by their whole source */
    size_t code_bytes;
    strbuf source;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    double deadline_seconds;
    size_t tests;
};

static double thread_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

name_matcher *name_matcher_create(void) {
    name_matcher *self = mem_alloc(1, sizeof *self);
    self->match = pcre2_match_data_create(1, NULL);
    self->limits = pcre2_match_context_create(NULL);
    if (!self->match || !self->limits) {
        abort();
    }
    pcre2_set_match_limit(self->limits, MAX_STEPS);
    pcre2_set_heap_limit(self->limits, MAX_HEAP_KIB);
    self->deadline_seconds = thread_seconds() + MAX_SECONDS;
    return self;
}

void name_matcher_free(name_matcher *self) {
    size_t cursor = 0;
    for (pcre2_code *code = map_next(&self->codes, &cursor); code; code = map_next(&self->codes, &cursor)) {
        pcre2_code_free(code);
    }
    map_free(&self->codes);
    strbuf_free(&self->source);
    pcre2_match_data_free(self->match);
    pcre2_match_context_free(self->limits);
    free(self);
}

static status refuse(status_code code, str expression, const char *complaint, int pcre2_error) {
    PCRE2_UCHAR cause[128];
    pcre2_get_error_message(pcre2_error, cause, sizeof cause);
    return status_fail(code, "\"%.*s\" %s: %s", STR_ARG(str_excerpt(expression, QUOTED_BYTES)), complaint,
                       (const char *)cause);
}

static status compile(pcre2_code **out, name_matcher *self, str expression) {
    for (size_t i = 0; i < COUNT_OF(ambiguous); i++) {
        if (strstr(self->source.ptr, ambiguous[i])) {
            return status_fail(STATUS_UNSUPPORTED, "\"%.*s\" holds \"%s\", which is not supported",
                               STR_ARG(str_excerpt(expression, QUOTED_BYTES)), ambiguous[i]);
        }
    }
    int error = 0;
    size_t offset = 0, bytes = 0;
    *out = pcre2_compile((PCRE2_SPTR)self->source.ptr, self->source.len, PCRE2_ANCHORED, &error, &offset, NULL);
    if (!*out) {
        return refuse(STATUS_INVALID, expression, "is not a usable regular expression", error);
    }
    map_put(&self->codes, strbuf_view(&self->source), *out);
    pcre2_pattern_info(*out, PCRE2_INFO_SIZE, &bytes);
    self->code_bytes += bytes;
    return STATUS_OK;
}

status name_matcher_test(bool *matches, name_matcher *self, const char *before, str expression, const char *after,
                         const char *name) {
    if (self->code_bytes > MAX_CODE_BYTES ||
        (++self->tests % TESTS_BETWEEN_CLOCKS == 0 && thread_seconds() > self->deadline_seconds)) {
        return status_fail(STATUS_LIMIT, "the regular expressions together take more than %d seconds or %d MiB",
                           MAX_SECONDS, MAX_CODE_BYTES >> 20);
    }
    strbuf_truncate(&self->source, 0);
    strbuf_add(&self->source, str_of(before));
    strbuf_add(&self->source, expression);
    strbuf_add(&self->source, str_of(after));
    pcre2_code *code = map_get(&self->codes, strbuf_view(&self->source));
    TRY(code ? STATUS_OK : compile(&code, self, expression));
    int result = pcre2_match(code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, self->match, self->limits);
    *matches = result >= 0;
    return *matches || result == PCRE2_ERROR_NOMATCH ? STATUS_OK
                                                     : refuse(STATUS_LIMIT, expression, "is too slow to match", result);
}
