/* Where prompts part ways, in a model with a sliding window or a recurrent state.
 *
 * A hit needs the window before it, and a sequence lets go of that as it moves on. Only some of those pages can stay
 * cached for long, and the best are those before a point at which two prompts have already differed, such as the end of
 * a system prompt. Likewise a state can be saved at only a few points. The pages cannot show such a point once they are
 * evicted, so this remembers the keys of recent pages without their KV. It holds a fixed number, and forgets the
 * oldest. It only steers what is kept: no answer depends on it. The cache owns it, on the scheduler's one thread. */
#pragma once

#include <sys/queue.h>

#include "proto/generation.h"

/* One prompt may be just the next turn of a conversation. This many show a prefix that is shared. */
enum { BRANCH_OFTEN = 2 };

typedef struct branch_note {
    LIST_ENTRY(branch_note) in_bucket;
    uint64_t fingerprint;
    int32_t branches; /* how often, up to BRANCH_OFTEN, a prompt has followed an earlier one up to the end of this page,
                         and no further */
} branch_note;

LIST_HEAD(branch_bucket, branch_note);

typedef struct {
    branch_note *notes;            /* [capacity], a ring */
    struct branch_bucket *buckets; /* [capacity] */
    size_t capacity;
    uint64_t added;
} branch_log;

void branch_log_init(branch_log *self, size_t capacity);
/* Also of a zeroed one. */
void branch_log_free(branch_log *self);

/* NULL if the key is not remembered. A note is valid until the next is added. */
branch_note *branch_log_find(const branch_log *self, const content_hash *key);
/* The key's note, which is added if there is none. */
branch_note *branch_log_note(branch_log *self, const content_hash *key);
