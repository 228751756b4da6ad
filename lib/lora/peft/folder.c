#include "lib/lora/peft/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sodium.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "lib/base/mem.h"
#include "lib/base/str.h"
#include "lib/lora/peft/base.h"

enum {
    MAX_DEPTH = 64,
    MAX_LINKS = 40,
    SETTLE_MS = 200,
    QUOTED_BYTES = 400,
    /* Without O_NONBLOCK, opening a named pipe would hang. */
    READ_FLAGS = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY,
    FOLDER_FLAGS = O_PATH | O_DIRECTORY | O_CLOEXEC,
};

/* A path that is followed one name at a time. The kernel is never given a ".." nor left to follow a link, so no rename
 * meanwhile can lead it out. openat2 could do this, but some containers forbid it, and it refuses every absolute link.
 */
typedef struct {
    const char *root;
    int folders[MAX_DEPTH]; /* from the root down */
    int depth, links;
    strbuf rest;
} walk;

static void climb_to(walk *self, int depth) {
    while (self->depth > depth) {
        close(self->folders[--self->depth]);
    }
}

/* What follows `folder` in `path`, or NULL if the path does not start there. */
static const char *beneath(const char *path, const char *folder) {
    size_t length = strlen(folder);
    while (length > 0 && folder[length - 1] == '/') {
        length--;
    }
    return strncmp(path, folder, length) == 0 && (path[length] == '/' || !path[length]) ? path + length : NULL;
}

/* Like the next two, returns 0 or an errno. EXDEV stands for a path that leads out. */
static int prepend(walk *self, const char *path) {
    if (path[0] == '/') {
        char real[PATH_MAX];
        const char *inside = self->root[0] == '/' ? beneath(path, self->root) : NULL;
        path = !inside && realpath(self->root, real) ? beneath(path, real) : inside;
        if (!path) {
            return EXDEV;
        }
        climb_to(self, 1);
    }
    strbuf joined = {0};
    strbuf_printf(&joined, "%s%s", path, strbuf_view(&self->rest).ptr);
    strbuf_free(&self->rest);
    self->rest = joined;
    return joined.len < PATH_MAX ? 0 : ENAMETOOLONG;
}

static int enter(walk *self, const char *name, int *file) {
    if (strcmp(name, "..") == 0) {
        climb_to(self, self->depth - 1);
        return self->depth ? 0 : EXDEV;
    }
    int here = self->folders[self->depth - 1];
    char target[PATH_MAX];
    ssize_t length = readlinkat(here, name, target, sizeof target - 1);
    if (length >= 0) {
        target[length] = '\0';
        return ++self->links > MAX_LINKS ? ELOOP : prepend(self, target);
    }
    bool is_last = self->rest.len == 0;
    if (!is_last && self->depth == MAX_DEPTH) {
        return ENAMETOOLONG;
    }
    int opened = openat(here, name, (is_last ? READ_FLAGS : FOLDER_FLAGS) | O_NOFOLLOW);
    if (opened < 0) {
        return errno;
    }
    *(is_last ? file : &self->folders[self->depth++]) = opened;
    return 0;
}

static int open_beneath(int *file, const char *root, const char *path) {
    walk self = {.root = root, .folders = {open(root, FOLDER_FLAGS)}, .depth = 1};
    if (self.folders[0] < 0) {
        return errno;
    }
    int failure = prepend(&self, path);
    while (!failure && self.rest.len > 0) {
        size_t length = strcspn(self.rest.ptr, "/");
        char *name = str_copy((str){self.rest.ptr, length});
        strbuf_consume(&self.rest, MAX_OF(length, 1));
        failure = length == 0 || strcmp(name, ".") == 0 ? 0 : enter(&self, name, file);
        free(name);
    }
    climb_to(&self, 0);
    strbuf_free(&self.rest);
    return !failure && *file < 0 ? EISDIR : failure;
}

static bool is_companion(const char *name) {
    bool found = false;
    for (companion_file file = 0; file < COMPANION_COUNT; file++) {
        found |= strcmp(name, companion_name(file)) == 0;
    }
    return found;
}

/* For a path that leads out. If it is a link to the base's own file of that name, that file is opened by its own path,
 * so nothing else can be read this way. */
static int open_file_of_base(folder_file *out, const peft_request *request) {
    char *link = str_format("%s/%s", out->path[0] == '/' ? "" : request->confined_to, out->path);
    char *own = str_format("%s/%s", request->base_folder, out->name);
    struct stat linked, of_base;
    if (stat(link, &linked) == 0 && stat(own, &of_base) == 0 && linked.st_dev == of_base.st_dev &&
        linked.st_ino == of_base.st_ino) {
        out->descriptor = open(own, READ_FLAGS);
    }
    free(own);
    free(link);
    return out->descriptor < 0 ? EXDEV : 0;
}

