#include "daemon/cluster/dispatcher.h"

enum {
    /* A leader's queue is also where generations wait for the next step or for their adapter. Only one that lasts this
     * long is worth the cached prefixes that a move loses. */
    BACKLOG_MS = 500,
    RECENT_TOKENS = 1 << 18, /* a replica's count of recent work is halved, with all others, when it gets here */
};

#define EACH_SEAT(seat, self)                                                                                          \
    /* NOLINTNEXTLINE(bugprone-macro-parentheses) */                                                                   \
    for (dispatch_seat *seat = (self)->seats; (seat) != (self)->seats + (self)->seat_count; (seat)++)

static size_t load_of(const dispatch_seat *seat) {
    return open_generations_count(&seat->open);
}

static void send_to(const dispatcher *self, const dispatch_seat *seat, const message *outgoing) {
    self->send(self->context, (int32_t)(seat - self->seats), outgoing);
}

static void submit_held(const dispatcher *self, dispatch_seat *seat) {
    for (const generation *next; seat->is_ready && (next = open_generations_next(&seat->open));) {
        send_to(self, seat, &(message){.type = MESSAGE_SUBMIT, .request = *next});
    }
}

static void submit_all_held(const dispatcher *self) {
    EACH_SEAT (seat, self) {
        submit_held(self, seat);
    }
}

/* What routing is told. */

static size_t tenant_load(const dispatch_seat *seat, uint64_t tenant) {
    const size_t *load = map_get(&seat->tenant_loads, MAP_KEY(tenant));
    return load ? *load : 0;
}

static void count_tenant(dispatch_seat *seat, uint64_t tenant, int change) {
    size_t *load = map_get(&seat->tenant_loads, MAP_KEY(tenant));
    if (!load) {
        load = mem_alloc(1, sizeof *load);
        map_put(&seat->tenant_loads, MAP_KEY(tenant), load);
    }
    *load += change;
    if (*load == 0) {
        free(map_remove(&seat->tenant_loads, MAP_KEY(tenant)));
    }
}

static routing_keys keys_of(const dispatcher *self, const open_generation *item) {
    return self->routes ? routing_keys_of(&item->request, self->secret) : (routing_keys){0};
}

static void count_work(const dispatcher *self, dispatch_seat *seat, uint64_t tokens) {
    seat->recent_tokens += tokens;
    if (seat->recent_tokens >= RECENT_TOKENS) {
        EACH_SEAT (each, self) {
            each->recent_tokens /= 2;
        }
    }
}

/* Taking a seat, and leaving it. */

static void fail(dispatcher *self, uint64_t id, finish_reason reason) {
    VEC_PUSH(&self->endings, (generation_event){.id = id, .kind = EVENT_END, .finish = reason});
}

/* An adapter's bytes may depend on the base weights, as DoRA's norms do. */
static bool fit_adapter(generation *request, const adapter *found, const served_model *model) {
    const adapter_version *version = found ? adapter_version_for(found, model) : NULL;
    if (version) {
        request->adapter = adapter_version_hash(version);
        request->adapter_units = version->content.units;
    }
    return version || !found;
}

static void seat_on(dispatcher *self, dispatch_seat *seat, open_generation *item) {
    routed_request *owner = item->owner;
    if (!fit_adapter(&item->request, owner->adapter, seat->model)) {
        fail(self, item->id, FINISH_WEIGHTS_LOST);
        open_generation_free(item);
        return;
    }
    owner->model = seat->model;
    owner->seated++;
    owner->last_seat = seat;
    owner->last_prompt_hash = item->prompt_hash;
    seat->given++;
    count_tenant(seat, item->request.tenant, 1);
    routing_keys keys = keys_of(self, item);
    count_work(self, seat, prefix_index_add(&seat->index, &keys));
    VEC_FREE(&keys.pages);
    open_generations_put(&seat->open, item);
}

static void unseat(dispatch_seat *seat, open_generation *item) {
    item->owner->seated--;
    count_tenant(seat, item->request.tenant, -1);
    open_generations_take(&seat->open, item);
}

