#include "daemon/front/choice_queue.h"

typedef struct queued_choice {
    queue_ticket *ticket;
    /* New for each submission, since events from before a pause may still be on their way. */
    uint64_t generation_id;
    bool has_begun;
    int32_t cached_tokens; /* as in its first event */
    int32_t scores;        /* of its prompt, that were passed on */
    int32_t scores_heard;  /* since it was last submitted */
    TAILQ_ENTRY(queued_choice) link;
} queued_choice;

static size_t index_of(const queued_choice *choice) {
    return (size_t)(choice - choice->ticket->choices);
}

static void submit_first(queue_ticket *ticket) {
    choice_queue *self = ticket->queue;
    queued_choice *choice = TAILQ_FIRST(&ticket->held_back);
    TAILQ_REMOVE(&ticket->held_back, choice, link);
    TAILQ_INSERT_TAIL(&ticket->at_leader, choice, link);
    ticket->submitted++;
    choice->generation_id = self->next_id++;
    choice->scores_heard = 0;
    map_put(&self->by_generation, MAP_KEY(choice->generation_id), choice);

    generation work;
    api_request_generation(&work, api_reply_request(ticket->reply), index_of(choice));
    VEC_DETACH(&work.tokens);
    api_reply_add_generated(&work.tokens, ticket->reply, index_of(choice));
    work.id = choice->generation_id;
    work.tenant = ticket->places.tenant;
    work.request_id = ticket->request_id;
    if (ticket->adapter) {
        work.adapter = adapter_version_hash(ticket->adapter->version);
        work.adapter_units = ticket->adapter->version->content.units;
        str changes = work.grammar.count ? tokenizer_settings_lexicon_changes(ticket->adapter->settings) : STR("");
        work.lexicon_changes.items = (char *)changes.ptr;
        work.lexicon_changes.count = changes.len;
    }
    router_submit(self->router, ticket->routed, &work, ticket->adapter);
    VEC_FREE(&work.tokens);
}

static void withdraw(queued_choice *choice) {
    queue_ticket *ticket = choice->ticket;
    TAILQ_REMOVE(&ticket->at_leader, choice, link);
    ticket->submitted--;
    map_remove(&ticket->queue->by_generation, MAP_KEY(choice->generation_id));
    router_cancel(ticket->queue->router, choice->generation_id);
}

static void set_paused(queue_ticket *ticket, bool is_paused) {
    if (is_paused && !ticket->is_paused) {
        TAILQ_INSERT_TAIL(&ticket->queue->paused, ticket, link);
    } else if (!is_paused && ticket->is_paused) {
        TAILQ_REMOVE(&ticket->queue->paused, ticket, link);
    }
    ticket->is_paused = is_paused;
}

/* Gives the leader as many of a request's choices as it has places. The last to go there is the first to come back,
 * since it is the likeliest not to have begun. */
static void match_places(void *context) {
    queue_ticket *ticket = context;
    while (ticket->submitted > ticket->places.amount) {
        queued_choice *last = TAILQ_LAST(&ticket->at_leader, queued_choice_list);
        withdraw(last);
        TAILQ_INSERT_HEAD(&ticket->held_back, last, link);
    }
    while (ticket->is_started && ticket->submitted < ticket->places.amount) {
        submit_first(ticket);
    }
    set_paused(ticket, ticket->places.amount < ticket->unfinished);
}

static claim_standing standing_of(void *context) {
    queue_ticket *ticket = context;
    const queued_choice *last = TAILQ_LAST(&ticket->at_leader, queued_choice_list);
    return last && last->has_begun ? CLAIM_SERVED : CLAIM_WAITING;
}

static int64_t priority_of(const queue_ticket *ticket) {
    return api_reply_request(ticket->reply)->options.priority;
}

static bool resumes_before(const queue_ticket *one, const queue_ticket *other) {
    if (one->places.tenant != other->places.tenant) {
        const quota *places = &one->queue->places;
        return quota_used_by(places, one->places.tenant) < quota_used_by(places, other->places.tenant);
    }
    if (priority_of(one) != priority_of(other)) {
        return priority_of(one) < priority_of(other);
    }
    if (one->places.amount != other->places.amount) {
        return one->places.amount < other->places.amount;
    }
    return one->request_id < other->request_id;
}

