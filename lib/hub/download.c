#include "lib/hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "lib/base/log.h"
#include "lib/hub/progress.h"

#define MAX_FILE_BYTES ((int64_t)1 << 50)

enum { DOWNLOAD_ATTEMPTS = 7, LOCK_POLL_US = 50000, SHA256_DIGITS = 2 * crypto_hash_sha256_BYTES };

typedef struct {
    const char *name, *url, *blob, *partial;
    hub_file_info info;
} remote_file;

typedef struct {
    const hub_source *source;
    const char *snapshot;
    VEC(remote_file) files;
    hub_progress progress;
    int64_t finished_bytes;
} batch;

/* A blob while it is being written. */
typedef struct {
    batch *owner;
    const remote_file *file;
    int descriptor;
    int64_t bytes; /* written and hashed */
    crypto_hash_sha256_state hash;
} transfer;

static int64_t size_on_disk(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? info.st_size : -1;
}

static status restart(transfer *self) {
    self->bytes = 0;
    crypto_hash_sha256_init(&self->hash);
    return ftruncate(self->descriptor, 0) == 0 ? STATUS_OK : status_errno("cannot write %s", self->file->partial);
}

static void absorb(transfer *self, const char *bytes, ssize_t count) {
    crypto_hash_sha256_update(&self->hash, (const unsigned char *)bytes, (size_t)count);
    self->bytes += count;
}

/* Hashes what an earlier run left. */
static status resume(transfer *self) {
    if (size_on_disk(self->file->partial) > self->file->info.bytes) {
        return restart(self);
    }
    crypto_hash_sha256_init(&self->hash);
    char *chunk = mem_alloc(MIB, 1);
    ssize_t got;
    while ((got = read(self->descriptor, chunk, MIB)) > 0) {
        absorb(self, chunk, got);
    }
    status error = got < 0 ? status_errno("cannot read %s", self->file->partial) : STATUS_OK;
    free(chunk);
    return error;
}

static status tell_watcher(const batch *self, int64_t file_bytes) {
    const hub_watcher *watcher = &self->source->watcher;
    return watcher->call
               ? watcher->call(watcher->context, self->finished_bytes + file_bytes, self->progress.total_bytes)
               : STATUS_OK;
}

static status receive(void *context, int64_t offset, str bytes) {
    transfer *self = context;
    if (offset < self->bytes) {
        TRY(restart(self));
    }
    if (self->bytes + (int64_t)bytes.len > self->file->info.bytes) {
        return status_fail(STATUS_IO, "the server sends more than the %" PRId64 " bytes that it announced",
                           self->file->info.bytes);
    }
    for (size_t done = 0; done < bytes.len;) {
        ssize_t written = pwrite(self->descriptor, bytes.ptr + done, bytes.len - done, self->bytes);
        if (written < 0) {
            return status_errno("cannot write %s", self->file->partial);
        }
        absorb(self, bytes.ptr + done, written);
        done += (size_t)written;
    }
    hub_progress_update(&self->owner->progress, self->owner->finished_bytes + self->bytes, (int64_t)bytes.len);
    return tell_watcher(self->owner, self->bytes);
}

static status fetch_rest(transfer *self) {
    const remote_file *file = self->file;
    hub_call call = {.url = file->url,
                     .attempts = DOWNLOAD_ATTEMPTS,
                     .is_download = true,
                     .first_byte = self->bytes,
                     .sink = receive,
                     .context = self};
    if (self->bytes < file->info.bytes) {
        TRY(hub_http_fetch(self->owner->source->http, &call, NULL));
    }
    if (self->bytes < file->info.bytes) {
        return status_fail(STATUS_IO, "the server sent %" PRId64 " of %" PRId64 " bytes", self->bytes,
                           file->info.bytes);
    }
    return STATUS_OK;
}

/* A large file's etag is its SHA-256. A small file's is a Git object id, and only its size is checked. */
static bool is_intact(transfer *self) {
    unsigned char digest[crypto_hash_sha256_BYTES];
    char digits[SHA256_DIGITS + 1];
    crypto_hash_sha256_final(&self->hash, digest);
    sodium_bin2hex(digits, sizeof digits, digest, sizeof digest);
    return strlen(self->file->info.etag) != SHA256_DIGITS || strcmp(digits, self->file->info.etag) == 0;
}

static status fetch_verified(transfer *self) {
    TRY(resume(self));
    TRY(fetch_rest(self));
    if (is_intact(self)) {
        return STATUS_OK;
    }
    log_warning("%s does not match its SHA-256 checksum; downloading it again", self->file->name);
    TRY(restart(self));
    TRY(fetch_rest(self));
    if (is_intact(self)) {
        return STATUS_OK;
    }
    unlink(self->file->partial);
    return status_fail(STATUS_IO, "it arrived twice with the wrong SHA-256 checksum");
}

/* Where locks do not work, another writer may have renamed the same file first. */
static bool publish(const remote_file *file) {
    return rename(file->partial, file->blob) == 0 || (errno == ENOENT && size_on_disk(file->blob) == file->info.bytes);
}

