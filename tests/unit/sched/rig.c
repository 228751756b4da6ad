#include "tests/unit/sched/rig.h"

#include <inttypes.h>
#include <stdio.h>

#include "lib/base/mem.h"
#include "tests/unit/unit.h"

struct rig_masks {
    uint32_t word, draft_words[PLAN_MAX_DRAFT_TOKENS];
    token_mask drafts[PLAN_MAX_DRAFT_TOKENS];
};

generation rig_request(uint64_t seed, int32_t prompt_tokens, int32_t max_tokens) {
    generation request = {
        .prompt_tokens = prompt_tokens,
        .max_tokens = max_tokens,
        .sampling = {.seed = seed, .top_p = 1, .repetition_penalty = 1},
        .top_logprobs = -1,
    };
    for (int32_t position = 0; position < prompt_tokens; position++) {
        VEC_PUSH(&request.tokens, (int32_t)(fake_mix(fake_mix(seed, 0), position) % FAKE_VOCAB));
    }
    return request;
}

/* Only its last bytes tell it from another, so that all of it must be compared. */
static content_hash numbered_hash(int32_t number) {
    content_hash hash = {{0}};
    memcpy(hash.bytes + sizeof hash.bytes - sizeof number, &number, sizeof number);
    return hash;
}

generation rig_adapted(generation request, int32_t adapter, int32_t units) {
    request.adapter = numbered_hash(adapter);
    request.adapter_units = units;
    return request;
}

generation rig_salted(generation request, int32_t salt) {
    request.cache_salt = numbered_hash(salt);
    request.sampling.top_k = salt;
    return request;
}

generation rig_sent_by(generation request, uint64_t tenant, uint64_t request_id, int64_t priority) {
    request.tenant = tenant;
    request.request_id = request_id;
    request.priority = priority;
    return request;
}

generation rig_masked(generation request) {
    VEC_PUSH(&request.grammar, '?');
    request.sampling.min_p = 1;
    return request;
}

generation rig_embedding(generation request) {
    request.embeds = true;
    request.score_prompt = false;
    request.max_tokens = 0;
    return request;
}

generation rig_looping(generation request, int32_t stray_period) {
    request.sampling.temperature = (float)stray_period;
    for (int32_t position = 0; position < request.prompt_tokens; position++) {
        request.tokens.items[position] = fake_loop_token(request.sampling.seed, position);
    }
    return request;
}

generation rig_continuing(generation request, const rig *self, uint64_t id, size_t tokens) {
    const int32_vec *earlier = &self->clients.items[id].request.tokens;
    tokens = MIN_OF(tokens, request.tokens.count);
    memcpy(request.tokens.items, earlier->items, MIN_OF(tokens, earlier->count) * sizeof *earlier->items);
    return request;
}

/* Silent unless it fails: a ck_assert that passes costs a system call. */
static void require_ok(status error) {
    if (error) {
        ck_abort_msg("%s", error->message);
    }
}

static void audit(const rig *self) {
    require_ok(scheduler_audit(self->scheduler));
    engine_counters counts = scheduler_count(self->scheduler).reported;
    if (counts.waiting > (uint64_t)self->open || counts.running + counts.waiting != (uint64_t)self->open) {
        ck_abort_msg("%" PRIu64 " run and %" PRIu64 " wait, but %d are open", counts.running, counts.waiting,
                     self->open);
    }
}

plan_limits rig_without_windows(plan_limits limits) {
    limits.group_count = 1;
    limits.groups[0] = (plan_group){.kind = PLAN_GROUP_FULL, .tables = 1};
    return limits;
}

plan_limits rig_with_drafter(plan_limits limits, rig_drafter kind) {
    static const plan_drafter drafters[RIG_DRAFTERS] = {
        [RIG_EAGLE] = {7, 3, 0, 1, 0, 0, {.weights = 330, .row = 1.1F, .output = 0.3F, .context = 0.0014F}},
        [RIG_BLOCK] = {7, 7, 8, 1, 0, 0, {.weights = 1100, .row = 4.4F, .output = 1, .context = 0.007F}},
        [RIG_HEADS] = {4, 4, 1, 0, 0, 0, {.weights = 1400, .row = 6, .output = 1}},
        [RIG_SMALL_MODEL] = {7, 3, 0, 1, 1, 0, {.weights = 1000, .row = 3.4F, .output = 1, .context = 0.011F}},
    };
    limits.cost = (plan_cost){.weights = 5000, .row = 21, .output = 1, .context = 0.044F};
    limits.drafter = drafters[kind];
    return limits;
}

