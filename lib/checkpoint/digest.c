#include "lib/checkpoint/digest.h"

#include <assert.h>
#include <omp.h>
#include <pthread.h>
#include <sodium.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <xxhash.h>
#ifdef __x86_64__
/* The plain entry points are built for SSE2. This header redirects them to those that take AVX2 or AVX-512. */
#include <xxh_x86dispatch.h>
#endif

#define SECOND_NS INT64_C(1000000000)

enum {
    BLOCK_BYTES = 1 << 20, /* part of the hash's definition. A block is still in the core's cache when it is hashed */
    PAGE_BYTES = 4096,
    MAX_THREADS = 32,    /* more would only wait for the memory bus */
    THREAD_NICENESS = 5, /* the ranks' start is serial work, and goes first */
    FRESH_SECONDS = 2,   /* the coarsest file times in use, and ample for one write() */
    CANCEL_POLL_MS = 50,
    JOIN_SECONDS = 2,
    GUARD_ATTEMPTS = 3,
};

struct digest {
    const checkpoint *source;
    const safetensors *const *files;
    size_t file_count;
    size_t *first_blocks;       /* [file_count + 1] */
    XXH128_canonical_t *hashes; /* of each block of each file */
    file_stamp stamp;
    int64_t total_bytes, began_ns;
    pthread_t threads[MAX_THREADS];
    int32_t thread_count;

    atomic_size_t next_block;
    _Atomic int64_t done_bytes;
    _Atomic int32_t working; /* threads, and digest_start while it creates them */
    _Atomic status error;    /* the first, which also ends the work */

    /* Whoever finishes last writes these, and then sets is_over. */
    crypto_hash_sha256_state content;
    strbuf manifest;
    char content_hash[2 * crypto_hash_sha256_BYTES + 1];
    double seconds;
    atomic_bool is_over;
    pthread_mutex_t lock;
    pthread_cond_t ended;
};

static int64_t in_ns(struct timespec time) {
    return time.tv_sec * SECOND_NS + time.tv_nsec;
}

static int64_t now_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return in_ns(now);
}

static struct timespec deadline_after(int64_t wait_ns) {
    int64_t deadline_ns = now_ns(CLOCK_REALTIME) + wait_ns;
    return (struct timespec){deadline_ns / SECOND_NS, deadline_ns % SECOND_NS};
}

/* By the time of change, which no program can set: `cp -p` and `rsync -t` put the time of modification back. */
file_stamp digest_stamp_now(const checkpoint *source) {
    size_t count;
    const safetensors *const *files = checkpoint_files(source, &count);
    file_stamp out = {.latest = files[0]->path};
    int64_t latest_ns = 0;
    for (size_t i = 0; i < count; i++) {
        struct stat info = {0};
        fstat(files[i]->descriptor, &info); /* a file that fails here also fails to be read, which is reported */
        const int64_t facts[] = {info.st_size, in_ns(info.st_ctim)};
        const int64_t write_facts[] = {info.st_size, in_ns(info.st_mtim)};
        out.value = XXH64(facts, sizeof facts, out.value);
        out.writes = XXH64(write_facts, sizeof write_facts, out.writes);
        if (in_ns(info.st_ctim) > latest_ns) {
            latest_ns = in_ns(info.st_ctim);
            out.latest = files[i]->path;
        }
    }
    out.is_fresh = llabs(now_ns(CLOCK_REALTIME) - latest_ns) < FRESH_SECONDS * SECOND_NS;
    return out;
}

/* Hashing. */

static XXH128_canonical_t hash_of(const void *bytes, size_t count) {
    XXH128_canonical_t out;
    XXH128_canonicalFromHash(&out, XXH3_128bits(bytes, count));
    return out;
}

static void keep_first_error(digest *self, status error) {
    status none = STATUS_OK;
    if (error && !atomic_compare_exchange_strong(&self->error, &none, error)) {
        status_free(error);
    }
}

