/* Whose prompt runs next. Sequences belong to requests, and requests to tenants, which are the clients' keys.
 *
 * Tenants get equal parts of the prefill, by its cost (pacing.h). Within a tenant, the lowest `priority` goes first,
 * and then, if slots or KV are getting short, a request that holds fewer eighths of them. Among equals, half of the
 * prefill goes to the shortest request, so that a short prompt passes a long one, and half to the oldest, so that a
 * long one cannot starve.
 *
 * It also counts what each party holds; shares.h decides what follows. No call takes more than logarithmic time in
 * the number of sequences that wait. The scheduler owns it, on its one thread. */
#pragma once

#include "lib/base/map.h"
#include "lib/sched/cache/cache.h"

/* Requests of one tenant whose shares lie in the same eighth of the whole count as equals. */
enum { FAIR_BANDS = 8 };

typedef struct fair_tenant {
    TAILQ_ENTRY(fair_tenant) link;
    uint64_t id;
    int32_t sequences, running_count;
    holding held;                      /* by those that run or have a claim; exact, since tenants share no pages */
    holding wanted;                    /* by those that are listed, if none of them shared a page */
    heap requests[TURN_ORDERS];        /* those with a listed sequence */
    sequence_list running, prefilling; /* the second are those of the first whose prompt is not all planned */
    int64_t lead;                      /* its prefill beyond the average of the tenants that compete for it */
    int64_t passed;                    /* the prefill of its shortest requests, less that of its oldest */
    uint64_t waiting_since;            /* the step in which it last got a slot, or began to want one */
    /* In the step being planned. */
    int32_t kept_slots; /* for its sequences that wait for a promised page */
    bool closed;        /* it gets no more slots */
    bool gave_way;      /* and that was for another tenant's sake */
} fair_tenant;

typedef struct {
    uint64_t tenant, request;
    int64_t priority;
} fair_request_id;

typedef struct fair_request {
    fair_request_id id;
    fair_tenant *tenant;
    int32_t sequences, arrivals, running_count;
    holding held;         /* a shared page counts for the sequence that brought it in */
    sequence_list listed; /* those that could start, in order of arrival */
    heap_node turns[TURN_ORDERS];
    int64_t spent;              /* the cost of the prompts that it has started */
    int64_t ticket, round_cost; /* its place by age, and what it has started since it took that place */
} fair_request;

typedef struct {
    const plan_limits *limits;
    paged_cache *cache;
    map tenants_by_id, requests_by_id;
    TAILQ_HEAD(, fair_tenant) tenants;
    int64_t tickets;
    uint64_t step;
    bool crowded; /* three quarters of the slots or blocks are held */
} fair_queue;

/* Whose turn it is. */
typedef struct {
    sequence *item; /* listed, or prefilling and not sitting out; NULL if there is none */
    int passes;     /* 1 if it passes an older one, -1 if it holds up a shorter one, and otherwise 0 */
} fair_turn;

void fair_queue_init(fair_queue *self, const plan_limits *limits, paged_cache *cache);
/* Once every sequence has left. */
void fair_queue_free(fair_queue *self);

/* A sequence joins when it arrives, and leaves just before it is destroyed. */
void fair_queue_join(fair_queue *self, sequence *item);
void fair_queue_leave(fair_queue *self, sequence *item);
/* A sequence is listed while it lacks nothing but its turn and room. Listing it twice changes nothing. */
void fair_queue_list(fair_queue *self, sequence *item, bool listed);
/* Looks up a sequence that holds nothing in the prefix cache, and updates its `cost` and `need`. */
cache_hit fair_queue_price(fair_queue *self, sequence *item);

/* Adds to what the sequence holds. Negative amounts take away. */
void fair_queue_hold(fair_queue *self, sequence *item, holding change);
/* For one that has just got its slot and blocks, and is listed or had a claim. */
void fair_queue_start(fair_queue *self, sequence *item);
/* For one that runs no longer. It holds nothing from now on, although only `freed_blocks` come free. */
void fair_queue_stop(fair_queue *self, sequence *item, int32_t freed_blocks);
/* For a running one whose windows have moved on, so that `freed_blocks` came free. */
void fair_queue_shrink(fair_queue *self, sequence *item, int32_t freed_blocks);

void fair_queue_begin_step(fair_queue *self, uint64_t step);
/* `budget` is the most that one turn can spend. */
fair_turn fair_queue_next(const fair_queue *self, int64_t budget);
/* Counts a chunk of the turn's sequence. `ends` if that was the end of its prompt. */
void fair_queue_charge(fair_queue *self, fair_turn turn, int64_t cost, bool ends);

/* The tenant's listed sequence that comes first in one order, or in the order whose turn it is. NULL without any. */
sequence *fair_tenant_first(const fair_tenant *tenant, turn_order order);
sequence *fair_queue_head(const fair_queue *self, const fair_tenant *tenant);
/* The larger of its parts of the slots and of the blocks, as in dominant resource fairness. */
int64_t fair_share(const fair_queue *self, holding held);
/* One eighth of the whole, in the same unit. */
int64_t fair_band(const fair_queue *self);