rig rig_open_with(plan_limits limits, uint64_t poison_period, engine_settings settings) {
    limits = limits.group_count > 0 ? limits : rig_without_windows(limits);
    return (rig){.scheduler = scheduler_create(&limits, &settings),
                 .model = fake_model_create(&limits, poison_period, settings.pipeline_parallel),
                 .caches = settings.prefix_cache};
}

rig rig_open(plan_limits limits, uint64_t poison_period) {
    return rig_open_with(limits, poison_period, (engine_settings){.prefix_cache = true});
}

rig rig_open_without_cache(plan_limits limits, uint64_t poison_period) {
    return rig_open_with(limits, poison_period, (engine_settings){0});
}

void rig_close(rig *self) {
    rig_drain(self);
    engine_counters counts = scheduler_count(self->scheduler).reported;
    ck_assert_int_eq(self->open, 0);
    ck_assert_uint_eq(counts.kv_pages_used, 0);
    VEC_EACH (client, &self->clients) {
        generation_free(&client->request);
        VEC_FREE(&client->expected);
        free(client->mask);
    }
    VEC_FREE(&self->clients);
    VEC_FREE(&self->events);
    VEC_FREE(&self->loads);
    step_plan_free(&self->plan);
    plan_masks_free(&self->late_masks);
    fake_model_destroy(self->model);
    scheduler_destroy(self->scheduler);
}

static uint64_t add_client(rig *self, rig_client client) {
    client.request.id = self->clients.count;
    client.request.request_id = client.request.request_id ? client.request.request_id : ~client.request.id;
    client.arrival_step = self->retired;
    client.open = true;
    client.lacks_mask = generation_is_masked(&client.request);
    VEC_PUSH(&self->clients, client);
    generation request = generation_copy(&client.request);
    require_ok(scheduler_add(self->scheduler, &request));
    self->open++;
    audit(self);
    return client.request.id;
}

uint64_t rig_add(rig *self, generation request) {
    rig_client client = {.request = request};
    fake_model_expect(self->model, &request, &client.expected);
    return add_client(self, client);
}

void rig_cancel(rig *self, uint64_t id) {
    self->open -= self->clients.items[id].open;
    self->clients.items[id].open = false;
    scheduler_cancel(self->scheduler, id);
    audit(self);
}

void rig_resubmit(rig *self, uint64_t id) {
    rig_cancel(self, id);
    const rig_client *old = &self->clients.items[id];
    /* It must go on as the undisturbed generation would. Only one without a token yet has its prompt scored anew. */
    size_t done = old->request.tokens.count > (size_t)old->request.prompt_tokens ? old->received : 0;
    rig_client client = {.request = generation_copy(&old->request)};
    VEC_APPEND(&client.expected, old->expected.items + done, old->expected.count - done);
    add_client(self, client);
}

void rig_give_mask(rig *self, uint64_t id) {
    rig_client *client = &self->clients.items[id];
    if (!client->open || !client->lacks_mask) {
        return;
    }
    uint64_t seed = client->request.sampling.seed;
    int32_t position = (int32_t)client->request.tokens.count;
    struct rig_masks *masks = mem_alloc(1, sizeof *masks);
    masks->word = fake_mask(seed, position);
    bool as_before = client->mask && client->mask->word == masks->word;
    const int32_t *drafts;
    int32_t count = scheduler_drafts(self->scheduler, id, &drafts);
    count = self->skimps ? MIN_OF(count, (int32_t)(fake_mix(seed, position) % 8)) : count;
    for (int32_t index = 0; index < count; index++) {
        masks->draft_words[index] = fake_draft_mask(seed, position + 1 + index, drafts[index]);
        masks->drafts[index] = (token_mask){.words = &masks->draft_words[index], .word_count = 1};
    }
    free(client->mask);
    client->mask = masks;
    client->lacks_mask = false;
    scheduler_give_mask(self->scheduler, id, (token_mask){&masks->word, 1, .as_before = as_before}, masks->drafts,
                        count);
}