static void tell_to_cancel(const dispatcher *self, const dispatch_seat *seat, const open_generation *item) {
    if (item->submitted) {
        send_to(self, seat, &(message){.type = MESSAGE_CANCEL, .id = item->request.id});
    }
}

static void move(dispatcher *self, dispatch_seat *from, dispatch_seat *to, open_generation *item) {
    tell_to_cancel(self, from, item);
    unseat(from, item);
    seat_on(self, to, item);
}

/* The next turn of a conversation begins with this one's reply, whose pages are cached where it ended. */
static void finish(const dispatcher *self, dispatch_seat *seat, open_generation *item) {
    if (item->tokens_heard > 0) {
        routing_keys keys = keys_of(self, item);
        prefix_index_add(&seat->index, &keys);
        VEC_FREE(&keys.pages);
        count_work(self, seat, (uint64_t)item->tokens_heard);
    }
    unseat(seat, item);
    open_generation_free(item);
}

/* Choosing a seat. */

/* From best to worst. */
typedef enum { FIT_GOOD, FIT_DRAINING, FIT_HUNTING, FIT_IN_DOUBT, FIT_NONE } fitness;

static bool is_in_rotation(const dispatch_seat *seat) {
    return seat->is_ready && !seat->is_draining && !seat->is_in_doubt && !seat->open.confined;
}

/* `from` is the seat that it has now, or NULL. */
static fitness fitness_of(const dispatch_seat *seat, const open_generation *item, const dispatch_seat *from) {
    const routed_request *owner = item->owner;
    bool is_bound = owner->has_begun || owner->seated > (from ? 1 : 0);
    if (!seat->is_ready || seat == from || (is_bound && seat->model != owner->model) ||
        (seat->is_draining && !is_bound && !owner->is_admitted)) {
        return FIT_NONE;
    }
    if (seat->is_in_doubt || seat->open.confined) {
        return seat->is_in_doubt ? FIT_IN_DOUBT : FIT_HUNTING;
    }
    return seat->is_draining ? FIT_DRAINING : FIT_GOOD;
}

static bool has_sibling_on(const open_generation *item, const dispatch_seat *seat) {
    return seat == item->owner->last_seat && item->prompt_hash == item->owner->last_prompt_hash;
}

/* What a seat must offer besides fitness. A safe slot is one that is not beside blamed generations. */
typedef enum { WANT_NOTHING, WANT_SLOT, WANT_SAFE_SLOT } seat_wish;

static bool grants(const dispatch_seat *seat, const open_generation *item, seat_wish wish) {
    if (wish == WANT_NOTHING || (wish == WANT_SAFE_SLOT && has_sibling_on(item, seat))) {
        return true;
    }
    return load_of(seat) < seat->slots && !seat->waiting && (wish == WANT_SLOT || !seat->open.blamed);
}

/* The seat that routing picks among the fittest, or NULL if those are less fit than `worst`. */
static dispatch_seat *choose(const dispatcher *self, const open_generation *item, const dispatch_seat *from,
                             fitness worst, seat_wish wish) {
    dispatch_seat *seats[CONFIG_MAX_RANKS];
    size_t count = 0;
    EACH_SEAT (seat, self) {
        fitness fit = fitness_of(seat, item, from);
        if (fit <= worst && grants(seat, item, wish)) {
            count = fit < worst ? 0 : count;
            worst = fit;
            seats[count++] = seat;
        }
    }
    if (count <= 1) {
        return count ? seats[0] : NULL;
    }
    routing_candidate candidates[CONFIG_MAX_RANKS];
    for (size_t at = 0; at < count; at++) {
        dispatch_seat *seat = seats[at];
        if (has_sibling_on(item, seat)) {
            return seat;
        }
        candidates[at] = (routing_candidate){&seat->index, load_of(seat), tenant_load(seat, item->request.tenant),
                                             seat->slots, seat->recent_tokens};
    }
    routing_keys keys = keys_of(self, item);
    size_t chosen = routing_choose(candidates, count, &keys);
    VEC_FREE(&keys.pages);
    return seats[chosen];
}