static void fill_free_places(choice_queue *self) {
    while (self->places.used < self->places.limit && !TAILQ_EMPTY(&self->paused)) {
        queue_ticket *next = TAILQ_FIRST(&self->paused), *each;
        TAILQ_FOREACH (each, &self->paused, link) {
            next = resumes_before(each, next) ? each : next;
        }
        quota_grow(&self->places, &next->places, 1);
        match_places(next);
    }
    if (self->places.used == 0) {
        map_free(&self->by_generation);
    }
}

void choice_queue_init(choice_queue *self, router *ranks, size_t places) {
    *self = (choice_queue){
        .router = ranks,
        .places = {.limit = places, .is_divisible = true, .displaced = match_places, .standing = standing_of},
        .next_id = 1,
    };
    TAILQ_INIT(&self->paused);
}

bool choice_queue_has_room(const choice_queue *self, uint64_t tenant, size_t choices) {
    return quota_has_room(&self->places, &(quota_claim){.tenant = tenant}, MIN_OF(choices, self->places.limit));
}

static void enter(choice_queue *self, queue_ticket *ticket, uint64_t tenant, const api_reply *reply, void *context,
                  routed_request *routed) {
    size_t choices = api_request_choices(api_reply_request(reply));
    *ticket = (queue_ticket){
        .queue = self,
        .context = context,
        .reply = reply,
        .places = {.tenant = tenant, .context = ticket},
        .request_id = self->next_id++,
        .routed = routed,
    };
    ticket->choices = mem_alloc(choices, sizeof *ticket->choices);
    TAILQ_INIT(&ticket->at_leader);
    TAILQ_INIT(&ticket->held_back);
    for (size_t index = 0; index < choices; index++) {
        ticket->choices[index].ticket = ticket;
        if (!api_reply_finish(reply, index)) {
            TAILQ_INSERT_TAIL(&ticket->held_back, &ticket->choices[index], link);
            ticket->unfinished++;
        }
    }
    quota_grow(&self->places, &ticket->places, MIN_OF(ticket->unfinished, self->places.limit));
    match_places(ticket);
    fill_free_places(self);
}

void choice_queue_enter(choice_queue *self, queue_ticket *ticket, uint64_t tenant, const api_reply *reply,
                        void *context) {
    enter(self, ticket, tenant, reply, context, router_open_request(self->router));
}

void choice_queue_enter_again(queue_ticket *ticket, const api_reply *reply) {
    queue_ticket before = *ticket;
    ticket->routed = NULL;
    choice_queue_leave(ticket);
    enter(before.queue, ticket, before.places.tenant, reply, before.context, before.routed);
}

/* A slow reader must not hold up an update or a sleep, so this does not wait for the ticket to leave. */
static void close_if_finished(queue_ticket *ticket) {
    if (ticket->unfinished == 0) {
        router_close_request(ticket->queue->router, ticket->routed);
        ticket->routed = NULL;
    }
}

void choice_queue_start(queue_ticket *ticket, const adapter *found) {
    ticket->is_started = true;
    ticket->adapter = found;
    match_places(ticket);
    close_if_finished(ticket); /* if it asks nothing of the ranks */
}

void *choice_queue_hear(choice_queue *self, generation_event *event, size_t *choice) {
    queued_choice *target = map_get(&self->by_generation, MAP_KEY(event->id));
    if (!target) {
        return NULL;
    }
    if (!target->has_begun && event->kind != EVENT_START) {
        target->has_begun = true;
        target->ticket->model = router_request_model(target->ticket->routed);
        target->cached_tokens = event->cached_tokens;
    }
    event->cached_tokens = target->cached_tokens;
    if (event->kind == EVENT_PROMPT_SCORE && !event->finish) {
        /* A prompt that was cut off is scored again from its start. */
        if (++target->scores_heard <= target->scores) {
            return NULL;
        }
        target->scores++;
    }
    *choice = index_of(target);
    return target->ticket->context;
}

const served_model *choice_queue_model(const queue_ticket *ticket) {
    return ticket->model;
}

void choice_queue_finish(queue_ticket *ticket, size_t choice) {
    withdraw(&ticket->choices[choice]);
    ticket->unfinished--;
    close_if_finished(ticket);
    quota_shrink(&ticket->queue->places, &ticket->places, 1);
    fill_free_places(ticket->queue);
}

void choice_queue_leave(queue_ticket *ticket) {
    choice_queue *self = ticket->queue;
    if (!self) {
        return;
    }
    ticket->unfinished = 0;
    quota_release(&self->places, &ticket->places);
    match_places(ticket);
    close_if_finished(ticket);
    free(ticket->choices);
    ticket->queue = NULL;
    fill_free_places(self);
}
