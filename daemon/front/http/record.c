#include "daemon/front/http/record.h"

#include <sodium.h>
#include <string.h>
#include <uv.h>

#include "lib/base/log.h"

enum { RANDOM_ID_BYTES = 16, MAX_FIELDS = 16 };

typedef struct {
    log_field items[MAX_FIELDS];
    size_t count;
} field_list;

static bool is_fit_for_id(str text) {
    for (size_t at = 0; at < text.len; at++) {
        if (text.ptr[at] < ' ' || text.ptr[at] > '~') {
            return false;
        }
    }
    return text.len > 0 && text.len <= RECORD_MAX_ID_BYTES;
}

void record_begin(request_record *self, const char *wanted_id, bool is_post) {
    *self = (request_record){.arrived_ns = uv_hrtime(), .is_post = is_post, .http_status = RECORD_STATUS_UNANSWERED};
    str wanted = str_trim(str_of(wanted_id ? wanted_id : ""));
    if (is_fit_for_id(wanted)) {
        memcpy(self->id, wanted.ptr, wanted.len);
        return;
    }
    uint8_t random_bytes[RANDOM_ID_BYTES];
    randombytes_buf(random_bytes, sizeof random_bytes);
    sodium_bin2hex(self->id, sizeof self->id, random_bytes, sizeof random_bytes);
}

static void add_text(field_list *fields, const char *name, const char *text) {
    if (text && *text) {
        fields->items[fields->count++] = (log_field){.name = name, .text = text};
    }
}

static void add_count(field_list *fields, const char *name, size_t count) {
    fields->items[fields->count++] = (log_field){.name = name, .number = (double)count};
}

static void add_milliseconds(field_list *fields, const char *name, uint64_t duration_ns) {
    uint64_t microseconds = duration_ns / 1000;
    fields->items[fields->count++] = (log_field){.name = name, .number = (double)microseconds / 1000};
}

static bool was_refused(const request_record *self) {
    return self->fault.http_status >= 400 && self->fault.http_status < 500;
}

static const char *outcome(const request_record *self, bool delivered) {
    if (self->fault.http_status) {
        return was_refused(self) ? "refused" : "failed";
    }
    return delivered ? "ok" : "abandoned";
}

void record_log(const request_record *self, bool delivered) {
    static const char *const finishes[] = {[FINISH_STOP] = "stop", [FINISH_LENGTH] = "length"};
    field_list fields = {0};
    add_text(&fields, "id", self->id);
    add_text(&fields, "key", self->caller.label.text);
    add_text(&fields, "route", self->route);
    add_count(&fields, "status", (size_t)self->http_status);
    add_text(&fields, "outcome", outcome(self, delivered));
    add_text(&fields, "code", self->fault.code);
    add_text(&fields, "param", self->fault.param);
    if (self->generates) {
        add_text(&fields, "adapter", self->adapter.text);
        add_text(&fields, "finish_reason", finishes[self->finish]);
        add_count(&fields, "prompt_tokens", self->usage.prompt_tokens);
        add_count(&fields, "cached_tokens", self->usage.cached_tokens);
        add_count(&fields, "completion_tokens", self->usage.completion_tokens);
    }
    if (self->first_token_ns) {
        add_milliseconds(&fields, "first_token_ms", self->first_token_ns - self->arrived_ns);
    }
    add_milliseconds(&fields, "total_ms", uv_hrtime() - self->arrived_ns);
    /* Probes and scrapes would bury the rest. */
    log_level level = self->is_post || was_refused(self) ? LOG_LEVEL_INFO : LOG_LEVEL_DEBUG;
    log_fields(level, "request", fields.items, fields.count);
}
