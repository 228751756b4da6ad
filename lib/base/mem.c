#include "lib/base/mem.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ARENA_MIN_CHUNK_BYTES = 2048, ARENA_MAX_CHUNK_BYTES = 1 << 20 };

struct arena_chunk {
    struct arena_chunk *next;
    size_t used, capacity;
    alignas(max_align_t) char bytes[];
};

static _Noreturn void exhausted(void) {
    fputs("lockstepd: out of memory\n", stderr);
    abort();
}

/* At least 1, and small enough that adding a header cannot overflow. */
static size_t byte_count(size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > PTRDIFF_MAX) {
        exhausted();
    }
    return bytes ? bytes : 1;
}

static void *present(void *block) {
    if (!block) {
        exhausted();
    }
    return block;
}

void *mem_alloc(size_t count, size_t size) {
    return present(calloc(1, byte_count(count, size)));
}

void *mem_resize(void *block, size_t count, size_t size) {
    return present(realloc(block, byte_count(count, size)));
}

void *mem_copy(const void *from, size_t count, size_t size) {
    void *copy = mem_resize(NULL, count, size);
    return count ? memcpy(copy, from, count * size) : copy;
}

/* Chunks grow with the arena. A block that fills a chunk by itself goes behind the first, which still has room. */
static struct arena_chunk *add_chunk(arena *pool, size_t needed) {
    size_t usual = MIN_OF(pool->total_bytes + ARENA_MIN_CHUNK_BYTES, (size_t)ARENA_MAX_CHUNK_BYTES);
    bool alone = pool->chunks && needed > usual / 4;
    size_t capacity = alone ? needed : MAX_OF(needed, usual);
    struct arena_chunk *chunk = mem_alloc(1, sizeof *chunk + capacity);
    struct arena_chunk **link = alone ? &pool->chunks->next : &pool->chunks;
    chunk->capacity = capacity;
    chunk->next = *link;
    *link = chunk;
    return chunk;
}

void *arena_alloc(arena *pool, size_t count, size_t size) {
    size_t bytes = ROUND_UP(byte_count(count, size), alignof(max_align_t));
    struct arena_chunk *chunk = pool->chunks;
    if (!chunk || chunk->capacity - chunk->used < bytes) {
        chunk = add_chunk(pool, bytes);
    }
    void *block = chunk->bytes + chunk->used;
    chunk->used += bytes;
    pool->total_bytes += bytes;
    return block;
}

char *arena_format(arena *pool, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = NULL;
    int len = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (len < 0) {
        exhausted();
    }
    char *copy = memcpy(arena_alloc(pool, (size_t)len + 1, 1), text, (size_t)len + 1);
    free(text);
    return copy;
}

void arena_free(arena *pool) {
    while (pool->chunks) {
        struct arena_chunk *next = pool->chunks->next;
        free(pool->chunks);
        pool->chunks = next;
    }
    pool->total_bytes = 0;
}
