/* The front's copy of one replica's open generations, with their tokens so far, so that other ranks can go on where its
 * own failed. It also finds a generation that makes the ranks fail. The dispatcher owns it. Pure: no I/O or clock, and
 * one thread at a time. A zeroed one is empty.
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

/* One generation, which may pass from one replica's set to another's. Only this module writes its fields, but for the
 * first two and the adapter of its request. */
typedef struct open_generation {
    struct routed_request *owner;
    uint64_t prompt_hash;
    TAILQ_ENTRY(open_generation) link;
    uint64_t id; /* the caller's. `request` has the leader's, which differs each time that the generation is put */
    generation request;
    int32_t scores;          /* of its prompt, that were passed on */
    int32_t cached_tokens;   /* as in its first event, and -1 before it */
    int32_t faults;          /* that it was caught in since it was last cleared */
    int32_t isolated_faults; /* those of them in isolation or alone */
    bool fell_cleared;       /* before those, it was caught in one more while it still counted as cleared */
    size_t running_limit;    /* of a suspect: the most uncleared ones that may run, itself included. Else 0 */
    /* With the present ranks. */
    bool submitted;
    int32_t scores_heard, tokens_heard;
} open_generation;

typedef TAILQ_HEAD(open_generation_list, open_generation) open_generation_list;

/* Only this module writes the fields. */
typedef struct {
    map by_id;
    open_generation_list entries; /* those that the leader has, then those that are held back */
    open_generation *first_held;
    size_t submitted, uncleared; /* how many the leader has, and how many of those are not cleared */
    size_t blamed, confined;     /* how many have any `faults`, and how many open_generation_is_confined */
    size_t running_limit;        /* the smallest of any uncleared suspect, or 0 if there is none */
    size_t strictest;            /* how many suspects have that limit */
    bool progressed, had_requests;
    bool needs_order; /* the held ones have changed since they were put in their turns */
} open_generations;

typedef struct {
    bool progressed;   /* these ranks cleared or finished some generation */
    bool had_requests; /* they were given any, even one that has been cancelled since */
    bool has_culprit;  /* one generation caused the faults, and the caller is to remove it */
    uint64_t culprit;  /* its id */
} fault_verdict;

/* A copy of `request`, whose id is below 2^48. It is in no set. */
open_generation *open_generation_new(const generation *request);
void open_generation_free(open_generation *item);

static inline bool open_generation_is_cleared(const open_generation *item) {
    return item->tokens_heard >= BLAME_CLEARING_TOKENS;
}

/* Ranks have fallen under it twice in a row, so it must not be given the chance to bring down another replica. */
static inline bool open_generation_is_confined(const open_generation *item) {
    return item->faults + item->fell_cleared >= BLAME_SUSPECT_FAULTS;
}

/* Takes it over, and holds it back until open_generations_next gives it. */
void open_generations_put(open_generations *self, open_generation *item);
/* NULL if there is none with the caller's `id`. */
open_generation *open_generations_find(const open_generations *self, uint64_t id);
/* Gives it back to the caller, with its tokens and its blame. If it was `submitted`, the caller cancels it first. */
void open_generations_take(open_generations *self, open_generation *item);
/* The next one for the leader, valid until any other call, or NULL if none may go yet. */
const generation *open_generations_next(open_generations *self);
/* Takes note of one of the leader's events, and makes it that of an undisturbed run, with the caller's id and
 * `cached_tokens` as it was. Returns its generation, which the caller takes if it has finished, or NULL if the event
 * was reported before a fault or is no longer wanted. */
open_generation *open_generations_record(open_generations *self, generation_event *event);
/* The ranks are gone, and every generation is held back again. `blames` is false if none can have been the cause. */
fault_verdict open_generations_rewind(open_generations *self, bool blames);

size_t open_generations_count(const open_generations *self);
size_t open_generations_held(const open_generations *self);
/* Frees its generations, and leaves it empty. */
void open_generations_clear(open_generations *self);
