/* The open generations, each with its tokens so far, so that new ranks can go on where the old ones fell. It also finds
 * the one that makes them fall. Pure: no I/O or clock, and one thread at a time. A zeroed ledger is empty.
 *
 * Blame follows progress, since nothing else tells a crash that a request causes from one that it only suffers. A
 * generation that gets LEDGER_PROOF_TOKENS further is cleared. One that is caught uncleared in LEDGER_SUSPECT_FAULTS in
 * a row is a suspect, and from then on runs in a smaller company of uncleared ones after each fault. So the guilty one
 * is soon on trial, in a company of one, while a long queue that was caught by chance loses only a few rounds of
 * clearing. If the ranks fall during a trial, the accused runs first and alone on the next ones.
 *
 * Those that are held back go to the leader by turns among keys, and among a key's requests. Its scheduler can be fair
 * only to what it has been given. */
#pragma once

#include <sys/queue.h>

#include "lib/base/map.h"
#include "proto/generation.h"

enum {
    LEDGER_PROOF_TOKENS = 4, /* the first comes from the prompt's rows, and the rest from decoding */
    LEDGER_SUSPECT_FAULTS = 2,
    LEDGER_COMPANY_DIVISOR = 8, /* halving would cost everyone a restart for each bit of the queue's length */
    LEDGER_GUILTY_FAULTS = 3,   /* on trial or alone, and the last of them alone */
};

/* The fields are private. */
typedef struct {
    map by_id;
    TAILQ_HEAD(, ledger_entry) entries; /* those that the leader has, then those that are held back */
    struct ledger_entry *first_held;
    size_t submitted, uncleared; /* the second counts among the first */
    size_t company;              /* the smallest of any uncleared suspect, or 0 if there is none */
    size_t strictest;            /* how many of them have that company */
    bool progressed, had_requests;
    bool needs_order; /* the held ones have changed since they were put in their turns */
} ledger;

typedef struct {
    bool progressed;   /* these ranks cleared or finished some generation */
    bool had_requests; /* they were given any, even one that has been cancelled since */
    bool convicted;    /* one was found guilty, and is forgotten */
    uint64_t culprit;  /* its id */
} ledger_verdict;

/* Keeps a copy, and holds it back until ledger_next gives it. */
void ledger_add(ledger *self, const generation *request);
/* Forgets a generation, if it is open. Returns whether the leader has it. */
bool ledger_remove(ledger *self, uint64_t id);
/* The next one for the leader, valid until the ledger changes, or NULL if none may go yet. */
const generation *ledger_next(ledger *self);
/* Takes note of the leader's events, and makes them those of an undisturbed run: it drops what was reported before a
 * fault or is no longer wanted, and keeps `cached_tokens` as it was. */
void ledger_record(ledger *self, generation_event_vec *events);
/* The ranks are gone, and every generation is held back again. `blames` is false if none can have been the cause. */
ledger_verdict ledger_rewind(ledger *self, bool blames);

size_t ledger_open(const ledger *self);
size_t ledger_held(const ledger *self);
/* Leaves it empty. */
void ledger_clear(ledger *self);
