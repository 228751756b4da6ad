#include "daemon/cluster/open_generations.h"

#include "lib/base/mem.h"

/* A generation that has left a replica may come back while events from its first stay are still on their way. So the
 * leader's id for it counts its moves, above the caller's id. */
#define ONE_MOVE (UINT64_C(1) << 48)

typedef open_generation entry;

static bool is_uncleared(const entry *item) {
    return item->submitted && !open_generation_is_cleared(item);
}

open_generation *open_generation_new(const generation *request) {
    entry *item = mem_alloc(1, sizeof *item);
    item->id = request->id;
    item->request = generation_copy(request);
    item->cached_tokens = -1;
    return item;
}

void open_generation_free(open_generation *item) {
    generation_free(&item->request);
    free(item);
}

static void count_blame(open_generations *self, const entry *item) {
    self->blamed += item->faults > 0;
    self->confined += open_generation_is_confined(item);
}

static void discount_blame(open_generations *self, const entry *item) {
    self->blamed -= item->faults > 0;
    self->confined -= open_generation_is_confined(item);
}

void open_generations_put(open_generations *self, open_generation *item) {
    if (self->by_id.count == 0) {
        TAILQ_INIT(&self->entries);
    }
    TAILQ_INSERT_TAIL(&self->entries, item, link);
    map_put(&self->by_id, MAP_KEY(item->id), item);
    count_blame(self, item);
    self->needs_order |= self->first_held != NULL;
    self->first_held = self->first_held ? self->first_held : item;
}

open_generation *open_generations_find(const open_generations *self, uint64_t id) {
    return map_get(&self->by_id, MAP_KEY(id));
}

static void apply_running_limit(open_generations *self, const entry *item) {
    if (item->running_limit && (!self->running_limit || item->running_limit < self->running_limit)) {
        self->running_limit = item->running_limit;
        self->strictest = 0;
    }
    self->strictest += item->running_limit && item->running_limit == self->running_limit;
}

/* An uncleared generation with this limit has been cleared, or has left the list. */
static void lift_running_limit(open_generations *self, size_t running_limit) {
    self->uncleared--;
    if (running_limit && running_limit == self->running_limit && --self->strictest == 0) {
        self->running_limit = 0;
        for (const entry *other = TAILQ_FIRST(&self->entries); other != self->first_held;
             other = TAILQ_NEXT(other, link)) {
            apply_running_limit(self, other);
        }
    }
}

static void clear_of_blame(open_generations *self, entry *item) {
    size_t running_limit = item->running_limit;
    discount_blame(self, item);
    item->faults = item->isolated_faults = 0;
    item->fell_cleared = false;
    item->running_limit = 0;
    lift_running_limit(self, running_limit);
}

static bool has_room(const open_generations *self, size_t running_limit) {
    return !running_limit || self->uncleared < running_limit;
}

static void forget_ranks(entry *item) {
    item->submitted = false;
    item->scores_heard = item->tokens_heard = 0;
}

void open_generations_take(open_generations *self, open_generation *item) {
    map_remove(&self->by_id, MAP_KEY(item->id));
    if (self->first_held == item) {
        self->first_held = TAILQ_NEXT(item, link);
    }
    TAILQ_REMOVE(&self->entries, item, link);
    self->submitted -= item->submitted;
    discount_blame(self, item);
    if (is_uncleared(item)) {
        lift_running_limit(self, item->running_limit);
    }
    forget_ranks(item);
    item->request.id += ONE_MOVE;
}

typedef struct {
    entry *item;
    size_t position; /* in the order so far, which breaks ties */
    size_t turn;     /* how many of its request, and later of its key, go before it */
} place;

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

/* The leader has the submitted ones already, and one that was isolated in a fault must run before the others. */
static bool keeps_its_place(const place *self) {
    return self->item->submitted || self->item->isolated_faults > 0;
}

static int by_turn(const void *left, const void *right) {
    const place *one = left, *other = right;
    if (keeps_its_place(one) != keeps_its_place(other)) {
        return keeps_its_place(one) ? -1 : 1;
    }
    bool by_position = keeps_its_place(one) || one->turn == other->turn;
    return by_position ? COMPARE(one->position, other->position) : COMPARE(one->turn, other->turn);
}

static int by_priority(const void *left, const void *right) {
    const place *one = left, *other = right;
    int order = COMPARE(one->item->request.priority, other->item->request.priority);
    return order && !keeps_its_place(one) && !keeps_its_place(other) ? order : by_turn(left, right);
}

static void number_turns(place *places, size_t count, bool among_keys) {
    map latest = {0};
    for (place *each = places; each != places + count; each++) {
        uint64_t group = among_keys ? each->item->request.tenant : each->item->request.request_id;
        const place *before = map_get(&latest, MAP_KEY(group));
        each->turn = before ? before->turn + 1 : 0;
        map_put(&latest, MAP_KEY(group), each);
    }
    map_free(&latest);
}

