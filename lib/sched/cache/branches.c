#include "lib/sched/cache/branches.h"

#include <string.h>

#include "lib/base/mem.h"

void branch_log_init(branch_log *self, size_t capacity) {
    *self = (branch_log){
        .notes = mem_alloc(capacity, sizeof *self->notes),
        .buckets = mem_alloc(capacity, sizeof *self->buckets),
        .capacity = capacity,
    };
}

void branch_log_free(branch_log *self) {
    free(self->notes);
    free(self->buckets);
}

static uint64_t fingerprint_of(const content_hash *key) {
    uint64_t bits;
    memcpy(&bits, key->bytes, sizeof bits);
    return bits;
}

branch_note *branch_log_find(const branch_log *self, const content_hash *key) {
    uint64_t fingerprint = fingerprint_of(key);
    branch_note *note;
    LIST_FOREACH (note, &self->buckets[fingerprint % self->capacity], in_bucket) {
        if (note->fingerprint == fingerprint) {
            return note;
        }
    }
    return NULL;
}

branch_note *branch_log_note(branch_log *self, const content_hash *key) {
    branch_note *note = branch_log_find(self, key);
    if (note) {
        return note;
    }
    note = &self->notes[self->added % self->capacity];
    if (self->added++ >= self->capacity) {
        LIST_REMOVE(note, in_bucket);
    }
    *note = (branch_note){.fingerprint = fingerprint_of(key)};
    struct branch_bucket *bucket = &self->buckets[note->fingerprint % self->capacity];
    LIST_INSERT_HEAD(bucket, note, in_bucket);
    return note;
}
