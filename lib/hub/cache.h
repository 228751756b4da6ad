/* One repository's place in the Hugging Face cache. Under the cache's folder:
 *
 *   models--OWNER--NAME/blobs/ETAG               a file's bytes; ETAG.incomplete while they arrive
 *   models--OWNER--NAME/snapshots/COMMIT/FILE    a link to its blob
 *   models--OWNER--NAME/refs/REVISION            a branch's or tag's commit
 *   .locks/models--OWNER--NAME/ETAG.lock         held, with flock, by whoever writes that blob
 *
 * Every name that becomes part of a path is checked here first. Strings live in the arena. One thread at a time. */
#pragma once

#include "lib/base/mem.h"
#include "lib/base/str.h"

typedef struct {
    arena *pool;
    const char *repository, *blobs, *locks; /* folders, which may not exist yet */
} hub_cache;

/* "name" or "owner/name", by the hub's rules. */
bool hub_is_id(const char *text);
bool hub_is_revision(const char *text);
bool hub_is_commit(str text);
bool hub_is_etag(const char *text);

hub_cache hub_cache_locate(arena *pool, const char *root, const char *id);
const char *hub_cache_snapshot(const hub_cache *self, const char *commit);
/* The commit that `revision` is, or last stood for; NULL if that is unknown. */
const char *hub_cache_read_ref(const hub_cache *self, const char *revision);
MUST_USE status hub_cache_write_ref(const hub_cache *self, const char *revision, const char *commit);

/* Makes the folders that a download into `snapshot` writes to. */
MUST_USE status hub_cache_prepare(const hub_cache *self, const char *snapshot);
/* A blob's lock, not yet taken. Closing `*descriptor` releases it. */
MUST_USE status hub_cache_open_lock(int *descriptor, const hub_cache *self, const char *etag);
/* False while another process writes the blob. */
bool hub_cache_try_lock(int descriptor);
/* Gives a blob a name in a snapshot. The caller holds its lock. */
MUST_USE status hub_cache_link(const hub_cache *self, const char *snapshot, const char *name, const char *etag);