static void begin_loads(rig *self) {
    for (adapter_load load; scheduler_next_load(self->scheduler, &load); self->loads_begun++) {
        fake_model_begin_load(self->model, &load);
        VEC_PUSH(&self->loads, load);
    }
}

void rig_finish_load(rig *self, size_t index, bool loaded) {
    adapter_load *load = &self->loads.items[index];
    fake_model_finish_load(self->model, load, loaded);
    require_ok(scheduler_finish_load(self->scheduler, &load->adapter, loaded));
    memmove(load, load + 1, (--self->loads.count - index) * sizeof *load);
    audit(self);
}

static void settle(rig *self) {
    if (scheduler_settle(self->scheduler, &self->late_masks)) {
        fake_model_sample_late(self->model, &self->late_masks);
    }
}

bool rig_plan(rig *self) {
    settle(self);
    begin_loads(self);
    bool planned = scheduler_plan(self->scheduler, &self->plan);
    if (planned) {
        fake_model_submit(self->model, &self->plan);
        self->rows += self->plan.tokens.count;
    }
    require_ok(scheduler_check(self->scheduler));
    audit(self);
    return planned;
}

static bool same_event(const generation_event *a, const generation_event *b) {
    bool same = a->kind == b->kind && a->finish == b->finish && a->token == b->token && a->logprob == b->logprob &&
                a->top_count == b->top_count;
    for (int32_t rank = 0; same && rank < a->top_count; rank++) {
        same = a->top[rank].token == b->top[rank].token && a->top[rank].value == b->top[rank].value;
    }
    if (same && a->kind == EVENT_EMBEDDING) {
        const float *values = (const void *)a->embedding.ptr;
        same = a->embedding.len == FAKE_EMBEDDING_WIDTH * sizeof *values && values[0] == b->top[0].value &&
               values[1] == b->top[1].value;
    }
    return same;
}

static void receive(rig *self, const generation_event *event) {
    rig_client *client = &self->clients.items[event->id];
    if (!client->open || !same_event(event, &client->expected.items[client->received])) {
        ck_abort_msg("generation %" PRIu64 ": event %zu (kind %d, finish %d, token %d) is not what it gets alone",
                     event->id, client->received, event->kind, event->finish, event->token);
    }
    if (client->received++ == 0) {
        client->cached_tokens = self->caches && event->kind != EVENT_PROMPT_SCORE ? event->cached_tokens : 0;
        client->first_event_step = self->retired;
    }
    if (event->cached_tokens != client->cached_tokens || event->cached_tokens > client->request.prompt_tokens) {
        ck_abort_msg("generation %" PRIu64 " cannot have %d cached tokens", event->id, event->cached_tokens);
    }
    if (event->kind == EVENT_TOKEN) {
        VEC_PUSH(&client->request.tokens, event->token);
        client->lacks_mask = client->mask;
    }
    if (event->finish != FINISH_NONE) {
        client->open = false;
        client->last_event_step = self->retired;
        self->open--;
    }
}

bool rig_retire(rig *self) {
    if (scheduler_count(self->scheduler).steps_in_flight == 0) {
        return false;
    }
    settle(self);
    self->events.count = 0;
    self->retired++;
    require_ok(scheduler_retire(self->scheduler, fake_model_collect(self->model), &self->events));
    VEC_EACH (event, &self->events) {
        receive(self, event);
    }
    audit(self);
    return true;
}

void rig_run(rig *self) {
    while (rig_plan(self) || rig_retire(self)) {
    }
}

void rig_drain(rig *self) {
    for (rig_run(self); self->loads.count > 0; rig_run(self)) {
        rig_finish_load(self, 0, true);
    }
}

int32_t rig_cached_for(rig *self, generation request) {
    uint64_t id = rig_add(self, request);
    rig_drain(self);
    return self->clients.items[id].cached_tokens;
}

void rig_expect_step(rig *self, const char *expected) {
    ck_assert(rig_plan(self));
    char text[256] = "";
    size_t length = 0;
    VEC_EACH (rows, &self->plan.sequences) {
        length +=
            snprintf(text + length, sizeof text - length, "%s%d+%d", length ? " " : "", rows->position, rows->rows);
    }
    ck_assert_str_eq(text, expected);
}
