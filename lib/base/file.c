#include "lib/base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

static status too_large(const char *path, size_t max_bytes) {
    return status_fail(STATUS_LIMIT, "%s is larger than the limit of %zu bytes", path, max_bytes);
}

/* A size only serves to refuse a file at once. Otherwise it reads to the end, so that pipes work too. */
static status read_all(strbuf *out, FILE *file, const char *path, size_t max_bytes) {
    struct stat about;
    if (fstat(fileno(file), &about) == 0 && S_ISREG(about.st_mode) && (size_t)about.st_size > max_bytes) {
        return too_large(path, max_bytes);
    }
    char chunk[1 << 14];
    size_t total = 0;
    while (!feof(file)) {
        str text = {chunk, fread(chunk, 1, sizeof chunk, file)};
        if (ferror(file)) {
            return status_errno("cannot read %s", path);
        }
        bool marked = total == 0 && str_starts_with(text, STR(UTF8_BYTE_ORDER_MARK));
        total += text.len;
        if (total > max_bytes) {
            return too_large(path, max_bytes);
        }
        strbuf_add(out, marked ? str_slice(text, STR(UTF8_BYTE_ORDER_MARK).len, text.len) : text);
    }
    return STATUS_OK;
}

static status check_utf8(str text, const char *path) {
    size_t valid = str_valid_utf8(text);
    if (valid == text.len) {
        return STATUS_OK;
    }
    size_t line = 1;
    for (size_t at = 0; at < valid; at++) {
        line += text.ptr[at] == '\n';
    }
    return status_fail(STATUS_INVALID, "%s is not UTF-8 text (byte 0x%02x on line %zu); save it as UTF-8", path,
                       (unsigned char)text.ptr[valid], line);
}

/* Closes `file`, which is NULL if opening it has just failed. */
static status read_text(strbuf *out, FILE *file, const char *path, size_t max_bytes) {
    if (!file) {
        return status_errno("cannot open %s", path);
    }
    size_t start = out->len;
    status error = read_all(out, file, path, max_bytes);
    fclose(file);
    if (!error) {
        error = check_utf8(str_slice(strbuf_view(out), start, out->len), path);
    }
    if (error) {
        strbuf_truncate(out, start);
    }
    return error;
}

status file_read_text(strbuf *out, const char *path, size_t max_bytes) {
    return read_text(out, fopen(path, "rbe"), path, max_bytes);
}

status file_read_descriptor(strbuf *out, int descriptor, const char *path, size_t max_bytes) {
    int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    FILE *file = copy < 0 ? NULL : fdopen(copy, "rb");
    if (copy >= 0 && !file) {
        close(copy);
    }
    return read_text(out, file, path, max_bytes);
}

bool file_create_parents(const char *path, mode_t mode) {
    int failure = 0;
    for (const char *slash = strchr(path + 1, '/'); slash && !failure; slash = strchr(slash + 1, '/')) {
        char *folder = str_copy((str){path, (size_t)(slash - path)});
        failure = access(folder, F_OK) == 0 || mkdir(folder, mode) == 0 || errno == EEXIST ? 0 : errno;
        free(folder);
    }
    errno = failure;
    return !failure;
}

int file_write_all(int descriptor, str bytes, size_t *written) {
    while (*written < bytes.len) {
        ssize_t count = write(descriptor, bytes.ptr + *written, bytes.len - *written);
        if (count >= 0) {
            *written += (size_t)count;
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = descriptor, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return errno;
        }
    }
    return 0;
}

size_t file_raise_open_limit(void) {
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    bool raised = setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max}) == 0;
    return raised ? files.rlim_max : files.rlim_cur;
}

str file_name_of(str path) {
    while (path.len > 1 && str_ends_with(path, STR("/"))) {
        path.len--;
    }
    const char *slash = memrchr(path.ptr, '/', path.len);
    return slash ? str_slice(path, (size_t)(slash + 1 - path.ptr), path.len) : path;
}

char *file_absolute_path(const char *path) {
    char *here = *path == '/' ? NULL : getcwd(NULL, 0);
    char *whole = str_format("%s/%s", here ? here : "", path), *rest = NULL;
    strbuf out = {0};
    for (const char *name = strtok_r(whole, "/", &rest); name; name = strtok_r(NULL, "/", &rest)) {
        if (strcmp(name, ".") != 0) {
            strbuf_printf(&out, "/%s", name);
        }
    }
    free(whole);
    free(here);
    return out.ptr ? out.ptr : str_copy(STR("/"));
}
