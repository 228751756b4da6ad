/* Hashes every byte of a checkpoint's weight files, in the background and on many threads, so that the work hides
 * behind the ranks' start. docs/models.md defines the hash. It guards against accidents, and not against an attacker
 * who can write to the files.
 *
 * One digest is one reading of the files. The caller owns it, and closes the checkpoint only after freeing it. Until
 * then any thread may call any function here. */
#pragma once

#include "lib/checkpoint/checkpoint.h"

typedef struct digest digest;

/* What the file system says of the weight files. If two stamps are equal, nothing was written between them, but for
 * what the kernel does not note: the rest of a write that had begun, and some writes through a shared mapping. */
typedef struct {
    uint64_t value;     /* a hash of each file's size and time of change */
    uint64_t writes;    /* the same by the time of modification, which renaming or deleting a file leaves alone */
    const char *latest; /* the path of the file that changed last, borrowed from the checkpoint */
    bool is_fresh;      /* that was a moment ago, so the writing may not be over */
} file_stamp;

file_stamp digest_stamp_now(const checkpoint *source);

/* `preamble` goes into the content hash before the weights, and is needed only for the call. */
MUST_USE status digest_start(digest **out, const checkpoint *source, str preamble);
/* Cancels what is left to do. Accepts NULL. */
void digest_free(digest *self);

typedef struct {
    file_stamp stamp; /* from before the first byte was read */
    int64_t done_bytes, total_bytes;
    int32_t threads;
    bool is_over;
    double seconds; /* that it took, once it is over */
} digest_progress;

digest_progress digest_poll(digest *self);
/* Blocks until it is over. Fails if a file could not be read, or `cancelled`, which may be NULL, was set. */
MUST_USE status digest_wait(digest *self, const _Atomic bool *cancelled);

/* Both texts live as long as the digest, and may be read once digest_wait has succeeded. The manifest has a line
 * "HASH  NAME" for each file. The content hash has 64 hexadecimal digits; its address may be taken at any time. It
 * leaves out a drafter's own files, which change no answer. */
str digest_manifest(const digest *self);
const char *digest_content_hash(const digest *self);
/* After digest_wait has succeeded: the path of the first file that does not match `manifest`, or NULL. */
const char *digest_difference(const digest *self, str manifest);

/* Blocks until both are over, and fails with the file's path unless `later` has found the bytes that `first` found:
 * as STATUS_INVALID if it has found others. */
MUST_USE status digest_compare(digest *later, digest *first, const _Atomic bool *cancelled);

/* Calls `read`, which reads the checkpoint of `first`, and succeeds only if that has seen the bytes which `first`
 * hashed. The files are hashed again meanwhile. If they were only touched, `read` is called again, so it must be
 * repeatable. */
MUST_USE status digest_guard(digest *first, status (*read)(void *context), void *context,
                             const _Atomic bool *cancelled);
