/* The small text files of a model's folder, on the disk or already in memory. An adapter's files are read beforehand,
 * so that all are of one version, and are then given to the same loaders as a model's. A folder only borrows, and any
 * thread may read it. */
#pragma once

#include "lib/base/json.h"

typedef struct {
    const char *name; /* within the folder */
    const char *path; /* for messages */
    str text;         /* as file_read_text gives it; its ptr is NULL if there is no such file */
} held_file;

typedef struct {
    const char *path;
    const held_file *held; /* if set, the folder has only these files, and the disk is not touched */
    size_t count;
} text_folder;

/* For messages. It lives at least as long as `pool`. */
const char *text_folder_path(const text_folder *self, arena *pool, const char *name);
/* As file_read_text and json_parse_file. */
MUST_USE status text_folder_read(strbuf *out, const text_folder *self, const char *name, size_t max_bytes);
MUST_USE status text_folder_parse(const json **out, arena *pool, const text_folder *self, const char *name);
