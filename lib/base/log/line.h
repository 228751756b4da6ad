/* The forms of a line in the log. Internal to it. Pure: any thread may call these. */
#pragma once

#include "lib/base/log.h"

typedef struct {
    log_level level;
    const char *source; /* such as "front" or "rank 1" */
    str message;
    const log_field *fields;
    size_t field_count;
} log_line;

/* Appends it with the time, and a newline. */
void log_line_write(strbuf *out, const log_line *line, log_format format);
/* Appends its level and message as a child tells them to its parent. */
void log_line_write_for_parent(strbuf *out, const log_line *line);
/* The level and message of anything that a child printed. It borrows `text`. */
log_line log_line_of_child(str text);