static void put_in_turns(open_generations *self) {
    size_t count = 0;
    place *places = mem_alloc(self->by_id.count, sizeof *places);
    for (entry *item = TAILQ_FIRST(&self->entries); item; item = TAILQ_NEXT(item, link), count++) {
        places[count] = (place){item, .position = count};
    }
    number_turns(places, count, false);
    qsort(places, count, sizeof *places, by_priority);
    number_turns(places, count, true);
    qsort(places, count, sizeof *places, by_turn);
    TAILQ_INIT(&self->entries);
    for (size_t index = 0; index < count; index++) {
        TAILQ_INSERT_TAIL(&self->entries, places[index].item, link);
    }
    self->first_held = places[self->submitted].item;
    self->needs_order = false;
    free(places);
}

static bool may_submit(const open_generations *self) {
    return self->first_held && has_room(self, self->running_limit) && has_room(self, self->first_held->running_limit);
}

const generation *open_generations_next(open_generations *self) {
    if (self->needs_order && may_submit(self)) {
        put_in_turns(self);
    }
    if (!may_submit(self)) {
        return NULL;
    }
    entry *item = self->first_held;
    self->first_held = TAILQ_NEXT(item, link);
    apply_running_limit(self, item);
    item->submitted = true;
    self->submitted++;
    self->uncleared++;
    self->had_requests = true;
    return &item->request;
}

/* Whether the event is news. */
static bool record(open_generations *self, entry *item, generation_event *event) {
    if (item->cached_tokens < 0 && event->kind != EVENT_START) {
        item->cached_tokens = event->cached_tokens;
    }
    event->id = item->id;
    event->cached_tokens = item->cached_tokens;
    if (event->finish) {
        self->progressed = true;
    } else if (event->kind == EVENT_PROMPT_SCORE) {
        /* A prompt that was cut off is scored again from its start. */
        if (++item->scores_heard <= item->scores) {
            return false;
        }
        item->scores++;
    } else if (event->kind == EVENT_TOKEN) {
        VEC_PUSH(&item->request.tokens, event->token);
        if (++item->tokens_heard == BLAME_CLEARING_TOKENS) {
            self->progressed = true;
            clear_of_blame(self, item);
        }
    }
    return true;
}

open_generation *open_generations_record(open_generations *self, generation_event *event) {
    entry *item = open_generations_find(self, event->id % ONE_MOVE);
    return item && item->submitted && item->request.id == event->id && record(self, item, event) ? item : NULL;
}

/* A suspect that is isolated among cleared generations may only have been waiting for their room when the ranks failed.
 * So it is named the culprit only after a fault in which it ran alone. */
static void blame(open_generations *self, fault_verdict *verdict) {
    bool alone = self->submitted == 1 && self->uncleared == 1;
    entry *isolated = NULL;
    for (entry *item = TAILQ_FIRST(&self->entries); item != self->first_held; item = TAILQ_NEXT(item, link)) {
        if (!is_uncleared(item)) {
            item->fell_cleared = true;
            continue;
        }
        if (alone || (item->running_limit && self->uncleared == 1)) {
            isolated = item;
        }
        if (++item->faults >= BLAME_SUSPECT_FAULTS) {
            item->running_limit = MAX_OF(self->uncleared / BLAME_LIMIT_DIVISOR, (size_t)1);
        }
    }
    if (!isolated) {
        return;
    }
    TAILQ_REMOVE(&self->entries, isolated, link);
    TAILQ_INSERT_HEAD(&self->entries, isolated, link);
    verdict->has_culprit = ++isolated->isolated_faults >= BLAME_CULPRIT_FAULTS && alone;
    verdict->culprit = isolated->id;
}

fault_verdict open_generations_rewind(open_generations *self, bool blames) {
    fault_verdict verdict = {.progressed = self->progressed, .had_requests = self->had_requests};
    if (blames) {
        blame(self, &verdict);
    }
    self->blamed = self->confined = 0;
    for (entry *item = TAILQ_FIRST(&self->entries); item; item = TAILQ_NEXT(item, link)) {
        forget_ranks(item);
        count_blame(self, item);
    }
    self->first_held = TAILQ_FIRST(&self->entries);
    self->submitted = self->uncleared = self->running_limit = self->strictest = 0;
    self->progressed = self->had_requests = false;
    self->needs_order = true;
    return verdict;
}

size_t open_generations_count(const open_generations *self) {
    return self->by_id.count;
}

size_t open_generations_held(const open_generations *self) {
    return self->by_id.count - self->submitted;
}

void open_generations_clear(open_generations *self) {
    entry *item;
    for (size_t cursor = 0; (item = map_next(&self->by_id, &cursor));) {
        open_generation_free(item);
    }
    map_free(&self->by_id);
    *self = (open_generations){0};
}
