/* The syntax of the INI file, through inih and without its traps: no line is cut short, indentation means nothing, and
 * both # and ; start comments. It sets inih's global options, so only one thread at a time may call it. */
#pragma once

#include "lib/base/str.h"

/* Borrowed for one call. */
typedef struct {
    str section, name; /* a heading is an entry without a name */
    str value;         /* without its comment, but with any quotes */
    int line;
} config_entry;

typedef status config_entry_handler(void *context, const config_entry *entry);

/* Calls `handler` for each heading and key in turn. The first error ends it, and gets "path:line" in front. */
MUST_USE status config_file_read(const char *path, config_entry_handler *handler, void *context);
