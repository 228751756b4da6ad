/* The front's copy of every open generation, with its tokens so far, so that new ranks can go on where the old ones
 * failed. It also finds a generation that makes the ranks fail. The world owns it. Pure: no I/O or clock, and one
 * thread at a time. A zeroed one is empty.
 *
 * Only progress tells a crash that a request causes from one that it suffers. So a generation is cleared once it has
 * got BLAME_CLEARING_TOKENS further on the present ranks. One that is running uncleared in BLAME_SUSPECT_FAULTS
 * faults in a row is a suspect, and gets a running limit: the most uncleared generations that may run while it does.
 * The limit shrinks with each fault, so the culprit soon runs in isolation, with a limit of one, while a long queue
 * that was hit by chance loses only a few rounds. If the ranks fail while a suspect is isolated, it runs first and
 * alone on the next ones.
 *
 * The leader's scheduler can be fair only among the generations that it has been given. So those that are held back
 * here go to it by turns among keys, and among a key's requests. */
#pragma once

#include <sys/queue.h>

#include "lib/base/map.h"
#include "proto/generation.h"

enum {
    BLAME_CLEARING_TOKENS = 4, /* the first comes from the prompt's rows, and the rest from decoding */
    BLAME_SUSPECT_FAULTS = 2,
    BLAME_LIMIT_DIVISOR = 8,  /* with 2, finding the culprit would take a restart for each bit of the queue's length */
    BLAME_CULPRIT_FAULTS = 3, /* in isolation or alone, and the last of them alone */
};

/* The fields are private. */
typedef struct {
    map by_id;
    TAILQ_HEAD(, open_generation) entries; /* those that the leader has, then those that are held back */
    struct open_generation *first_held;
    size_t submitted, uncleared; /* how many the leader has, and how many of those are not cleared */
    size_t running_limit;        /* the smallest of any uncleared suspect, or 0 if there is none */
    size_t strictest;            /* how many suspects have that limit */
    bool progressed, had_requests;
    bool needs_order; /* the held ones have changed since they were put in their turns */
} open_generations;

typedef struct {
    bool progressed;   /* these ranks cleared or finished some generation */
    bool had_requests; /* they were given any, even one that has been cancelled since */
    bool has_culprit;  /* one generation caused the faults, and has been removed */
    uint64_t culprit;  /* its id */
} fault_verdict;

/* Keeps a copy, and holds it back until open_generations_next gives it. */
void open_generations_add(open_generations *self, const generation *request);
/* Forgets a generation, if it is open. Returns whether the leader has it. */
bool open_generations_remove(open_generations *self, uint64_t id);
/* The next one for the leader, valid until any other call, or NULL if none may go yet. */
const generation *open_generations_next(open_generations *self);
/* Takes note of the leader's events, and makes them those of an undisturbed run: it drops what was reported before a
 * fault or is no longer wanted, and keeps `cached_tokens` as it was. */
void open_generations_record(open_generations *self, generation_event_vec *events);
/* The ranks are gone, and every generation is held back again. `blames` is false if none can have been the cause. */
fault_verdict open_generations_rewind(open_generations *self, bool blames);

size_t open_generations_count(const open_generations *self);
size_t open_generations_held(const open_generations *self);
/* Leaves it empty. */
void open_generations_clear(open_generations *self);
