/* Opens the files of an adapter's folder, which a client may have named and others may be writing to. Any thread may
 * call these. */
#pragma once

#include <sys/stat.h>

#include "lib/lora/peft.h"

typedef struct {
    const char *name;
    char *path; /* for messages */
    int descriptor;
    struct stat info; /* when it was opened */
} folder_file;

/* Opens a regular file, within the request's confinement. A missing file or folder is STATUS_NOT_FOUND. The caller
 * closes `out`, also after an error. */
MUST_USE status folder_open(folder_file *out, const peft_request *request, const char *name);
/* Accepts a zeroed file. */
void folder_close(folder_file *file);

/* Waits until the file is old enough that a save which wrote it would have gone on to the folder's other file, and that
 * another write is sure to change its times. */
void folder_let_settle(const folder_file *file);
/* As of when the file was opened. */
peft_file_stamp folder_stamp(const folder_file *file);
/* Of the file that the name leads to now; zeros if there is none. One that cannot be opened has only a size of 1. */
peft_file_stamp folder_stamp_now(const peft_request *request, const char *name);
/* Fills an empty `out` as file_read_text does, but in one piece and without checking that it is UTF-8. */
MUST_USE status folder_read_unchecked(strbuf *out, const folder_file *file, size_t max_bytes);
MUST_USE status folder_hash(uint8_t out[PACKED_HASH_BYTES], const folder_file *file, const peft_request *request);
