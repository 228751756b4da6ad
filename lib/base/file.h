/* Small files, read whole, and the plumbing to write them. Any thread may call these. */
#pragma once

#include <sys/types.h>

#include "lib/base/str.h"

/* What a clone without Git LFS holds in place of a large file, and what to say after its path. */
#define GIT_LFS_POINTER_START "version https://git-lfs"
#define GIT_LFS_POINTER_ADVICE "is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"

/* Appends a text file to `out`, without a UTF-8 byte order mark. A missing file is STATUS_NOT_FOUND, one over
 * `max_bytes` STATUS_LIMIT, and one that is not UTF-8 STATUS_INVALID. Every error names the path. */
MUST_USE status file_read_text(strbuf *out, const char *path, size_t max_bytes);
/* The same from a descriptor, which stays open. `path` is for the errors. */
MUST_USE status file_read_descriptor(strbuf *out, int descriptor, const char *path, size_t max_bytes);

/* Makes each folder that a slash in `path` ends. False, with errno set, if one is missing and cannot be made. */
bool file_create_parents(const char *path, mode_t mode);
/* Writes from `*written` to the end, and moves that along. It waits for a full pipe. Returns 0 or an errno. */
int file_write_all(int descriptor, str bytes, size_t *written);
/* Raises the process's limit on open files as far as it may, and returns the limit. */
size_t file_raise_open_limit(void);
/* The last name in a path, without any slashes after it. It points into `path`. */
str file_name_of(str path);
/* From the root, without "." or doubled or final slashes. Links and ".." stay as they are. The caller frees it. */
char *file_absolute_path(const char *path);
