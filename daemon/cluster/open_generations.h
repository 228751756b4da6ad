/* The open generations, each with its tokens so far, so that new ranks can go on where the old ones fell. It also finds
 * the one that makes them fall. Pure: no I/O or clock, and one thread at a time. A zeroed ledger is empty.
 *
 * Blame follows progress, since nothing else tells a crash that a request causes from one that it only suffers. A
 * generation that gets BLAME_CLEARING_TOKENS further is cleared. One that is caught uncleared in BLAME_SUSPECT_FAULTS
 * in a row is a suspect, and from then on runs in a smaller company of uncleared ones after each fault. So the guilty
 * one is soon on trial, in a company of one, while a long queue that was caught by chance loses only a few rounds of
 * clearing. If the ranks fall during a trial, the accused runs first and alone on the next ones.
 *
 * Those that are held back go to the leader by turns among keys, and among a key's requests. Its scheduler can be fair
 * only to what it has been given. */
#pragma once

#include <sys/queue.h>

#include "lib/base/map.h"
#include "proto/generation.h"

enum {
    BLAME_CLEARING_TOKENS = 4, /* the first comes from the prompt's rows, and the rest from decoding */
    BLAME_SUSPECT_FAULTS = 2,
    BLAME_LIMIT_DIVISOR = 8, /* halving would cost everyone a restart for each bit of the queue's length */
    BLAME_GUILTY_FAULTS = 3, /* on trial or alone, and the last of them alone */
};

/* The fields are private. */
typedef struct {
    map by_id;
    TAILQ_HEAD(, open_generation) entries; /* those that the leader has, then those that are held back */
    struct open_generation *first_held;
    size_t submitted, uncleared; /* the second counts among the first */
    size_t running_limit;        /* the smallest of any uncleared suspect, or 0 if there is none */
    size_t strictest;            /* how many of them have that company */
    bool progressed, had_requests;
    bool needs_order; /* the held ones have changed since they were put in their turns */
} open_generations;

typedef struct {
    bool progressed;   /* these ranks cleared or finished some generation */
    bool had_requests; /* they were given any, even one that has been cancelled since */
    bool has_culprit;  /* one was found guilty, and is forgotten */
    uint64_t culprit;  /* its id */
} fault_verdict;

/* Keeps a copy, and holds it back until open_generations_next gives it. */
void open_generations_add(open_generations *self, const generation *request);
/* Forgets a generation, if it is open. Returns whether the leader has it. */
bool open_generations_remove(open_generations *self, uint64_t id);
/* The next one for the leader, valid until the ledger changes, or NULL if none may go yet. */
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