static status refuse(int failure, const peft_request *request, const char *name) {
    str folder = str_excerpt(str_of(request->path), QUOTED_BYTES);
    if (failure == EXDEV) {
        return status_fail(STATUS_INVALID, "%.*s/%s leads outside lora.directory, the only place that may be read",
                           STR_ARG(folder), name);
    }
    if (failure == ENOENT || failure == ENOTDIR || failure == ENAMETOOLONG) {
        return status_fail(STATUS_NOT_FOUND, "%.*s is not a folder that holds %s", STR_ARG(folder), name);
    }
    errno = failure;
    return status_errno("cannot open %.*s/%s", STR_ARG(folder), name);
}

status folder_open(folder_file *out, const peft_request *request, const char *name) {
    const char *folder = request->path[0] ? request->path : ".";
    *out = (folder_file){.name = name, .path = str_format("%s/%s", folder, name), .descriptor = -1};
    int failure = 0;
    if (request->confined_to) {
        failure = open_beneath(&out->descriptor, request->confined_to, out->path);
        failure =
            failure == EXDEV && request->base_folder && is_companion(name) ? open_file_of_base(out, request) : failure;
    } else {
        out->descriptor = open(out->path, READ_FLAGS);
        failure = out->descriptor < 0 ? errno : 0;
    }
    if (failure || fstat(out->descriptor, &out->info) != 0) {
        return refuse(failure ? failure : errno, request, name);
    }
    return S_ISREG(out->info.st_mode) ? STATUS_OK : status_fail(STATUS_INVALID, "%s is not a regular file", out->path);
}

void folder_close(folder_file *file) {
    if (file->path && file->descriptor >= 0) {
        close(file->descriptor);
    }
    free(file->path);
}

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

void folder_let_settle(const folder_file *file) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    /* A file server's clock may be ahead of ours. */
    int64_t age = MAX_OF(nanoseconds(now) - nanoseconds(file->info.st_ctim), 0);
    struct timespec wait = {.tv_nsec = (int64_t)SETTLE_MS * 1000000 - age};
    while (wait.tv_nsec > 0 && nanosleep(&wait, &wait) != 0 && errno == EINTR) {
    }
}

peft_file_stamp folder_stamp(const folder_file *file) {
    const struct stat *info = &file->info;
    return (peft_file_stamp){info->st_dev, info->st_ino, (uint64_t)info->st_size, (uint64_t)nanoseconds(info->st_ctim)};
}

/* A network file system may answer stat() from its cache, but asks the server when a file is opened. */
peft_file_stamp folder_stamp_now(const peft_request *request, const char *name) {
    folder_file file;
    status error = folder_open(&file, request, name);
    peft_file_stamp stamp = error ? (peft_file_stamp){.size = error->code != STATUS_NOT_FOUND} : folder_stamp(&file);
    status_free(error);
    folder_close(&file);
    return stamp;
}

status folder_read_unchecked(strbuf *out, const folder_file *file, size_t max_bytes) {
    size_t size = (size_t)file->info.st_size;
    if (size > max_bytes) {
        return status_fail(STATUS_LIMIT, "%s is larger than the limit of %zu bytes", file->path, max_bytes);
    }
    *out = (strbuf){mem_alloc(size + 1, 1), 0, size + 1};
    while (out->len < size) {
        ssize_t bytes = pread(file->descriptor, out->ptr + out->len, size - out->len, (off_t)out->len);
        if (bytes <= 0) {
            return bytes ? status_errno("cannot read %s", file->path)
                         : status_fail(STATUS_IO, "%s ends before its size", file->path);
        }
        out->len += (size_t)bytes;
    }
    if (str_starts_with(strbuf_view(out), STR(UTF8_BYTE_ORDER_MARK))) {
        strbuf_consume(out, STR(UTF8_BYTE_ORDER_MARK).len);
    }
    return STATUS_OK;
}

status folder_hash(uint8_t out[PACKED_HASH_BYTES], const folder_file *file, const peft_request *request) {
    crypto_generichash_state state;
    crypto_generichash_init(&state, NULL, 0, PACKED_HASH_BYTES);
    unsigned char chunk[1 << 16];
    for (off_t done = 0; done < file->info.st_size;) {
        TRY(peft_go_on(request));
        ssize_t bytes = pread(file->descriptor, chunk, sizeof chunk, done);
        if (bytes <= 0) {
            return bytes ? status_errno("cannot read %s", file->path)
                         : status_fail(STATUS_IO, "%s ends before its size", file->path);
        }
        crypto_generichash_update(&state, chunk, (size_t)bytes);
        done += bytes;
    }
    crypto_generichash_final(&state, out, PACKED_HASH_BYTES);
    return STATUS_OK;
}
