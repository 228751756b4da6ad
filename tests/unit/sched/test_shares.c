/* Several greedy tenants, each with habits of its own, keep the scheduler overloaded, and a polite one sends a short
 * prompt now and then. This bounds each tenant's share of whatever is short, and each request's wait in steps. The rig
 * checks every token, and that all pages come back. A failure names its loop index, which is the seed. */
#include "tests/unit/sched/rig.h"
#include "tests/unit/sched/seeded.h"
#include "tests/unit/unit.h"

enum { SEEDS = 30, LONG_SEEDS = 600, MOST_TENANTS = 4, BACKLOG = 80, WARM_UP_STEPS = 100, STEPS = 700 };

typedef enum { ROWS, SLOTS, PAGES, SHORTAGES } shortage;

typedef struct {
    int32_t longest_prompt, longest_reply;
    int32_t widest_request;
    int32_t priorities; /* how many levels it uses */
    int64_t top_priority;
    int32_t open;
    double used; /* of what is short, since the warm-up */
} habits;

typedef struct {
    rig test;
    uint64_t state;
    plan_limits limits;
    int32_t stages;
    shortage lacking;
    int32_t tenants; /* the greedy ones; the polite one follows them */
    habits of[MOST_TENANTS + 1];
} overload;

static overload begin(uint64_t seed) {
    overload self = {.state = seed, .lacking = seed % SHORTAGES};
    uint64_t *state = &self.state;
    self.tenants = pick(state, 2, MOST_TENANTS);
    self.limits = (plan_limits){
        .max_sequences = self.lacking == SLOTS ? pick(state, 16, 32) : 64,
        .max_rows = self.lacking == ROWS ? pick(state, 80, 160) : 400,
        .max_outputs = 64,
        .max_context = 512,
        .kv_blocks = self.lacking == PAGES ? pick(state, 100, 140) : 700,
    };
    for (int32_t tenant = 0; tenant < self.tenants; tenant++) {
        self.of[tenant] = (habits){
            .longest_prompt = self.lacking == ROWS    ? pick(state, 40, 500)
                              : self.lacking == SLOTS ? pick(state, 1, 40)
                                                      : pick(state, 130, 250),
            .longest_reply = self.lacking == ROWS ? 1 : pick(state, 30, 120),
            .widest_request = one_in(state, 2) ? 1 : pick(state, 2, BACKLOG),
            .priorities = one_in(state, 2) ? 1 : 3,
            .top_priority = pick(state, -1000, 1000),
        };
    }
    self.stages = one_in(state, 4) ? 2 : 1;
    engine_settings settings = {.prefix_cache = true, .pipeline_parallel = self.stages};
    self.test = rig_open_with(self.limits, 0, settings);
    return self;
}

static void send(overload *self, int32_t tenant) {
    habits *own = &self->of[tenant];
    uint64_t *state = &self->state, request_id = self->test.clients.count + 1;
    int64_t priority = own->top_priority + pick(state, 0, own->priorities - 1);
    for (int32_t left = pick(state, 1, own->widest_request); left > 0; left--, own->open++) {
        generation request =
            rig_request(self->test.clients.count, pick(state, DIVIDE_UP(own->longest_prompt, 2), own->longest_prompt),
                        pick(state, DIVIDE_UP(own->longest_reply, 2), own->longest_reply));
        rig_add(&self->test, rig_sent_by(request, tenant, request_id, priority));
    }
}

/* As clients see it: prompts that were answered, tokens that came, and the context behind each of those. */
static void count_use(overload *self) {
    VEC_EACH (event, &self->test.events) {
        const generation *request = &self->test.clients.items[event->id].request;
        habits *own = &self->of[request->tenant];
        size_t use[] = {request->prompt_tokens, 1, DIVIDE_UP(request->tokens.count, PLAN_PAGE_TOKENS)};
        own->used += self->test.retired > WARM_UP_STEPS ? (double)use[self->lacking] : 0;
        own->open -= event->finish != FINISH_NONE;
    }
}

