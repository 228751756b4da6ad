/* Who gets slots and KV blocks when they are short, and who gives them up. A party's share is the larger of its parts
 * of the two, and whoever would hold least comes first. These functions only decide, from the counts in the fair queue;
 * admission.c acts on what they say. The scheduler calls them, on its one thread. */
#pragma once

#include "lib/sched/fair_queue.h"

/* A tenant that has held nothing for so many steps comes first, however much it needs. */
enum { SHARES_PATIENCE_STEPS = 256 };

/* Whose sequences may be preempted: one request's, one tenant's, or with neither, anybody's. */
typedef struct {
    fair_tenant *tenant;
    fair_request *request;
} shares_donor;

/* The tenant that comes first among those with a listed sequence, or NULL. */
fair_tenant *shares_neediest(const fair_queue *queue);
bool shares_is_overdue(const fair_queue *queue, const fair_tenant *tenant);
/* What must stay free for the neediest tenant after a listed sequence has started. Nothing if that is its own. */
holding shares_reserve(const fair_queue *queue, const fair_tenant *neediest, const sequence *item);

/* Another tenant, or another request of its own tenant, that can give up `missing` for a listed sequence and still hold
 * no less. So nothing is ever taken back and forth. The donor's tenant is NULL if there is none. */
shares_donor shares_richer_tenant(const fair_queue *queue, const sequence *item, holding missing);
shares_donor shares_richer_request(const fair_queue *queue, const sequence *item, holding missing);
/* The donor's sequence to preempt: from the richest tenant, its last in priority, its richest request, and the newest.
 * Never the donor's oldest, so that one always gets to its end; NULL if no other is left. */
sequence *shares_victim(const fair_queue *queue, shares_donor donor);
