/* The environment variables that huggingface_hub reads, with its defaults. Strings live in the caller's arena or in the
 * environment. Main thread only. */
#pragma once

#include <stdbool.h>

#include "lib/base/mem.h"
#include "lib/base/status.h"

typedef struct {
    const char *cache;                /* the folder that holds every repository */
    const char *endpoint;             /* without a final slash */
    const char *token, *token_source; /* NULL without a login */
    const char *ca_file, *ca_folder;  /* NULL for the system's */
    long metadata_timeout_seconds, stall_timeout_seconds;
    bool offline, show_progress;
} hub_settings;

MUST_USE status hub_settings_read(hub_settings *out, arena *pool);

/* `path`, with the home folder in place of a leading "~". */
const char *hub_expand_home(arena *pool, const char *path);
