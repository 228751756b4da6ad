/* Brings files of one commit into the cache: whole, verified and linked, or not at all. One thread at a time. */
#pragma once

#include "lib/checkpoint/weight_files.h"
#include "lib/hub/cache.h"
#include "lib/hub/http.h"
#include "lib/hub/hub.h"

enum { HUB_METADATA_ATTEMPTS = 4 };

/* It borrows everything. */
typedef struct {
    const hub_settings *settings;
    hub_http *http;
    const hub_cache *cache;
    const char *id, *commit;
    hub_watcher watcher;
} hub_source;

/* Skips the files that the snapshot has. If the disk cannot hold the rest, none is fetched. The names are plain file
 * names. `what` describes them in the log; NULL is for small files, and keeps quiet. */
MUST_USE status hub_download(const hub_source *source, const file_names *names, const char *what);
