#include "tests/fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_FILES = 8, MAX_NAME_BYTES = 40, GUARD_BYTES = 16 };

static char *folder;
/* Not on the heap: libFuzzer makes a slow search for leaks after each input that leaves more blocks than it found. */
static char files[MAX_FILES + 2][MAX_NAME_BYTES + 1];
static size_t file_count;

void fuzz_fail(const char *file, int line, const char *property) {
    fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, property);
    abort();
}

bool fuzz_is_utf8(str text) {
    return str_valid_utf8(text) == text.len;
}

bool fuzz_ok(status error) {
    if (!error) {
        return true;
    }
    str message = str_of(error->message);
    if (getenv("LOCKSTEP_FUZZ_ERRORS") || !fuzz_is_utf8(message)) {
        fprintf(stderr, "refused: %s\n", message.ptr);
    }
    FUZZ_CHECK(error->code >= STATUS_INVALID && error->code <= STATUS_IO);
    FUZZ_CHECK(message.len > 0 && fuzz_is_utf8(message));
    status_free(error);
    return false;
}

void fuzz_require(status error) {
    if (error) {
        fprintf(stderr, "this must succeed: %s\n", error->message);
        abort();
    }
}

const json *fuzz_json(arena *pool, str text) {
    const json *root;
    fuzz_require(status_context(json_parse(&root, pool, text, SIZE_MAX), "%.*s", STR_ARG(text)));
    return root;
}

str fuzz_take_line(str *rest) {
    const char *end = rest->len ? memchr(rest->ptr, '\n', rest->len) : NULL;
    str line = str_slice(*rest, 0, end ? (size_t)(end - rest->ptr) : rest->len);
    *rest = str_slice(*rest, line.len + (end != NULL), rest->len);
    return line;
}

static void remove_folder(void) {
    fuzz_clear_folder();
    rmdir(folder);
}

const char *fuzz_folder(void) {
    if (!folder) {
        const char *parent = getenv("TMPDIR");
        folder = str_format("%s/lockstep-fuzz-XXXXXX", parent ? parent : "/tmp");
        FUZZ_CHECK(mkdtemp(folder));
        atexit(remove_folder);
    }
    return folder;
}

const char *fuzz_path(const char *name) {
    static char *path;
    free(path);
    return path = str_format("%s/%s", fuzz_folder(), name);
}

void fuzz_clear_folder(void) {
    while (file_count > 0) {
        unlink(fuzz_path(files[--file_count]));
    }
}

bool fuzz_has_file(const char *name) {
    for (size_t index = 0; index < file_count; index++) {
        if (strcmp(files[index], name) == 0) {
            return true;
        }
    }
    return false;
}

void fuzz_write_file(const char *name, str content) {
    if (fuzz_has_file(name)) {
        unlink(fuzz_path(name)); /* a file that is truncated and written again would be flushed to the disk */
    } else {
        FUZZ_CHECK(file_count < COUNT_OF(files) && strlen(name) <= MAX_NAME_BYTES);
        memcpy(files[file_count++], name, strlen(name) + 1);
    }
    FILE *file = fopen(fuzz_path(name), "wbe");
    FUZZ_CHECK(file && fwrite(content.ptr, 1, content.len, file) == content.len && fclose(file) == 0);
}

/* Only a plain name counts, so that no input writes outside the folder. */
static bool read_heading(char name[MAX_NAME_BYTES + 1], str line) {
    size_t frame = strlen("--  --");
    if (line.len <= frame || line.len > frame + MAX_NAME_BYTES || !str_starts_with(line, STR("-- ")) ||
        !str_ends_with(line, STR(" --"))) {
        return false;
    }
    snprintf(name, MAX_NAME_BYTES + 1, "%.*s", (int)(line.len - frame), line.ptr + frame / 2);
    return name[0] != '.' && strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_-.") == line.len - frame;
}

/* Returns the text before the next heading, and moves `rest` past that. `name` is left empty if there is none. */
static str take_part(str *rest, char name[MAX_NAME_BYTES + 1]) {
    str whole = *rest;
    while (rest->len) {
        size_t end = whole.len - rest->len;
        if (read_heading(name, fuzz_take_line(rest))) {
            return str_slice(whole, 0, end);
        }
    }
    name[0] = '\0';
    return whole;
}

str fuzz_unpack(str input, void (*write)(const char *name, str content)) {
    fuzz_clear_folder();
    char name[MAX_NAME_BYTES + 1], next[sizeof name];
    str first = take_part(&input, name);
    for (int count = 0; name[0] && count < MAX_FILES; count++) {
        write(name, take_part(&input, next));
        memcpy(name, next, sizeof name);
    }
    return first;
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker and AddressSanitizer choose these names. */
__attribute__((weak)) void __asan_poison_memory_region(const volatile void *start, size_t bytes);
void *__real_arena_alloc(arena *pool, size_t count, size_t size);
void *__wrap_arena_alloc(arena *pool, size_t count, size_t size);

/* To AddressSanitizer an arena's chunk is one block, so without a guard it would miss an overrun inside it. */
void *__wrap_arena_alloc(arena *pool, size_t count, size_t size) {
    size_t bytes;
    FUZZ_CHECK(!__builtin_mul_overflow(count, size, &bytes) && bytes <= PTRDIFF_MAX);
    char *block = __real_arena_alloc(pool, bytes + GUARD_BYTES, 1);
    if (__asan_poison_memory_region) {
        __asan_poison_memory_region(block + bytes, GUARD_BYTES);
    }
    return block;
}
/* NOLINTEND(bugprone-reserved-identifier) */