static void run(overload *self) {
    self->of[self->tenants] = (habits){.longest_prompt = 40, .longest_reply = 4, .widest_request = 1, .priorities = 1};
    while (self->test.retired < STEPS) {
        for (int32_t tenant = 0; tenant < self->tenants; tenant++) {
            while (self->of[tenant].open < BACKLOG) {
                send(self, tenant);
            }
        }
        if (self->of[self->tenants].open == 0 && one_in(&self->state, 20)) {
            send(self, self->tenants);
        }
        if (!rig_plan(&self->test) && rig_retire(&self->test)) {
            count_use(self);
        }
    }
    rig_drain(&self->test);
}

static void check_shares(const overload *self) {
    double total = 0;
    for (int32_t tenant = 0; tenant < self->tenants; tenant++) {
        total += self->of[tenant].used;
    }
    /* Rows are shared exactly but for one prompt. Slots and pages come in whole sequences. */
    double tolerance = self->lacking == ROWS ? 0.05 : 0.25;
    for (int32_t tenant = 0; tenant < self->tenants; tenant++) {
        ck_assert_double_eq_tol(self->of[tenant].used / (total / self->tenants), 1, tolerance);
    }
}

/* The steps that it would take with the model to itself, in the share of it that it uses most. In a pipeline
 * each step has only a part of the rows and of the decodes. */
static double work_of(const overload *self, const generation *request) {
    double reply = request->max_tokens + PLAN_STEPS_IN_FLIGHT;
    int32_t pages = DIVIDE_UP(request->prompt_tokens + request->max_tokens, PLAN_PAGE_TOKENS) + 1;
    double held = MAX_OF(1.0 / self->limits.max_sequences, (double)pages / self->limits.kv_blocks);
    return self->stages * MAX_OF((double)request->prompt_tokens / self->limits.max_rows, reply * held);
}

/* What its tenant had open in step `since`, and what that tenant then put before it by priority. */
static double work_before(const overload *self, const rig_client *client, uint64_t since) {
    double work = 0;
    VEC_EACH (other, &self->test.clients) {
        bool outranks = other->request.priority < client->request.priority;
        if (other->request.tenant == client->request.tenant && other->last_event_step >= since &&
            other->arrival_step <= (outranks ? client->first_event_step : since)) {
            work += work_of(self, &other->request);
        }
    }
    return work;
}

/* A tenant has an equal part of the model, and gives half of that to its oldest request. So a wait is at most twice as
 * long as first come, first served would make it in that part. A request's sequences take turns with other requests, so
 * each one's wait counts from when the one before it began. */
static void check_waits(const overload *self) {
    enum { POLITE_STEPS = 6, SLOWDOWN = 2 };
    double worst = 0;
    uint64_t polite_worst = 0;
    VEC_EACH (client, &self->test.clients) {
        bool follows =
            client != self->test.clients.items && client[-1].request.request_id == client->request.request_id;
        uint64_t since = follows ? MIN_OF(client[-1].first_event_step, client->first_event_step) : client->arrival_step;
        uint64_t wait = client->first_event_step - since;
        if (client->request.tenant == (uint64_t)self->tenants) {
            polite_worst = MAX_OF(polite_worst, wait);
        } else if (wait > POLITE_STEPS) {
            worst = MAX_OF(worst, (double)wait / ((self->tenants + 1) * work_before(self, client, since)));
        }
    }
    ck_assert_uint_le(polite_worst, POLITE_STEPS);
    ck_assert_double_le(worst, SLOWDOWN);
}

START_TEST(tenants_get_equal_shares_and_nobody_waits_without_bound) {
    overload self = begin(_i);
    run(&self);
    check_waits(&self);
    check_shares(&self);
    rig_close(&self.test);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("shares");
    TCase *tests = tcase_create("seeded");
    tcase_set_timeout(tests, 120);
    tcase_add_loop_test(tests, tenants_get_equal_shares_and_nobody_waits_without_bound, 0,
                        seed_count(SEEDS, LONG_SEEDS));
    suite_add_tcase(suite, tests);
    return suite;
}
