/* The bounds on one rendering, and its failure. */
#include "lib/text/jinja/value.h"

status jinja_run_finish(jinja_run *run) {
    VEC_EACH (index, &run->indexes) {
        map_free(*index);
    }
    VEC_FREE(&run->indexes);
    arena_free(&run->pool);
    return run->error;
}

jinja_value jinja_fail(jinja_run *run, const char *format, ...) {
    if (!run->error) {
        strbuf message = {0};
        va_list arguments;
        va_start(arguments, format);
        strbuf_vprintf(&message, format, arguments);
        va_end(arguments);
        run->error = status_fail(STATUS_INVALID, "chat template, line %d: %s", run->line, message.ptr);
        strbuf_free(&message);
    }
    return JINJA_EMPTY(JINJA_UNDEFINED);
}

jinja_value jinja_fail_type(jinja_run *run, const char *action, jinja_value value) {
    if (value.type == JINJA_UNDEFINED && value.name) {
        return jinja_fail(run, "'%.*s' is undefined", STR_ARG(*value.name));
    }
    return jinja_fail(run, "%s %s", action, jinja_type_name(value));
}

static bool within(jinja_run *run, bool fits, int limit, const char *unit) {
    if (!fits && !run->error) {
        run->error = status_fail(STATUS_LIMIT, "the chat template needs more than the limit of %d %s", limit, unit);
    }
    return !run->error;
}

bool jinja_spend(jinja_run *run, size_t steps) {
    run->steps += steps;
    return within(run, run->steps <= JINJA_MAX_STEPS, JINJA_MAX_STEPS, "steps");
}

bool jinja_spend_bytes(jinja_run *run, size_t bytes) {
    return jinja_spend(run, 1 + bytes / JINJA_BYTES_PER_STEP);
}

bool jinja_can_hold_text(jinja_run *run, size_t bytes) {
    return within(run, bytes <= JINJA_MAX_TEXT_MIB * MIB, JINJA_MAX_TEXT_MIB, "MiB of text");
}

bool jinja_can_allocate(jinja_run *run, size_t bytes) {
    bool fits = run->pool.total_bytes + bytes <= JINJA_MAX_MEMORY_MIB * MIB;
    return within(run, fits, JINJA_MAX_MEMORY_MIB, "MiB of memory");
}

bool jinja_enter(jinja_run *run) {
    if (!jinja_spend(run, 1) || !within(run, run->depth < JINJA_MAX_DEPTH, JINJA_MAX_DEPTH, "levels of recursion")) {
        return false;
    }
    run->depth++;
    return true;
}

void jinja_leave(jinja_run *run) {
    run->depth--;
}

void *jinja_allocate(jinja_run *run, size_t size) {
    jinja_can_allocate(run, size);
    return arena_alloc(&run->pool, 1, size);
}