static void write_manifest(digest *self) {
    size_t model_bytes = 0;
    for (size_t i = 0; i < self->file_count; i++) {
        size_t first = self->first_blocks[i], blocks = self->first_blocks[i + 1] - first;
        XXH128_canonical_t whole = hash_of(self->hashes + first, blocks * sizeof *self->hashes);
        char hex[2 * sizeof whole + 1];
        strbuf_printf(&self->manifest, "%s  %s\n", sodium_bin2hex(hex, sizeof hex, whole.digest, sizeof whole),
                      strrchr(self->files[i]->path, '/') + 1);
        model_bytes = i < checkpoint_model_file_count(self->source) ? self->manifest.len : model_bytes;
    }
    uint8_t sum[crypto_hash_sha256_BYTES];
    crypto_hash_sha256_update(&self->content, (const uint8_t *)self->manifest.ptr, model_bytes);
    crypto_hash_sha256_final(&self->content, sum);
    sodium_bin2hex(self->content_hash, sizeof self->content_hash, sum, sizeof sum);
}

static void finish_if_last(digest *self) {
    if (--self->working > 0) {
        return;
    }
    if (!self->error) {
        write_manifest(self);
    }
    self->seconds = (double)(now_ns(CLOCK_MONOTONIC) - self->began_ns) / SECOND_NS;
    pthread_mutex_lock(&self->lock);
    self->is_over = true;
    pthread_cond_broadcast(&self->ended);
    pthread_mutex_unlock(&self->lock);
}

/* Threads take blocks in the files' order, which is close to the order in which ranks load. On a cold disk, whoever is
 * behind finds the other's pages in the cache and catches up, so the two share one pass over the disk. Reading, unlike
 * mapping, survives a file that is cut short. */
static void *hash_blocks(void *context) {
    digest *self = context;
    pthread_setname_np(pthread_self(), "hash");
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + THREAD_NICENESS); /* on Linux, of this thread alone */
    /* malloc puts a large block 16 bytes into a page, and on an AMD EPYC the kernel copied there four times slower. */
    char *memory = mem_resize(NULL, BLOCK_BYTES + PAGE_BYTES, 1);
    char *buffer = memory + -(uintptr_t)memory % PAGE_BYTES;
    size_t file = 0;
    for (size_t block; !self->error && (block = self->next_block++) < self->first_blocks[self->file_count];) {
        while (block >= self->first_blocks[file + 1]) {
            file++;
        }
        int64_t offset = (int64_t)(block - self->first_blocks[file]) * BLOCK_BYTES;
        size_t bytes = (size_t)MIN_OF(self->files[file]->bytes - offset, (int64_t)BLOCK_BYTES);
        status error = safetensors_read_bytes(self->files[file], buffer, bytes, offset);
        if (!error) {
            self->hashes[block] = hash_of(buffer, bytes);
            self->done_bytes += (int64_t)bytes;
        }
        keep_first_error(self, error);
    }
    free(memory);
    finish_if_last(self);
    return NULL;
}

/* libxxhash picks its instruction set at the first call, and takes no lock for that. */
static void choose_instructions(void) {
    const char sample[1024] = {0};
    hash_of(sample, sizeof sample);
}

static status overwritten(const char *path) {
    return status_fail(STATUS_INVALID, "%s has been overwritten since the daemon started", path);
}

/* The blocks cover a file as it was opened, and would miss what has been appended. */
static status expect_same_size(const safetensors *file) {
    struct stat info;
    return fstat(file->descriptor, &info) == 0 && info.st_size != file->bytes ? overwritten(file->path) : STATUS_OK;
}

static digest *create(const checkpoint *source) {
    digest *self = mem_alloc(1, sizeof *self);
    self->source = source;
    self->began_ns = now_ns(CLOCK_MONOTONIC);
    self->stamp = digest_stamp_now(source);
    self->files = checkpoint_files(source, &self->file_count);
    self->first_blocks = mem_alloc(self->file_count + 1, sizeof *self->first_blocks);
    for (size_t i = 0; i < self->file_count; i++) {
        self->first_blocks[i + 1] = self->first_blocks[i] + (size_t)DIVIDE_UP(self->files[i]->bytes, BLOCK_BYTES);
        self->total_bytes += self->files[i]->bytes;
        keep_first_error(self, expect_same_size(self->files[i]));
    }
    self->hashes = mem_alloc(self->first_blocks[self->file_count], sizeof *self->hashes);
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->ended, NULL);
    return self;
}