static dispatch_seat *first_seat_for(const dispatcher *self, const open_generation *item) {
    if (item->owner->is_late) {
        return NULL;
    }
    /* Blamed generations come here from a replica that was left out. They stay together, as after any fault. */
    EACH_SEAT (seat, self) {
        if (item->faults && seat->open.blamed && fitness_of(seat, item, NULL) != FIT_NONE) {
            return seat;
        }
    }
    return choose(self, item, NULL, FIT_IN_DOUBT, WANT_NOTHING);
}

static void seat_the_unseated(dispatcher *self) {
    for (open_generation *item = TAILQ_FIRST(&self->unseated.entries), *next; item; item = next) {
        next = TAILQ_NEXT(item, link);
        dispatch_seat *seat = first_seat_for(self, item);
        if (seat) {
            open_generations_take(&self->unseated, item);
            seat_on(self, seat, item);
        }
    }
}

/* Leaving a seat that is out of rotation. */

/* A choice may fall where its sibling has, so one that is cleared does not flee from a fault that confines that one. */
static bool must_stay(const open_generation *item) {
    return open_generation_is_confined(item) || (item->owner->was_confined && (item->faults || item->fell_cleared));
}

static bool is_untouched(const dispatch_seat *seat) {
    return is_in_rotation(seat) && !seat->open.blamed;
}

/* Where a generation may go that was running uncleared in a fault: to its siblings, or to the others of its kind, or
 * else anywhere, as long as a replica in rotation is left without any. */
static dispatch_seat *refuge_for(const dispatcher *self, const open_generation *item, const dispatch_seat *from) {
    dispatch_seat *refuge = NULL;
    size_t untouched = 0;
    EACH_SEAT (seat, self) {
        untouched += is_untouched(seat);
        if (fitness_of(seat, item, from) == FIT_GOOD &&
            (has_sibling_on(item, seat) || (!refuge && seat->open.blamed))) {
            refuge = seat;
        }
    }
    if (untouched <= (!refuge || is_untouched(refuge) ? 1 : 0) && !from->is_pardoned) {
        return NULL;
    }
    return refuge ? refuge : choose(self, item, from, FIT_GOOD, WANT_NOTHING);
}

/* NULL if it is to stay. */
static dispatch_seat *way_out(const dispatcher *self, const open_generation *item, const dispatch_seat *from) {
    if (must_stay(item)) {
        return NULL;
    }
    if (!from->is_ready && item->faults) {
        return refuge_for(self, item, from);
    }
    if (!from->is_ready) {
        dispatch_seat *safe = choose(self, item, from, FIT_GOOD, WANT_SAFE_SLOT);
        return safe ? safe : choose(self, item, from, FIT_DRAINING, WANT_NOTHING);
    }
    /* A rank that is frozen has not been blamed on anything yet, so only cleared generations are safe to move. */
    if (from->is_in_doubt) {
        return open_generation_is_cleared(item) ? choose(self, item, from, FIT_DRAINING, WANT_NOTHING) : NULL;
    }
    return item->faults ? NULL : choose(self, item, from, FIT_GOOD, WANT_SLOT);
}

/* Moves either the blamed generations or the others. */
static void evacuate(dispatcher *self, dispatch_seat *from, bool blamed) {
    for (open_generation *item = TAILQ_FIRST(&from->open.entries), *next; item; item = next) {
        next = TAILQ_NEXT(item, link);
        dispatch_seat *to = (item->faults > 0) == blamed ? way_out(self, item, from) : NULL;
        if (to) {
            self->failovers += !from->is_ready || from->is_in_doubt;
            move(self, from, to, item);
        }
    }
}

/* Work stealing. */

