#include "lib/text/tokenizer/fields.h"

#include <string.h>

/* Sixteen times the largest real vocabulary. It sizes a table, so one stray id must not ask for gigabytes. */
enum { MAX_TOKEN_ID = (1 << 22) - 1 };

status field_require(const json **out, const json *object, const char *key, json_type type) {
    *out = json_get(object, key);
    if (!*out) {
        return status_fail(STATUS_INVALID, "\"%s\" is missing", key);
    }
    if ((*out)->type != type) {
        return status_fail(STATUS_INVALID, "\"%s\" is %s, but must be %s", key, json_type_name((*out)->type),
                           json_type_name(type));
    }
    return STATUS_OK;
}

status field_text(str *out, const json *object, const char *key) {
    const json *value;
    TRY(field_require(&value, object, key, JSON_STRING));
    *out = value->text;
    return STATUS_OK;
}

status field_flag(bool *out, const json *object, const char *key) {
    const json *value = json_get(object, key);
    if (value) {
        TRY(field_require(&value, object, key, JSON_BOOL));
        *out = value->boolean;
    }
    return STATUS_OK;
}

status field_choice(size_t *out, const json *object, const char *key, const char *const *names, size_t count) {
    str name;
    TRY(field_text(&name, object, key));
    for (*out = 0; *out < count; ++*out) {
        if (str_is(name, names[*out])) {
            return STATUS_OK;
        }
    }
    return status_fail(STATUS_UNSUPPORTED, "%s \"%.*s\" is not supported", key, QUOTED(name));
}

status field_token_id(int32_t *out, const json *value) {
    if (!json_is(value, JSON_INTEGER) || value->integer < 0 || value->integer > MAX_TOKEN_ID) {
        return status_fail(STATUS_INVALID, "a token id must be an integer from 0 to %d", MAX_TOKEN_ID);
    }
    *out = (int32_t)value->integer;
    return STATUS_OK;
}

status field_literal_pattern(str *out, const json *step) {
    const json *pattern;
    TRY(field_require(&pattern, step, "pattern", JSON_OBJECT));
    if (json_get(pattern, "Regex")) {
        return status_fail(STATUS_UNSUPPORTED, "a Regex pattern is not supported");
    }
    TRY(field_text(out, pattern, "String"));
    return out->len ? STATUS_OK : status_fail(STATUS_UNSUPPORTED, "an empty pattern is not supported");
}

typedef struct {
    void *target;
    const char *list_key;
    const step_reader *readers;
    size_t reader_count, steps_seen;
} step_walk;

static status walk_steps(step_walk *walk, const json *step) {
    if (++walk->steps_seen > MAX_STEPS) {
        return status_fail(STATUS_LIMIT, "more than %d steps", MAX_STEPS);
    }
    str type;
    TRY(field_text(&type, step, "type"));
    if (str_is(type, "Sequence")) {
        const json *list;
        TRY(field_require(&list, step, walk->list_key, JSON_ARRAY));
        JSON_EACH (item, list) {
            TRY(walk_steps(walk, item));
        }
        return STATUS_OK;
    }
    for (const step_reader *reader = walk->readers; reader < walk->readers + walk->reader_count; reader++) {
        if (str_is(type, reader->type)) {
            return status_context(reader->read(walk->target, step), "%s", reader->type);
        }
    }
    return status_fail(STATUS_UNSUPPORTED, "type \"%.*s\" is not supported", QUOTED(type));
}

status field_steps(void *target, const json *step, const char *list_key, const step_reader *readers,
                   size_t reader_count) {
    step_walk walk = {target, list_key, readers, reader_count, 0};
    return step ? walk_steps(&walk, step) : STATUS_OK;
}