static status write_blob(batch *self, const remote_file *file) {
    transfer job = {.owner = self, .file = file, .descriptor = open(file->partial, O_RDWR | O_CREAT | O_CLOEXEC, 0666)};
    if (job.descriptor < 0) {
        return status_errno("cannot write %s", file->partial);
    }
    status error = fetch_verified(&job);
    /* Under its final name a blob is trusted for good, so it must survive a power cut. */
    if (!error && (fdatasync(job.descriptor) != 0 || !publish(file))) {
        error = status_errno("cannot write %s", file->blob);
    }
    close(job.descriptor);
    return error;
}

/* The other writer's progress counts as ours. */
static status await_lock(const batch *self, const remote_file *file, int lock) {
    if (hub_cache_try_lock(lock)) {
        return STATUS_OK;
    }
    log_info("waiting for another download of %s", file->blob);
    for (int64_t seen = -1; !hub_cache_try_lock(lock); usleep(LOCK_POLL_US)) {
        int64_t bytes = MAX_OF(size_on_disk(file->partial), 0);
        TRY(bytes == seen ? STATUS_OK : tell_watcher(self, bytes));
        seen = bytes;
    }
    return STATUS_OK;
}

static status fetch_file(batch *self, const remote_file *file) {
    int lock = -1;
    TRY(hub_cache_open_lock(&lock, self->source->cache, file->info.etag));
    status error = await_lock(self, file, lock);
    if (!error && size_on_disk(file->blob) != file->info.bytes) {
        error = write_blob(self, file);
    }
    if (!error) {
        error = hub_cache_link(self->source->cache, self->snapshot, file->name, file->info.etag);
    }
    close(lock);
    self->finished_bytes += file->info.bytes;
    return error;
}

/* A name's slashes stay, unlike a revision's. */
static const char *escape_path(const hub_source *source, const char *name) {
    arena *pool = source->cache->pool;
    const char *slash = strchr(name, '/');
    if (!slash) {
        return hub_http_escape(source->http, pool, name);
    }
    const char *folder = hub_http_escape(source->http, pool, arena_format(pool, "%.*s", (int)(slash - name), name));
    return arena_format(pool, "%s/%s", folder, escape_path(source, slash + 1));
}

static status add_file(batch *self, const char *name) {
    const hub_source *source = self->source;
    arena *pool = source->cache->pool;
    if (size_on_disk(arena_format(pool, "%s/%s", self->snapshot, name)) >= 0) {
        return STATUS_OK;
    }
    remote_file file = {.name = name,
                        .url = arena_format(pool, "%s/%s/resolve/%s/%s", source->settings->endpoint, source->id,
                                            source->commit, escape_path(source, name))};
    TRY(hub_http_fetch(source->http, &(hub_call){.url = file.url, .attempts = HUB_METADATA_ATTEMPTS}, &file.info));
    if (!hub_is_etag(file.info.etag) || file.info.bytes < 0 || file.info.bytes > MAX_FILE_BYTES) {
        return status_fail(STATUS_IO, "%s gives no usable ETag and size", source->settings->endpoint);
    }
    file.blob = arena_format(pool, "%s/%s", source->cache->blobs, file.info.etag);
    file.partial = arena_format(pool, "%s.incomplete", file.blob);
    VEC_PUSH(&self->files, file);
    return STATUS_OK;
}

static status check_disk(const batch *self, int64_t needed_bytes) {
    struct statvfs disk;
    /* Some network file systems report no size at all. */
    if (statvfs(self->source->cache->blobs, &disk) != 0 || disk.f_blocks == 0) {
        return STATUS_OK;
    }
    uint64_t free_bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    if ((uint64_t)needed_bytes <= free_bytes) {
        return STATUS_OK;
    }
    return status_fail(
        STATUS_LIMIT, "too little disk: the download needs %s, and %s has %s free (HF_HOME moves the cache)",
        hub_size_text(needed_bytes).text, self->source->settings->cache, hub_size_text((int64_t)free_bytes).text);
}

static status fetch_files(batch *self, const char *what) {
    int64_t total_bytes = 0, needed_bytes = 0;
    VEC_EACH (file, &self->files) {
        int64_t held = MAX_OF(size_on_disk(file->blob), size_on_disk(file->partial));
        total_bytes += file->info.bytes;
        needed_bytes += file->info.bytes - MIN_OF(MAX_OF(held, 0), file->info.bytes);
    }
    TRY(hub_cache_prepare(self->source->cache, self->snapshot));
    TRY(check_disk(self, needed_bytes));
    if (what && needed_bytes) {
        log_info("downloading %s of %s for %s into %s", hub_size_text(needed_bytes).text, what, self->source->id,
                 self->source->settings->cache);
    }
    self->progress = hub_progress_start(total_bytes, what && self->source->settings->show_progress);
    VEC_EACH (file, &self->files) {
        TRY(status_context(fetch_file(self, file), "%s", file->name));
    }
    return STATUS_OK;
}

status hub_download(const hub_source *source, const file_names *names, const char *what) {
    batch self = {.source = source, .snapshot = hub_cache_snapshot(source->cache, source->commit)};
    status error = STATUS_OK;
    for (size_t i = 0; i < names->count && !error; i++) {
        error = status_context(add_file(&self, names->items[i]), "%s", names->items[i]);
    }
    if (!error && self.files.count) {
        error = fetch_files(&self, what);
    }
    hub_progress_end(&self.progress);
    VEC_FREE(&self.files);
    return error;
}