/* How many of its generations would start sooner on `thief`, by enough to make up for their prefixes. */
static size_t surplus_of(const dispatch_seat *victim, const dispatch_seat *thief) {
    size_t load = load_of(victim), queued = load > victim->slots ? load - victim->slots : 0;
    if (!is_in_rotation(victim) || load <= load_of(thief)) {
        return 0;
    }
    if (victim->backlog_ms >= BACKLOG_MS) {
        queued = MAX_OF(queued, victim->waiting);
    } else if (2 * load_of(thief) > thief->slots) {
        return 0;
    }
    return MIN_OF(queued, (load - load_of(thief)) / 2);
}

static bool are_siblings(const open_generation *one, const open_generation *other) {
    return one->owner == other->owner && one->prompt_hash == other->prompt_hash;
}

/* One without a token yet loses at most a part of its prefill. One that is blamed for a fault may leave only once the
 * new ranks have got somewhere, since the cause would have run first. */
static bool may_be_stolen(const open_generation *item, const dispatch_seat *victim, const dispatch_seat *thief) {
    return !must_stay(item) && !item->tokens_heard && !item->scores_heard &&
           (!item->faults || victim->open.progressed) && fitness_of(thief, item, victim) == FIT_GOOD;
}

/* The choices of a prompt go together or not at all, or one request could bring down all replicas at once. Only more
 * of them than a replica can run are split, and only once the prompt has run. Returns how many have gone. */
static size_t steal_with_siblings(dispatcher *self, dispatch_seat *victim, dispatch_seat *thief,
                                  open_generation *item) {
    const routed_request *owner = item->owner;
    VEC(open_generation *) group = {0};
    bool may_go = true;
    if (owner->seated == 1 || (owner->has_begun && owner->seated > victim->slots && !item->faults)) {
        VEC_PUSH(&group, item);
    } else {
        open_generation *each;
        TAILQ_FOREACH (each, &victim->open.entries, link) {
            if (are_siblings(each, item)) {
                may_go &= may_be_stolen(each, victim, thief);
                VEC_PUSH(&group, each);
            }
        }
    }
    size_t count = may_go && load_of(thief) + group.count < load_of(victim) ? group.count : 0;
    for (size_t at = 0; at < count; at++) {
        move(self, victim, thief, group.items[at]);
    }
    VEC_FREE(&group);
    return count;
}

static void steal(dispatcher *self, dispatch_seat *victim, dispatch_seat *thief, size_t wanted) {
    size_t stolen = 0;
    for (size_t gone = 1; gone && stolen < wanted; stolen += gone) {
        open_generation *item = TAILQ_LAST(&victim->open.entries, open_generation_list);
        while (item && !may_be_stolen(item, victim, thief)) {
            item = TAILQ_PREV(item, open_generation_list, link);
        }
        gone = item ? steal_with_siblings(self, victim, thief, item) : 0;
    }
    if (victim->waiting <= stolen || load_of(victim) <= victim->slots) {
        victim->backlog_ms = 0; /* its next report may still count them */
    }
    victim->waiting -= MIN_OF(victim->waiting, stolen);
}

static void look_for_work(dispatcher *self, dispatch_seat *thief) {
    if (!self->routes || !is_in_rotation(thief) || thief->waiting) {
        return;
    }
    EACH_SEAT (victim, self) {
        size_t surplus = surplus_of(victim, thief);
        if (surplus && load_of(thief) < thief->slots) {
            steal(self, victim, thief, MIN_OF(surplus, thief->slots - load_of(thief)));
        }
    }
}

void dispatcher_balance(dispatcher *self, uint64_t elapsed_ms) {
    EACH_SEAT (seat, self) {
        seat->backlog_ms += seat->waiting ? elapsed_ms : 0;
        if (!seat->is_ready || seat->is_in_doubt || seat->is_draining) {
            evacuate(self, seat, true); /* first, so that the others can avoid them */
            evacuate(self, seat, false);
        }
    }
    seat_the_unseated(self);
    EACH_SEAT (seat, self) {
        look_for_work(self, seat);
    }
    submit_all_held(self);
}

/* Requests. */

routed_request *dispatcher_open_request(dispatcher *self) {
    routed_request *request = mem_alloc(1, sizeof *request);
    request->is_late = self->is_gated;
    LIST_INSERT_HEAD(&self->requests, request, link);
    return request;
}

