#include "lib/hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"

#define WORD_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

enum { MAX_NAME_BYTES = 96, MAX_REVISION_BYTES = 200, MAX_ETAG_BYTES = 128, COMMIT_BYTES = 40 };

/* The end of the owner or name that starts at `text`, or NULL if there is none. */
static const char *skip_name(const char *text) {
    size_t len = strspn(text, WORD_CHARACTERS "-.");
    bool valid = len > 0 && len <= MAX_NAME_BYTES && !strchr("-.", text[0]) && !strchr("-.", text[len - 1]);
    return valid ? text + len : NULL;
}

bool hub_is_id(const char *text) {
    const char *end = skip_name(text);
    end = end && *end == '/' ? skip_name(end + 1) : end;
    return end && !*end && !strstr(text, "--") && !strstr(text, "..");
}

bool hub_is_revision(const char *text) {
    size_t len = strlen(text);
    return len > 0 && len <= MAX_REVISION_BYTES && !strchr("/.", text[0]) && text[len - 1] != '/' &&
           !strstr(text, "/.") && !strstr(text, "//");
}

bool hub_is_commit(str text) {
    for (size_t i = 0; i < text.len; i++) {
        if (!text.ptr[i] || !strchr("0123456789abcdef", text.ptr[i])) {
            return false;
        }
    }
    return text.len == COMMIT_BYTES;
}

bool hub_is_etag(const char *text) {
    size_t len = strspn(text, WORD_CHARACTERS "-");
    return len > 0 && len <= MAX_ETAG_BYTES && !text[len];
}

hub_cache hub_cache_locate(arena *pool, const char *root, const char *id) {
    const char *slash = strchr(id, '/');
    const char *name = slash ? arena_format(pool, "models--%.*s--%s", (int)(slash - id), id, slash + 1)
                             : arena_format(pool, "models--%s", id);
    return (hub_cache){.pool = pool,
                       .repository = arena_format(pool, "%s/%s", root, name),
                       .blobs = arena_format(pool, "%s/%s/blobs", root, name),
                       .locks = arena_format(pool, "%s/.locks/%s", root, name)};
}

const char *hub_cache_snapshot(const hub_cache *self, const char *commit) {
    return arena_format(self->pool, "%s/snapshots/%s", self->repository, commit);
}

static const char *ref_path(const hub_cache *self, const char *revision) {
    return arena_format(self->pool, "%s/refs/%s", self->repository, revision);
}

const char *hub_cache_read_ref(const hub_cache *self, const char *revision) {
    if (hub_is_commit(str_of(revision))) {
        return revision;
    }
    strbuf text = {0};
    status_free(file_read_text(&text, ref_path(self, revision), MAX_REVISION_BYTES));
    str commit = str_trim(strbuf_view(&text));
    const char *result = hub_is_commit(commit) ? arena_format(self->pool, "%.*s", STR_ARG(commit)) : NULL;
    strbuf_free(&text);
    return result;
}

/* Makes each folder that a slash in `path` ends. */
static status make_parents(const hub_cache *self, const char *path) {
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        const char *folder = arena_format(self->pool, "%.*s", (int)(slash - path), path);
        if (access(folder, F_OK) != 0 && mkdir(folder, 0777) != 0 && errno != EEXIST) {
            return status_errno("cannot make the cache folder %s (HF_HOME moves the cache)", folder);
        }
    }
    return STATUS_OK;
}

status hub_cache_write_ref(const hub_cache *self, const char *revision, const char *commit) {
    const char *known = hub_cache_read_ref(self, revision);
    if (known && strcmp(known, commit) == 0) {
        return STATUS_OK;
    }
    const char *path = ref_path(self, revision);
    const char *draft = arena_format(self->pool, "%s.%d.tmp", path, getpid());
    TRY(make_parents(self, path));
    FILE *file = fopen(draft, "we");
    if (!file) {
        return status_errno("cannot write %s", path);
    }
    fputs(commit, file);
    status error = fclose(file) == 0 && rename(draft, path) == 0 ? STATUS_OK : status_errno("cannot write %s", path);
    unlink(draft);
    return error;
}

status hub_cache_prepare(const hub_cache *self, const char *snapshot) {
    const char *folders[] = {self->blobs, self->locks, snapshot};
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        TRY(make_parents(self, arena_format(self->pool, "%s/", folders[i])));
    }
    return STATUS_OK;
}

status hub_cache_open_lock(int *descriptor, const hub_cache *self, const char *etag) {
    const char *path = arena_format(self->pool, "%s/%s.lock", self->locks, etag);
    *descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    return *descriptor < 0 ? status_errno("cannot open %s", path) : STATUS_OK;
}

/* On a file system without locks the download goes ahead: two writers put the same bytes at the same offsets. */
bool hub_cache_try_lock(int descriptor) {
    return flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

status hub_cache_link(const hub_cache *self, const char *snapshot, const char *name, const char *etag) {
    const char *path = arena_format(self->pool, "%s/%s", snapshot, name);
    if (access(path, F_OK) == 0) {
        return STATUS_OK;
    }
    unlink(path); /* a link whose blob was deleted */
    TRY(make_parents(self, path));
    const char *target = arena_format(self->pool, "../../blobs/%s", etag);
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/')) {
        target = arena_format(self->pool, "../%s", target);
    }
    if (symlink(target, path) != 0) {
        return status_errno("cannot link %s", path);
    }
    return STATUS_OK;
}
