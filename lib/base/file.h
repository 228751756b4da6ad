/* Small files, read whole. */
#pragma once

#include "lib/base/str.h"

/* What a clone without Git LFS holds in place of a large file, and what to say after its path. */
#define GIT_LFS_POINTER_START "version https://git-lfs"
#define GIT_LFS_POINTER_ADVICE "is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"

/* Appends a text file to `out`, without a UTF-8 byte order mark. A missing file is STATUS_NOT_FOUND, one over
 * `max_bytes` STATUS_LIMIT, and one that is not UTF-8 STATUS_INVALID. Every error names the path. */
MUST_USE status file_read_text(strbuf *out, const char *path, size_t max_bytes);
/* The same from a descriptor, which stays open. `path` is for the errors. */
MUST_USE status file_read_descriptor(strbuf *out, int descriptor, const char *path, size_t max_bytes);
