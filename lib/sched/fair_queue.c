#include "lib/sched/fair_queue.h"

#include "lib/sched/pacing.h"

/* With less in use, what a request holds harms nobody, and must not put it behind others' long prompts. */
enum { CROWDED_BANDS = 6 };

void fair_queue_init(fair_queue *self, const plan_limits *limits, paged_cache *cache) {
    *self = (fair_queue){.limits = limits, .cache = cache};
    TAILQ_INIT(&self->tenants);
}

void fair_queue_free(fair_queue *self) {
    map_free(&self->tenants_by_id);
    map_free(&self->requests_by_id);
}

int64_t fair_share(const fair_queue *self, holding held) {
    return FAIR_BANDS *
           MAX_OF((int64_t)held.slots * self->limits->kv_blocks, (int64_t)held.blocks * self->limits->max_sequences);
}

int64_t fair_band(const fair_queue *self) {
    return (int64_t)self->limits->kv_blocks * self->limits->max_sequences;
}

static fair_tenant *find_tenant(fair_queue *self, uint64_t id) {
    fair_tenant *tenant = map_get(&self->tenants_by_id, MAP_KEY(id));
    if (!tenant) {
        tenant = mem_alloc(1, sizeof *tenant);
        tenant->id = id;
        TAILQ_INIT(&tenant->running);
        TAILQ_INIT(&tenant->prefilling);
        TAILQ_INSERT_TAIL(&self->tenants, tenant, link);
        map_put(&self->tenants_by_id, MAP_KEY(id), tenant);
    }
    return tenant;
}

void fair_queue_join(fair_queue *self, sequence *item) {
    fair_request_id id = {item->request.tenant, item->request.request_id, item->request.priority};
    fair_request *request = map_get(&self->requests_by_id, MAP_KEY(id));
    if (!request) {
        request = mem_alloc(1, sizeof *request);
        *request = (fair_request){.id = id, .tenant = find_tenant(self, id.tenant), .ticket = self->tickets++};
        request->turns[BY_SIZE].owner = request->turns[BY_AGE].owner = request;
        TAILQ_INIT(&request->listed);
        map_put(&self->requests_by_id, MAP_KEY(id), request);
    }
    request->arrivals++;
    request->sequences++;
    request->tenant->sequences++;
    item->fair.request = request;
}

void fair_queue_leave(fair_queue *self, sequence *item) {
    fair_request *request = item->fair.request;
    fair_tenant *tenant = request->tenant;
    if (--request->sequences == 0) {
        map_remove(&self->requests_by_id, MAP_KEY(request->id));
        free(request);
    }
    if (--tenant->sequences == 0) {
        map_remove(&self->tenants_by_id, MAP_KEY(tenant->id));
        TAILQ_REMOVE(&self->tenants, tenant, link);
        VEC_FREE(&tenant->requests[BY_SIZE]);
        VEC_FREE(&tenant->requests[BY_AGE]);
        free(tenant);
    }
}

/* A request's size counts the prompts that it has had, so that one with many does not stay the shortest for ever. Each
 * further sequence counts too, because it will take a slot. */
static int64_t size_with(const fair_queue *self, const sequence *item) {
    const fair_request *request = item->fair.request;
    int64_t slot_cost = DIVIDE_UP(self->limits->max_rows, FAIR_BANDS);
    return request->spent + item->fair.cost + (request->arrivals - 1) * slot_cost;
}

static heap_key key_of(const fair_request *request, turn_order order, int64_t band, int64_t size) {
    return (heap_key){{request->id.priority, band, order == BY_SIZE ? size : 0, request->ticket}};
}

/* A request stands in its tenant's heaps for its first listed sequence. */
static void place_request(fair_queue *self, fair_request *request) {
    const sequence *head = TAILQ_FIRST(&request->listed);
    heap *heaps = request->tenant->requests;
    if (!head) {
        heap_remove(&heaps[BY_SIZE], &request->turns[BY_SIZE]);
        heap_remove(&heaps[BY_AGE], &request->turns[BY_AGE]);
        return;
    }
    /* After a step's worth of prompts a request goes to the back. But the other choices of a prompt follow the first
     * while its pages are held, or each would compute it again. */
    bool follows = head->fair.nearly_cached;
    if (request->round_cost >= self->limits->max_rows && !follows && !head->began) {
        request->ticket = self->tickets++;
        request->round_cost = 0;
    }
    holding held = {request->held.slots, follows ? 0 : request->held.blocks};
    int64_t band = self->crowded ? fair_share(self, held) / fair_band(self) : 0;
    /* A stream that was preempted, and a choice whose prompt is at hand, go on before anything new begins. */
    int64_t size = head->began || (follows && request->running_count > 0) ? 0 : size_with(self, head);
    for (turn_order order = 0; order < TURN_ORDERS; order++) {
        heap_put(&heaps[order], &request->turns[order], key_of(request, order, band, size));
    }
}

