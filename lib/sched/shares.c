#include "lib/sched/shares.h"

enum {
    /* A preemption throws work away, so a party that runs must be a quarter behind before it causes one. */
    TOLERANCE_DIVISOR = 4,
    /* A request within one band loses sequences only to a request with fewer than a quarter as many. Otherwise many
     * equal requests would each run one choice at a time, and compute their prompt again for each. */
    MUCH_LARGER = 4,
};

static holding with_sequence(holding held, const sequence *item) {
    return holding_add(held, (holding){1, item->fair.need});
}

bool shares_is_overdue(const fair_queue *queue, const fair_tenant *tenant) {
    return tenant->held.slots == 0 && queue->step - tenant->waiting_since > SHARES_PATIENCE_STEPS;
}

fair_tenant *shares_neediest(const fair_queue *queue) {
    fair_tenant *tenant, *best = NULL;
    heap_key best_key = {{0}};
    TAILQ_FOREACH (tenant, &queue->tenants, link) {
        if (tenant->wanted.slots == 0 || tenant->gave_way) {
            continue;
        }
        int64_t after = fair_share(queue, with_sequence(tenant->held, fair_queue_head(queue, tenant)));
        heap_key key = {{shares_is_overdue(queue, tenant) ? 0 : after, (int64_t)tenant->waiting_since}};
        if (!best || heap_key_less(&key, &best_key)) {
            best = tenant;
            best_key = key;
        }
    }
    return best;
}

/* Enough for the neediest to catch up, if it wants that much, and always for its next sequence. Its prompts may wait
 * for rows a while, and what others took meanwhile would have to be preempted. */
holding shares_reserve(const fair_queue *queue, const fair_tenant *neediest, const sequence *item) {
    const fair_tenant *own = item->fair.request->tenant;
    if (!neediest || neediest == own) {
        return (holding){0};
    }
    holding behind = holding_add(with_sequence(own->held, item), holding_negate(neediest->held));
    return (holding){
        MAX_OF(MIN_OF(behind.slots, neediest->wanted.slots), 1),
        MAX_OF(MIN_OF(behind.blocks, neediest->wanted.blocks), fair_queue_head(queue, neediest)->fair.need),
    };
}

static bool belongs_to(const sequence *item, shares_donor donor) {
    return !donor.request || item->fair.request == donor.request;
}

static const fair_tenant *first_tenant(const fair_queue *queue, shares_donor donor) {
    return donor.tenant ? donor.tenant : TAILQ_FIRST(&queue->tenants);
}

static const fair_tenant *next_tenant(const fair_tenant *tenant, shares_donor donor) {
    return donor.tenant ? NULL : TAILQ_NEXT(tenant, link);
}

static const sequence *oldest_of(const fair_queue *queue, shares_donor donor) {
    const sequence *item, *oldest = NULL;
    for (const fair_tenant *tenant = first_tenant(queue, donor); tenant; tenant = next_tenant(tenant, donor)) {
        TAILQ_FOREACH (item, &tenant->running, fair.link) {
            oldest = belongs_to(item, donor) && (!oldest || item->arrival < oldest->arrival) ? item : oldest;
        }
    }
    return oldest;
}

/* Whether the donor, without `missing`, still has a share of `least`, and all the blocks of the sequence that it keeps.
 */
static bool can_spare(const fair_queue *queue, shares_donor donor, holding missing, int64_t least) {
    holding left = holding_add(donor.request ? donor.request->held : donor.tenant->held, holding_negate(missing));
    if (fair_share(queue, left) < least) {
        return false;
    }
    const sequence *kept = oldest_of(queue, donor);
    return left.blocks >= (donor.request ? kept->fair.held.blocks : kept->kv.blocks);
}

shares_donor shares_richer_tenant(const fair_queue *queue, const sequence *item, holding missing) {
    const fair_tenant *own = item->fair.request->tenant;
    fair_tenant *tenant, *richest = NULL;
    TAILQ_FOREACH (tenant, &queue->tenants, link) {
        if (tenant != own && tenant->running_count > 1 &&
            (!richest || fair_share(queue, tenant->held) > fair_share(queue, richest->held))) {
            richest = tenant;
        }
    }
    shares_donor donor = {richest, NULL};
    int64_t least =
        fair_share(queue, with_sequence(own->held, item)) + fair_share(queue, own->held) / TOLERANCE_DIVISOR;
    return richest && can_spare(queue, donor, missing, least) ? donor : (shares_donor){0};
}

shares_donor shares_richer_request(const fair_queue *queue, const sequence *item, holding missing) {
    const fair_request *own = item->fair.request;
    fair_request *richest = NULL;
    const sequence *running;
    TAILQ_FOREACH (running, &own->tenant->running, fair.link) {
        fair_request *request = running->fair.request;
        if (request->running_count > 1 && request != own && request->id.priority >= own->id.priority &&
            (!richest || fair_share(queue, request->held) > fair_share(queue, richest->held))) {
            richest = request;
        }
    }
    if (!richest || (fair_share(queue, richest->held) <= fair_band(queue) &&
                     richest->running_count <= MUCH_LARGER * own->sequences)) {
        return (shares_donor){0};
    }
    /* The queue takes requests within a band for equals, so they drift that far apart by themselves. */
    int64_t tolerance = MAX_OF(fair_share(queue, own->held) / TOLERANCE_DIVISOR, fair_band(queue));
    int64_t least = fair_share(queue, with_sequence(own->held, item)) + (own->held.slots > 0 ? tolerance : 0);
    shares_donor donor = {own->tenant, richest};
    return can_spare(queue, donor, missing, least) ? donor : (shares_donor){0};
}

sequence *shares_victim(const fair_queue *queue, shares_donor donor) {
    const sequence *kept = oldest_of(queue, donor);
    sequence *item, *victim = NULL;
    heap_key victim_key = {{0}};
    for (const fair_tenant *tenant = first_tenant(queue, donor); tenant; tenant = next_tenant(tenant, donor)) {
        TAILQ_FOREACH (item, &tenant->running, fair.link) {
            const fair_request *request = item->fair.request;
            heap_key key = {{fair_share(queue, tenant->held), request->id.priority,
                             request->running_count > 1 ? fair_share(queue, request->held) : 0,
                             (int64_t)item->arrival}};
            if (item != kept && belongs_to(item, donor) && (!victim || heap_key_less(&victim_key, &key))) {
                victim = item;
                victim_key = key;
            }
        }
    }
    return victim;
}