void dispatcher_close_request(routed_request *request) {
    LIST_REMOVE(request, link);
    free(request);
}

void dispatcher_submit(dispatcher *self, routed_request *request, const generation *work, const adapter *found) {
    if (request->is_lost) {
        fail(self, work->id, FINISH_WEIGHTS_LOST);
        return;
    }
    open_generation *item = open_generation_new(work);
    item->owner = request;
    request->adapter = found;
    if (self->routes) {
        crypto_shorthash((uint8_t *)&item->prompt_hash, (const uint8_t *)work->tokens.items,
                         (size_t)work->prompt_tokens * sizeof *work->tokens.items, self->secret);
    }
    dispatch_seat *seat = first_seat_for(self, item);
    if (seat) {
        seat_on(self, seat, item);
        submit_held(self, seat);
    } else {
        open_generations_put(&self->unseated, item);
    }
}

void dispatcher_cancel(dispatcher *self, uint64_t id) {
    open_generation *item = open_generations_find(&self->unseated, id);
    if (item) {
        open_generations_take(&self->unseated, item);
        open_generation_free(item);
        return;
    }
    EACH_SEAT (seat, self) {
        item = open_generations_find(&seat->open, id);
        if (item) {
            tell_to_cancel(self, seat, item);
            finish(self, seat, item);
            submit_held(self, seat);
            return;
        }
    }
}

void dispatcher_reset_prefix_cache(dispatcher *self) {
    EACH_SEAT (seat, self) {
        prefix_index_reset(&seat->index, seat->index.capacity);
        if (seat->is_ready) {
            send_to(self, seat, &(message){.type = MESSAGE_RESET_CACHE});
        }
    }
}

/* The worlds. */

void dispatcher_seat_ready(dispatcher *self, int32_t number, const plan_limits *limits) {
    dispatch_seat *seat = &self->seats[number];
    /* It has done no work meanwhile, and must not be taken to be owed any. */
    EACH_SEAT (other, self) {
        seat->recent_tokens = other->is_ready ? MAX_OF(seat->recent_tokens, other->recent_tokens) : seat->recent_tokens;
    }
    seat->is_ready = true;
    seat->slots = (size_t)limits->max_sequences;
    prefix_index_reset(&seat->index, self->routes ? (uint64_t)MAX_OF(plan_cache_pages(limits), 1) : 0);
    dispatcher_balance(self, 0);
}

void dispatcher_hear(dispatcher *self, int32_t number, generation_event_vec *events, size_t waiting) {
    dispatch_seat *seat = &self->seats[number];
    size_t kept = 0;
    VEC_EACH (event, events) {
        open_generation *item = open_generations_record(&seat->open, event);
        if (item) {
            item->owner->has_begun |= event->kind != EVENT_START;
            if (event->finish) {
                finish(self, seat, item);
            }
            events->items[kept++] = *event;
        }
    }
    events->count = kept;
    seat->waiting = waiting;
    seat->backlog_ms = waiting ? seat->backlog_ms : 0;
    look_for_work(self, seat);
    submit_held(self, seat);
}

static fault_verdict take_down(dispatch_seat *seat, bool blames) {
    seat->is_pardoned = !blames;
    seat->is_ready = seat->is_in_doubt = false;
    seat->waiting = seat->backlog_ms = 0;
    return open_generations_rewind(&seat->open, blames);
}

static void note_confined_requests(const dispatch_seat *seat) {
    const open_generation *each;
    TAILQ_FOREACH (each, &seat->open.entries, link) {
        each->owner->was_confined = false;
    }
    TAILQ_FOREACH (each, &seat->open.entries, link) {
        each->owner->was_confined |= open_generation_is_confined(each);
    }
}