cache_hit fair_queue_price(fair_queue *self, sequence *item) {
    cache_hit hit = cache_match(self->cache, item);
    int32_t rows = sequence_ready_rows(item) - hit.rows;
    item->fair.cost = pacing_cost(self->limits, hit.rows, rows);
    item->fair.nearly_cached = hit.rows > 0 && rows <= (1 + self->cache->has_states) * PLAN_PAGE_TOKENS;
    item->fair.need = hit.need;
    place_request(self, item->fair.request);
    return hit;
}

/* Newcomers go to the tail and the preempted near the head, so the walk is short. */
static void insert_by_arrival(sequence_list *list, sequence *item) {
    const sequence *last = TAILQ_LAST(list, sequence_list);
    if (!last || last->arrival < item->arrival) {
        TAILQ_INSERT_TAIL(list, item, fair.link);
        return;
    }
    sequence *next = TAILQ_FIRST(list);
    while (next->arrival < item->arrival) {
        next = TAILQ_NEXT(next, fair.link);
    }
    TAILQ_INSERT_BEFORE(next, item, fair.link);
}

void fair_queue_list(fair_queue *self, sequence *item, bool listed) {
    if (item->fair.listed == listed) {
        return;
    }
    fair_request *request = item->fair.request;
    fair_tenant *tenant = request->tenant;
    const sequence *old_head = TAILQ_FIRST(&request->listed);
    item->fair.listed = listed;
    if (listed) {
        tenant->waiting_since = tenant->wanted.slots > 0 ? tenant->waiting_since : self->step;
        insert_by_arrival(&request->listed, item);
    } else {
        TAILQ_REMOVE(&request->listed, item, fair.link);
    }
    int32_t sign = listed ? 1 : -1;
    tenant->wanted = holding_add(tenant->wanted, (holding){sign, sign * cache_unshared_need(self->cache, item)});
    sequence *head = TAILQ_FIRST(&request->listed);
    if (head && head != old_head) {
        fair_queue_price(self, head);
    } else {
        place_request(self, request);
    }
}

void fair_queue_hold(fair_queue *self, sequence *item, holding change) {
    fair_request *request = item->fair.request;
    item->fair.held = holding_add(item->fair.held, change);
    request->held = holding_add(request->held, change);
    request->tenant->held = holding_add(request->tenant->held, change);
    place_request(self, request);
}

void fair_queue_start(fair_queue *self, sequence *item) {
    fair_request *request = item->fair.request;
    fair_tenant *tenant = request->tenant;
    for (turn_order order = 0; order < TURN_ORDERS; order++) {
        item->fair.turns[order] = key_of(request, order, 0, size_with(self, item));
    }
    request->spent += item->fair.cost;
    request->round_cost += item->fair.cost;
    fair_queue_list(self, item, false);
    request->running_count++;
    tenant->running_count++;
    tenant->waiting_since = self->step;
    item->fair.prefills = true;
    TAILQ_INSERT_TAIL(&tenant->running, item, fair.link);
    TAILQ_INSERT_TAIL(&tenant->prefilling, item, fair.prefill_link);
}

static void end_prefill(sequence *item) {
    if (item->fair.prefills) {
        TAILQ_REMOVE(&item->fair.request->tenant->prefilling, item, fair.prefill_link);
        item->fair.prefills = false;
    }
}

/* The tenant's count falls by exactly the blocks that came free, whatever the sequence was counted for. */
static void give_up(fair_queue *self, sequence *item, holding counted, int32_t freed_blocks) {
    item->fair.request->tenant->held.blocks += counted.blocks - freed_blocks;
    fair_queue_hold(self, item, holding_negate(counted));
}

void fair_queue_stop(fair_queue *self, sequence *item, int32_t freed_blocks) {
    fair_request *request = item->fair.request;
    fair_tenant *tenant = request->tenant;
    end_prefill(item);
    TAILQ_REMOVE(&tenant->running, item, fair.link);
    request->running_count--;
    tenant->running_count--;
    give_up(self, item, item->fair.held, freed_blocks);
}

/* A shared page counts for the sequence that brought it in, and is freed by whichever leaves it last. So a sequence's
 * count is kept between nothing and what it still holds. */
void fair_queue_shrink(fair_queue *self, sequence *item, int32_t freed_blocks) {
    int32_t counted = item->fair.held.blocks;
    int32_t left = MIN_OF(MAX_OF(counted - freed_blocks, 0), item->kv.blocks);
    if (freed_blocks > 0 || left < counted) {
        give_up(self, item, (holding){0, counted - left}, freed_blocks);
    }
}

