#include "lib/base/text_folder.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"

static const held_file *find(const text_folder *self, const char *name) {
    for (size_t i = 0; self->held && i < self->count; i++) {
        if (self->held[i].text.ptr && strcmp(self->held[i].name, name) == 0) {
            return &self->held[i];
        }
    }
    return NULL;
}

static status not_found(const text_folder *self, const char *name) {
    return status_fail(STATUS_NOT_FOUND, "%s has no %s", self->path, name);
}

const char *text_folder_path(const text_folder *self, arena *pool, const char *name) {
    const held_file *file = find(self, name);
    return file ? file->path : arena_format(pool, "%s/%s", self->path, name);
}

status text_folder_read(strbuf *out, const text_folder *self, const char *name, size_t max_bytes) {
    if (!self->held) {
        char *path = str_format("%s/%s", self->path, name);
        status error = file_read_text(out, path, max_bytes);
        free(path);
        return error;
    }
    const held_file *file = find(self, name);
    if (!file) {
        return not_found(self, name);
    }
    if (file->text.len > max_bytes) {
        return status_fail(STATUS_LIMIT, "%s is larger than the limit of %zu bytes", file->path, max_bytes);
    }
    strbuf_add(out, file->text);
    return STATUS_OK;
}

status text_folder_parse(const json **out, arena *pool, const text_folder *self, const char *name) {
    if (!self->held) {
        return json_parse_file(out, pool, text_folder_path(self, pool, name));
    }
    const held_file *file = find(self, name);
    *out = NULL;
    return file ? json_parse_file_text(out, pool, file->text, file->path) : not_found(self, name);
}