fault_verdict dispatcher_seat_fell(dispatcher *self, int32_t number, bool blames, bool is_final) {
    dispatch_seat *seat = &self->seats[number];
    fault_verdict verdict = take_down(seat, blames);
    if (blames) {
        note_confined_requests(seat);
    }
    /* The streams that fled with a culprit are confined too, but they were cleared at the first fault. */
    int32_t most_faults = 0;
    const open_generation *each;
    TAILQ_FOREACH (each, &seat->open.entries, link) {
        most_faults = MAX_OF(most_faults, each->faults);
    }
    for (open_generation *item = TAILQ_FIRST(&seat->open.entries), *next; item; item = next) {
        next = TAILQ_NEXT(item, link);
        bool is_likeliest = open_generation_is_confined(item) && item->faults == most_faults;
        if ((verdict.has_culprit && item->id == verdict.culprit) || (is_final && is_likeliest)) {
            fail(self, item->id, FINISH_FAULTS);
            finish(self, seat, item);
        }
    }
    dispatcher_balance(self, 0);
    return verdict;
}

void dispatcher_vacate(dispatcher *self, int32_t number) {
    dispatch_seat *seat = &self->seats[number];
    take_down(seat, false);
    for (open_generation *item; (item = TAILQ_FIRST(&seat->open.entries));) {
        unseat(seat, item);
        open_generations_put(&self->unseated, item);
    }
    seat->model = NULL;
    seat->is_draining = false;
    prefix_index_reset(&seat->index, 0);
    dispatcher_balance(self, 0);
}

/* Updates and sleep. */

void dispatcher_set_gate(dispatcher *self, bool is_shut) {
    self->is_gated = is_shut;
    routed_request *request;
    LIST_FOREACH (request, &self->requests, link) {
        request->is_late &= is_shut;
    }
}

bool dispatcher_has_early_requests(const dispatcher *self) {
    const routed_request *request;
    LIST_FOREACH (request, &self->requests, link) {
        if (!request->is_late && !request->is_lost) {
            return true;
        }
    }
    return false;
}

static bool has_begun_on(const routed_request *request, const served_model *model) {
    return request->has_begun && !request->is_lost && request->model == model;
}

bool dispatcher_needs_model(const dispatcher *self, const served_model *model) {
    const routed_request *request;
    LIST_FOREACH (request, &self->requests, link) {
        if (has_begun_on(request, model)) {
            return true;
        }
    }
    return false;
}

void dispatcher_unblock(dispatcher *self) {
    bool has_ready = false, has_work = false;
    EACH_SEAT (seat, self) {
        has_ready |= seat->is_ready;
        has_work |= load_of(seat) > 0;
    }
    const open_generation *first = TAILQ_FIRST(&self->unseated.entries);
    if (has_ready && !has_work && first) {
        first->owner->is_admitted = true;
        first->owner->is_late = false;
        dispatcher_balance(self, 0);
    }
}

void dispatcher_abandon(dispatcher *self, const served_model *model) {
    routed_request *request;
    LIST_FOREACH (request, &self->requests, link) {
        request->is_lost |= has_begun_on(request, model);
    }
    for (open_generation *item = TAILQ_FIRST(&self->unseated.entries), *next; item; item = next) {
        next = TAILQ_NEXT(item, link);
        if (item->owner->is_lost) {
            fail(self, item->id, FINISH_WEIGHTS_LOST);
            dispatcher_cancel(self, item->id);
        }
    }
}

void dispatcher_init(dispatcher *self, int32_t replicas) {
    self->routes = replicas > 1;
    self->seat_count = MAX_OF(replicas, 2);
    self->seats = mem_alloc((size_t)self->seat_count, sizeof *self->seats);
    crypto_shorthash_keygen(self->secret);
}

void dispatcher_clear(dispatcher *self) {
    EACH_SEAT (seat, self) {
        take_down(seat, false);
        for (open_generation *item; (item = TAILQ_FIRST(&seat->open.entries));) {
            finish(self, seat, item);
        }
        open_generations_clear(&seat->open);
        prefix_index_reset(&seat->index, 0);
        map_free(&seat->tenant_loads);
    }
    open_generations_clear(&self->unseated);
    VEC_FREE(&self->endings);
}

void dispatcher_free(dispatcher *self) {
    dispatcher_clear(self);
    free(self->seats);
}