void fair_queue_begin_step(fair_queue *self, uint64_t step) {
    self->step = step;
    holding held = {0};
    fair_tenant *tenant;
    TAILQ_FOREACH (tenant, &self->tenants, link) {
        tenant->kept_slots = 0;
        tenant->closed = tenant->gave_way = false;
        held = holding_add(held, tenant->held);
    }
    if (self->crowded == (fair_share(self, held) >= CROWDED_BANDS * fair_band(self))) {
        return;
    }
    self->crowded = !self->crowded;
    TAILQ_FOREACH (tenant, &self->tenants, link) {
        const sequence *item;
        TAILQ_FOREACH (item, &tenant->running, fair.link) {
            place_request(self, item->fair.request);
        }
    }
}

sequence *fair_tenant_first(const fair_tenant *tenant, turn_order order) {
    const heap_node *first = heap_first(&tenant->requests[order]);
    return first ? TAILQ_FIRST(&((const fair_request *)first->owner)->listed) : NULL;
}

/* Short prompts may get one step's worth ahead, so that a burst of them passes together. */
static turn_order due_order(const fair_queue *self, const fair_tenant *tenant) {
    return tenant->passed < pacing_usual_budget(self->limits) ? BY_SIZE : BY_AGE;
}

sequence *fair_queue_head(const fair_queue *self, const fair_tenant *tenant) {
    return fair_tenant_first(tenant, due_order(self, tenant));
}

/* Of its prefilling and listed sequences. In a tie, one that has begun goes on. */
static sequence *first_prompt(const fair_tenant *tenant, turn_order order) {
    sequence *best = NULL, *item;
    TAILQ_FOREACH (item, &tenant->prefilling, fair.prefill_link) {
        if (!item->sits_out && (!best || heap_key_less(&item->fair.turns[order], &best->fair.turns[order]))) {
            best = item;
        }
    }
    const heap_node *listed = tenant->closed ? NULL : heap_first(&tenant->requests[order]);
    bool listed_first = listed && (!best || heap_key_less(&listed->key, &best->fair.turns[order]));
    return listed_first ? fair_tenant_first(tenant, order) : best;
}

static inline bool competes(const fair_tenant *tenant) {
    const sequence *item;
    TAILQ_FOREACH (item, &tenant->prefilling, fair.prefill_link) {
        if (!item->sits_out) {
            return true;
        }
    }
    return tenant->wanted.slots > 0 && !tenant->closed;
}

/* As in weighted fair queueing, the tenant goes first that will be least far ahead after its turn. */
fair_turn fair_queue_next(const fair_queue *self, int64_t budget) {
    const fair_tenant *tenant, *chosen = NULL;
    fair_turn turn = {0};
    int64_t least_lead = INT64_MAX;
    TAILQ_FOREACH (tenant, &self->tenants, link) {
        sequence *item = competes(tenant) ? first_prompt(tenant, due_order(self, tenant)) : NULL;
        if (item && tenant->lead + MIN_OF(item->fair.cost, budget) < least_lead) {
            least_lead = tenant->lead + MIN_OF(item->fair.cost, budget);
            chosen = tenant;
            turn.item = item;
        }
    }
    if (chosen && first_prompt(chosen, BY_SIZE) != first_prompt(chosen, BY_AGE)) {
        turn.passes = due_order(self, chosen) == BY_SIZE ? 1 : -1;
    }
    return turn;
}

/* Leads are kept relative to their mean, at which a newcomer starts. So being idle earns a tenant no credit, and using
 * an idle model costs it none. */
static void charge_tenant(fair_queue *self, fair_tenant *charged, int64_t cost) {
    charged->lead += cost;
    int64_t sum = 0, count = 0;
    fair_tenant *tenant;
    TAILQ_FOREACH (tenant, &self->tenants, link) {
        sum += competes(tenant) ? tenant->lead : 0;
        count += competes(tenant);
    }
    TAILQ_FOREACH (tenant, &self->tenants, link) {
        tenant->lead -= competes(tenant) ? sum / MAX_OF(count, 1) : 0;
    }
}

void fair_queue_charge(fair_queue *self, fair_turn turn, int64_t cost, bool ends) {
    sequence *item = turn.item;
    fair_tenant *tenant = item->fair.request->tenant;
    charge_tenant(self, tenant, cost);
    /* While the oldest waits for room, the turn must stay with it. The floor stands for the slot that a prompt takes.
     */
    if (!tenant->closed) {
        tenant->passed = turn.passes ? tenant->passed + turn.passes * MAX_OF(cost, PLAN_PAGE_TOKENS) : 0;
    }
    item->fair.cost = MAX_OF(item->fair.cost - cost, 1);
    item->fair.turns[BY_SIZE].parts[2] -= cost;
    if (ends) {
        end_prefill(item);
    }
}