status digest_start(digest **out, const checkpoint *source, str preamble) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_instructions);
    digest *self = create(source);
    crypto_hash_sha256_init(&self->content);
    crypto_hash_sha256_update(&self->content, (const uint8_t *)preamble.ptr, preamble.len);
    size_t wanted = MIN_OF((size_t)MIN_OF(omp_get_num_procs(), MAX_THREADS), self->first_blocks[self->file_count]);
    int code = 0;
    self->working = 1;
    while ((size_t)self->thread_count < wanted && !code) {
        self->working++;
        code = pthread_create(&self->threads[self->thread_count], NULL, hash_blocks, self);
        self->working -= code != 0;
        self->thread_count += code == 0;
    }
    *out = self->thread_count ? self : NULL;
    if (!*out) {
        digest_free(self);
        return status_fail(STATUS_LIMIT, "cannot start a thread to hash the weights: %s", strerror(code));
    }
    finish_if_last(self);
    return STATUS_OK;
}

void digest_free(digest *self) {
    if (!self) {
        return;
    }
    keep_first_error(self, status_fail(STATUS_IO, "cancelled"));
    struct timespec deadline = deadline_after(JOIN_SECONDS * SECOND_NS);
    for (int32_t i = 0; i < self->thread_count; i++) {
        /* A read from a dead mount cannot be interrupted. Its thread keeps the memory, and must not hold up an exit. */
        if (pthread_timedjoin_np(self->threads[i], NULL, &deadline)) {
            return;
        }
    }
    pthread_cond_destroy(&self->ended);
    pthread_mutex_destroy(&self->lock);
    status_free(self->error);
    strbuf_free(&self->manifest);
    free(self->hashes);
    free(self->first_blocks);
    free(self);
}

/* The results. */

digest_progress digest_poll(digest *self) {
    bool is_over = self->is_over;
    return (digest_progress){self->stamp,        self->done_bytes, self->total_bytes,
                             self->thread_count, is_over,          is_over ? self->seconds : 0};
}

status digest_wait(digest *self, const _Atomic bool *cancelled) {
    pthread_mutex_lock(&self->lock);
    while (!self->is_over && !(cancelled && *cancelled)) {
        struct timespec deadline = deadline_after(CANCEL_POLL_MS * SECOND_NS / 1000);
        pthread_cond_timedwait(&self->ended, &self->lock, &deadline);
    }
    pthread_mutex_unlock(&self->lock);
    if (!self->is_over) {
        return status_fail(STATUS_IO, "the load was cancelled");
    }
    status error = self->error;
    return error ? status_fail(error->code, "%s", error->message) : STATUS_OK;
}

str digest_manifest(const digest *self) {
    return strbuf_view(&self->manifest);
}

const char *digest_content_hash(const digest *self) {
    return self->content_hash;
}

const char *digest_difference(const digest *self, str manifest) {
    str own = digest_manifest(self);
    if (str_equal(own, manifest)) {
        return NULL;
    }
    size_t line = 0;
    for (size_t at = 0; at < MIN_OF(own.len, manifest.len) && own.ptr[at] == manifest.ptr[at]; at++) {
        line += own.ptr[at] == '\n';
    }
    return self->files[MIN_OF(line, self->file_count - 1)]->path;
}

status digest_compare(digest *later, digest *first, const _Atomic bool *cancelled) {
    TRY(digest_wait(first, cancelled));
    TRY(digest_wait(later, cancelled));
    const char *path = digest_difference(later, digest_manifest(first));
    return path ? overwritten(path) : STATUS_OK;
}

static status hash_around(digest *first, status (*read)(void *context), void *context, const _Atomic bool *cancelled) {
    digest *again;
    TRY(digest_start(&again, first->source, STR("")));
    assert(again);
    status read_error = read ? read(context) : STATUS_OK;
    /* Other weights would explain any error of the reader's. */
    status error = digest_compare(again, first, cancelled);
    digest_free(again);
    if (error) {
        status_free(read_error);
    }
    return error ? error : read_error;
}

status digest_guard(digest *first, status (*read)(void *context), void *context, const _Atomic bool *cancelled) {
    for (int attempt = 1;; attempt++) {
        file_stamp before = digest_stamp_now(first->source);
        TRY(hash_around(first, read, context, cancelled));
        TRY(before.is_fresh ? hash_around(first, NULL, NULL, cancelled) : STATUS_OK);
        file_stamp after = digest_stamp_now(first->source);
        if (after.value == before.value) {
            return STATUS_OK;
        }
        if (attempt == GUARD_ATTEMPTS) {
            return status_fail(STATUS_INVALID, "%s keeps being written to", after.latest);
        }
    }
}
