/* Small files, read whole. */
#pragma once

#include "lib/base/str.h"

/* Appends a text file to `out`, without a UTF-8 byte order mark. A missing file is STATUS_NOT_FOUND, one over
 * `max_bytes` STATUS_LIMIT, and one that is not UTF-8 STATUS_INVALID. Every error names the path. */
MUST_USE status file_read_text(strbuf *out, const char *path, size_t max_bytes);
