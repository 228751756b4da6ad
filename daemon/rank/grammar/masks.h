/* The leader's grammars: this gives the scheduler a mask for each next token of the generations that have one, or
 * that have allowed tokens or bad words. It also walks along their drafts, and gives a mask for the token after each.
 *
 * Work that is cached, or takes only a moment, is done on the loop's thread. Reading the vocabulary, compiling and
 * any longer work go to libuv's pool, and only the generations of that grammar wait for it. Compiled grammars are
 * kept by their source and cache salt, since the time of a hit would otherwise tell one key what another has sent.
 * The leader owns the object, and only the loop's thread may call these. */
#pragma once

#include <uv.h>

#include "lib/sched/scheduler.h"

typedef struct grammar_masks grammar_masks;

typedef struct {
    scheduler *schedule;
    generation_event_vec *events; /* gains the end of a generation that no token can follow */
    int32_t vocab_size;
    void *context;
    void (*progressed)(void *context); /* the pool has finished something, so grammar_masks_run has more to do */
} grammar_masks_options;

/* What the options point to lasts until grammar_masks_close. */
__attribute__((returns_nonnull)) grammar_masks *grammar_masks_create(uv_loop_t *loop,
                                                                     const grammar_masks_options *options);
/* It is freed once the pool has finished with it. */
void grammar_masks_close(grammar_masks *self);

/* These three ignore a generation that is not masked. The first comes before the scheduler takes the request, and
 * returns whether it added one. */
bool grammar_masks_add(grammar_masks *self, const generation *request);
void grammar_masks_note_event(grammar_masks *self, const generation_event *event);
void grammar_masks_drop(grammar_masks *self, uint64_t id);
/* After any of those, and before planning. */
void grammar_masks_run(grammar_masks *self);
