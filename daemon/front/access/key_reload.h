/* Reads the key files again, so that nothing else can block or delay a revocation. Each file is read on a thread of its
 * own, and takes effect whatever becomes of the other files and of the rest of the reload. After that, a key works only
 * if its file lists it, and an empty file lists none. A file with a bad line revokes keys too, but adds none. A file
 * that cannot be read says nothing about its keys, so they stay.
 *
 * The files normally take effect together, or a key that moves from one to another would be revoked for a moment. They
 * wait a quarter of a second at most for that. The caller owns the struct; only the loop's thread may touch it. */
#pragma once

#include <uv.h>

#include "daemon/front/access/access.h"

typedef struct key_reading key_reading;

/* The state of one kind of key file. Readings are numbered as they begin, and the later one wins. */
typedef struct {
    uint64_t begun, ended;         /* the last reading of the file in force that has begun, and that has ended */
    size_t threads;                /* readings under way, superseded ones included */
    bool is_due;                   /* one more is wanted once a thread is free */
    key_reading *candidate;        /* under way, of another file that the config now names */
    key_reading *result;           /* ended, and not yet in force */
    status fault, candidate_fault; /* of the last result and the last candidate */
} key_source;

/* The owner zeroes it and sets the first three fields. */
typedef struct {
    access_rules *rules;
    void *context;
    /* Some keys may have changed, or key_reload_is_busy may have. Never from within a call to this module. */
    void (*changed)(void *context);

    key_source sources[KEY_KINDS];
    bool awaits_config;
    uv_timer_t commit_timer; /* active while results wait for each other */
} key_reload;

void key_reload_init(key_reload *self, uv_loop_t *loop);
/* Leaves the loop, once the readings under way have ended. */
void key_reload_close(key_reload *self);
/* Once the loop has run out. */
void key_reload_free(key_reload *self);

/* Reads the files in force. key_reload_follow is to follow, but is not waited for. */
void key_reload_begin(key_reload *self);
/* Changes over to the files that `next` names, where those are others and can be read. It is NULL if the config could
 * not be read. */
void key_reload_follow(key_reload *self, const config *next);

bool key_reload_is_busy(const key_reload *self);
/* What was wrong with a file when it was last read. The caller owns the copy. */
MUST_USE status key_reload_fault(const key_reload *self);
