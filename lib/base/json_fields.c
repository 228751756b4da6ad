#include "lib/base/json_fields.h"

#include <float.h>
#include <math.h>

enum { QUOTED_BYTES = 120 };

status field_refuse(status_code code, const char *key, const json *value, const char *rule, ...) {
    strbuf quoted = {0}, reason = {0};
    if (value->type == JSON_REAL && !isfinite(value->real)) {
        strbuf_printf(&quoted, "%g", value->real);
    } else {
        json_write(&quoted, value);
    }
    va_list arguments;
    va_start(arguments, rule);
    strbuf_vprintf(&reason, rule, arguments);
    va_end(arguments);
    status error = status_fail(code, "%s is %.*s, but %s", key,
                               STR_ARG(str_excerpt(strbuf_view(&quoted), QUOTED_BYTES)), reason.ptr);
    strbuf_free(&reason);
    strbuf_free(&quoted);
    return error;
}

static bool is_within(const json *value, double min, double max) {
    return json_is_number(value) && json_number(value) >= min && json_number(value) <= max;
}

status field_integer(int32_t *value, const json *object, const char *key, int32_t min, int32_t max) {
    const json *member = json_get(object, key);
    if (!member) {
        return STATUS_OK;
    }
    if (!is_within(member, min, max) || json_number(member) != floor(json_number(member))) {
        return field_refuse(STATUS_INVALID, key, member, "must be an integer from %d to %d", min, max);
    }
    *value = (int32_t)json_number(member);
    return STATUS_OK;
}

status field_number(double *value, const json *object, const char *key) {
    const json *member = json_get(object, key);
    if (member && !is_within(member, 0, FLT_MAX)) {
        return field_refuse(STATUS_INVALID, key, member, "must be a finite number that is not negative");
    }
    *value = member ? json_number(member) : *value;
    return STATUS_OK;
}

status field_bool(bool *value, const json *object, const char *key) {
    const json *member = json_get(object, key);
    if (member && member->type != JSON_BOOL) {
        return field_refuse(STATUS_INVALID, key, member, "must be true or false");
    }
    *value = member ? member->boolean : *value;
    return STATUS_OK;
}

bool field_is_null(const json *object, const char *key) {
    return json_is(json_member(object, str_of(key)), JSON_NULL);
}
