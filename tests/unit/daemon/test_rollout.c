/* The dispatcher and the rollout together, on made-up worlds that start, fail, give up and stop at any moment. Their
 * "model" gives each token as a function of the version and the tokens before it, so a reply that mixes versions, or
 * misses or repeats a token, differs from that of an undisturbed run. */
#include "daemon/cluster/rollout.h"
#include "lib/base/log.h"
#include "tests/unit/unit.h"

enum { MOST_SEATS = 4, SLOTS = 4, REQUESTS = 24, CHOICES = 2, VERSIONS = 3, HARMLESS = 1000, NO_END = 100000 };

/* ck_assert writes to a file even when it holds, which is too slow for each token. */
#define EXPECT(condition) ((condition) ? (void)0 : (void)ck_abort_msg("not so: %s", #condition))

typedef struct {
    enum { FAKE_NONE, FAKE_STARTING, FAKE_READY, FAKE_STOPPING } state;
    bool may_restart;
    const served_model *model;
    VEC(generation) queue;
    generation_event_vec in_flight; /* reported, and not yet heard */
    int falls;
} fake_world;

typedef struct {
    uint64_t id; /* 0 while it is paused, and once it has ended */
    int32_vec tokens;
    bool has_ended;
} fake_choice;

typedef struct {
    routed_request *routed; /* NULL if this one is free */
    const served_model *model;
    int32_t length, poison_at; /* ranks fall when they are to generate token number `poison_at` */
    fake_choice choices[CHOICES];
    int choice_count;
} fake_request;

static served_model models[VERSIONS];
static dispatcher work;
static rollout plan;
static fake_world worlds[MOST_SEATS];
static fake_request requests[REQUESTS];
static unsigned seed;
static uint64_t next_id;
static bool has_room_for_twin, is_dead;
static int finishes[FINISH_WEIGHTS_LOST + 1], outcomes[ROLLOUT_NONE_LEFT + 1], stops;
static const served_model *broken_model; /* no world starts on it */
static int32_t broken_seat;              /* nor in this one */

static int below(int bound) {
    return rand_r(&seed) % MAX_OF(bound, 1);
}

static int32_t token_after(const int32_vec *tokens, const served_model *model) {
    return (tokens->items[tokens->count - 1] * 31 + (int32_t)(model - models) + 1) % 100003;
}

/* The worlds. */

static void on_send(void *context, int32_t seat, const message *outgoing) {
    (void)context;
    fake_world *self = &worlds[seat];
    EXPECT(self->state == FAKE_READY);
    if (outgoing->type == MESSAGE_SUBMIT) {
        VEC_PUSH(&self->queue, generation_copy(&outgoing->request));
    }
    VEC_EACH (each, &self->queue) {
        each->max_tokens = outgoing->type == MESSAGE_CANCEL && each->id == outgoing->id ? 0 : each->max_tokens;
    }
}

static void drop_ranks(fake_world *self) {
    VEC_EACH (each, &self->queue) {
        generation_free(each);
    }
    VEC_FREE(&self->queue);
    VEC_FREE(&self->in_flight);
}

static void on_start(void *context, int32_t seat, const served_model *model, bool retries) {
    (void)context;
    EXPECT(worlds[seat].state == FAKE_NONE);
    EXPECT(work.routes || has_room_for_twin || worlds[1 - seat].state == FAKE_NONE);
    worlds[seat] = (fake_world){FAKE_STARTING, retries, model, .falls = worlds[seat].falls};
}

static void on_stop(void *context, int32_t seat) {
    (void)context;
    EXPECT(worlds[seat].state == FAKE_STARTING || worlds[seat].state == FAKE_READY);
    /* An update takes out one replica at a time, and never the last that is ready while another recovers. */
    if (plan.change != CHANGE_SLEEP && worlds[seat].state == FAKE_READY) {
        int ready = 0, starting = 0;
        for (int32_t other = 0; other < work.seat_count; other++) {
            ready += other != seat && worlds[other].state == FAKE_READY;
            starting += worlds[other].state == FAKE_STARTING;
        }
        EXPECT(ready > 0 || starting == 0);
    }
    drop_ranks(&worlds[seat]);
    worlds[seat].state = FAKE_STOPPING;
    stops++;
}

static void fall(int32_t seat, bool gives_up) {
    fake_world *self = &worlds[seat];
    bool blames = self->state == FAKE_READY;
    drop_ranks(self);
    self->falls++;
    self->state = gives_up || !self->may_restart ? FAKE_STOPPING : FAKE_STARTING;
    dispatcher_seat_fell(&work, seat, blames, false);
    if (self->state == FAKE_STOPPING) {
        rollout_seat_gave_up(&plan, seat, "made up");
    }
}

static void become_ready(int32_t seat) {
    worlds[seat].state = FAKE_READY;
    worlds[seat].may_restart = true;
    /* The memory holds two at most. */
    rollout_seat_ready(&plan, seat, has_room_for_twin && (work.routes || worlds[1 - seat].state == FAKE_NONE));
    dispatcher_seat_ready(&work, seat, &(plan_limits){.max_sequences = SLOTS});
}

/* False if a generation brings the ranks down. */
static bool run_step(fake_world *self) {
    size_t kept = 0, running = 0;
    bool survives = true;
    VEC_EACH (each, &self->queue) {
        int32_t generated = (int32_t)each->tokens.count - each->prompt_tokens;
        if (generated < each->max_tokens && running++ < SLOTS) {
            survives &= generated != each->min_tokens;
            int32_t token = token_after(&each->tokens, self->model);
            VEC_PUSH(&each->tokens, token);
            finish_reason finish = ++generated == each->max_tokens ? FINISH_LENGTH : FINISH_NONE;
            VEC_PUSH(&self->in_flight, (generation_event){each->id, EVENT_TOKEN, finish, .token = token});
        }
        if (generated < each->max_tokens) {
            self->queue.items[kept++] = *each;
        } else {
            generation_free(each);
        }
    }
    self->queue.count = kept;
    return survives;
}

/* The clients. */

static void submit(fake_request *request, fake_choice *choice) {
    choice->id = ++next_id;
    generation made = {.id = choice->id, .tokens = choice->tokens, .prompt_tokens = 1, .max_tokens = request->length};
    made.min_tokens = request->poison_at;
    made.request_id = (uint64_t)(request - requests);
    dispatcher_submit(&work, request->routed, &made, NULL);
}

static fake_request *open_request(int choices, int32_t length, int32_t poison_at) {
    for (fake_request *request = requests; request != requests + REQUESTS; request++) {
        if (!request->routed) {
            *request = (fake_request){dispatcher_open_request(&work), NULL, length, poison_at, .choice_count = choices};
            int32_t prompt = below(1000);
            for (int at = 0; at < choices; at++) {
                VEC_PUSH(&request->choices[at].tokens, prompt);
                submit(request, &request->choices[at]);
            }
            return request;
        }
    }
    return NULL;
}

static void close_request(fake_request *request) {
    for (int at = 0; at < request->choice_count; at++) {
        dispatcher_cancel(&work, request->choices[at].id);
        VEC_FREE(&request->choices[at].tokens);
    }
    dispatcher_close_request(request->routed);
    *request = (fake_request){0};
}

static void take_event(fake_request *request, fake_choice *choice, const generation_event *event) {
    if (event->kind == EVENT_TOKEN) {
        request->model = request->model ? request->model : request->routed->model;
        EXPECT(event->token == token_after(&choice->tokens, request->model));
        VEC_PUSH(&choice->tokens, event->token);
    }
    if (!event->finish) {
        return;
    }
    EXPECT(event->finish != FINISH_LENGTH || choice->tokens.count == (size_t)request->length + 1);
    choice->has_ended = true;
    choice->id = 0;
    if (event->finish != FINISH_LENGTH ||
        (request->choices[0].has_ended && request->choices[request->choice_count - 1].has_ended)) {
        finishes[event->finish]++;
        close_request(request);
    }
}

static void deliver(generation_event_vec events) {
    VEC_EACH (event, &events) {
        for (fake_request *request = requests; request != requests + REQUESTS; request++) {
            for (int at = 0; at < request->choice_count; at++) {
                if (request->choices[at].id == event->id) {
                    take_event(request, &request->choices[at], event);
                }
            }
        }
    }
    VEC_FREE(&events);
}

static int open_requests(void) {
    int count = 0;
    for (int at = 0; at < REQUESTS; at++) {
        count += requests[at].routed != NULL;
    }
    return count;
}

static void resume(fake_request *request) {
    for (fake_choice *choice = request->choices; choice != request->choices + request->choice_count; choice++) {
        if (!choice->id && !choice->has_ended) {
            submit(request, choice);
        }
    }
}

static void pause_choice(fake_choice *choice) {
    dispatcher_cancel(&work, choice->id);
    choice->id = 0;
}

/* Time. */

/* A report is heard one turn after its step, so it may hold events of generations that have moved since. */
static void turn_of(int32_t seat) {
    fake_world *self = &worlds[seat];
    if (self->state == FAKE_STOPPING) {
        self->state = FAKE_NONE;
        rollout_seat_stopped(&plan, seat);
    } else if (self->state == FAKE_STARTING && (self->model == broken_model || seat == broken_seat)) {
        fall(seat, true);
    } else if (self->state == FAKE_STARTING) {
        become_ready(seat);
    } else if (self->state == FAKE_READY) {
        generation_event_vec heard = self->in_flight;
        self->in_flight = (generation_event_vec){0};
        dispatcher_hear(&work, seat, &heard, self->queue.count > SLOTS ? self->queue.count - SLOTS : 0);
        deliver(heard);
        if (!run_step(self)) {
            fall(seat, false);
        }
    }
}

static void tick(void) {
    dispatcher_balance(&work, 100);
    router_change change = plan.change;
    rollout_news news = rollout_advance(&plan);
    outcomes[news]++;
    is_dead |= news == ROLLOUT_NONE_LEFT;
    EXPECT(news < ROLLOUT_CHANGE_FAILED || plan.cause);
    for (int32_t seat = 0; (news == ROLLOUT_CHANGED || news == ROLLOUT_CHANGE_FAILED) && seat < work.seat_count;
         seat++) {
        /* From now on the other version's files may be closed. */
        EXPECT(worlds[seat].state == FAKE_NONE || worlds[seat].model == plan.model);
        EXPECT(worlds[seat].state == FAKE_NONE || change != CHANGE_SLEEP);
    }
    generation_event_vec endings = work.endings;
    work.endings = (generation_event_vec){0};
    deliver(endings);
}

static void run_round(void) {
    for (int32_t seat = 0; seat < work.seat_count; seat++) {
        turn_of(seat);
    }
    tick();
}

static void run_rounds(int count) {
    while (count--) {
        run_round();
    }
}

static void finish_change(void) {
    for (int round = 0; plan.change != CHANGE_NONE && !is_dead; round++) {
        ck_assert_int_lt(round, 2000);
        run_round();
    }
}

static void begin(int32_t replicas) {
    memset(worlds, 0, sizeof worlds);
    memset(finishes, 0, sizeof finishes);
    memset(outcomes, 0, sizeof outcomes);
    is_dead = false;
    broken_model = NULL;
    broken_seat = -1;
    work = (dispatcher){.send = on_send};
    dispatcher_init(&work, replicas);
    plan = (rollout){&work, NULL, on_start, on_stop, .model = models};
    rollout_begin(&plan);
    run_round();
}

static void end(void) {
    for (int at = 0; at < REQUESTS; at++) {
        if (requests[at].routed) {
            close_request(&requests[at]);
        }
    }
    for (int32_t seat = 0; seat < MOST_SEATS; seat++) {
        drop_ranks(&worlds[seat]);
    }
    dispatcher_free(&work);
    rollout_free(&plan);
}

static void update_to(const served_model *model) {
    rollout_update(&plan, model);
    rollout_approve(&plan, NULL);
}

static int count_ready(const served_model *model) {
    int count = 0;
    for (int32_t seat = 0; seat < work.seat_count; seat++) {
        count += worlds[seat].state == FAKE_READY && worlds[seat].model == model;
    }
    return count;
}

/* The tests. */

static void begin_some_change(void) {
    if (plan.change == CHANGE_UPDATE && !plan.is_approved) {
        rollout_approve(&plan, below(8) ? NULL : "made up");
    } else if (plan.change != CHANGE_NONE) {
        return;
    } else if (below(2)) {
        rollout_update(&plan, &models[(plan.model - models + 1 + below(2)) % VERSIONS]);
    } else if (below(plan.is_asleep ? 8 : 2)) {
        rollout_wake(&plan);
    } else {
        rollout_sleep(&plan);
    }
}

static void do_something(bool worlds_give_up) {
    int32_t seat = below(work.seat_count);
    fake_request *request = &requests[below(REQUESTS)];
    int luck = below(200);
    if (luck < 130) {
        turn_of(seat);
    } else if (luck < 165) {
        tick();
    } else if (luck < 177) {
        open_request(1 + below(CHOICES), 1 + below(20), HARMLESS);
    } else if (luck < 180 && request->routed) {
        pause_choice(&request->choices[below(request->choice_count)]);
    } else if (luck < 192) {
        resume(request);
    } else if (luck < 193 && request->routed) {
        close_request(request);
    } else if (luck < 194) {
        work.seats[seat].is_in_doubt = work.seats[seat].is_ready && below(2);
    } else if (luck < 197) {
        begin_some_change();
    } else if (worlds[seat].state == FAKE_STARTING || (worlds[seat].state == FAKE_READY && below(2))) {
        fall(seat, worlds_give_up && below(3) == 0);
    }
}

/* Whatever has happened, once the faults end every request is answered and every change ends. */
START_TEST(any_order_of_events_gives_right_tokens_and_ends) {
    int32_t replicas = 1 + _i % MOST_SEATS;
    bool worlds_give_up = _i / MOST_SEATS;
    int answered = 0, changes = 0, failed_changes = 0;
    for (unsigned run = 0; run < 150; run++) {
        seed = run;
        has_room_for_twin = run % 2;
        begin(replicas);
        for (int step = 0; step < 4000 && !is_dead; step++) {
            do_something(worlds_give_up);
        }
        for (int round = 0; !is_dead && (open_requests() || plan.change != CHANGE_NONE); round++) {
            EXPECT(round < 2000);
            if (plan.change == CHANGE_UPDATE && !plan.is_approved) {
                rollout_approve(&plan, NULL);
            } else if (plan.change == CHANGE_NONE && plan.is_asleep) {
                rollout_wake(&plan);
            }
            resume(&requests[round % REQUESTS]);
            work.seats[round % work.seat_count].is_in_doubt = false;
            run_round();
        }
        if (!worlds_give_up) {
            ck_assert_msg(!is_dead && !finishes[FINISH_WEIGHTS_LOST], "run %u", run);
            run_rounds(3);
            ck_assert_int_eq(count_ready(plan.model), plan.is_asleep ? 0 : replicas);
        }
        answered += finishes[FINISH_LENGTH];
        changes += outcomes[ROLLOUT_CHANGED];
        failed_changes += outcomes[ROLLOUT_CHANGE_FAILED];
        end();
    }
    ck_assert(answered > 2000 && changes > 200 && failed_changes > 20);
}
END_TEST

START_TEST(streams_go_on_elsewhere_before_their_replica_is_back) {
    begin(2);
    for (int count = 0; count < SLOTS; count++) {
        open_request(1, 20, HARMLESS);
    }
    run_rounds(2 * BLAME_CLEARING_TOKENS);
    fall(0, false);
    ck_assert_uint_eq(work.failovers, SLOTS / 2);
    for (int step = 0; step < 20; step++) {
        turn_of(1);
    }
    ck_assert_int_eq(finishes[FINISH_LENGTH], SLOTS);
    end();
}
END_TEST

START_TEST(a_request_that_kills_ranks_fails_alone_and_reaches_two_replicas_at_most) {
    int32_t replicas = 2 + _i % 3, poison_at = _i / 3 ? 10 : 0;
    for (unsigned run = 0; run < 300; run++) {
        seed = run;
        begin(replicas);
        int innocents = below(REQUESTS - 1);
        for (int count = 0; count <= innocents; count++) {
            open_request(1 + below(CHOICES), 30, count == innocents / 2 ? poison_at : HARMLESS);
        }
        for (int step = 0; open_requests(); step++) {
            EXPECT(step < 20000);
            turn_of(below(replicas));
            tick();
        }
        ck_assert_int_eq(finishes[FINISH_FAULTS], 1);
        ck_assert_int_eq(finishes[FINISH_LENGTH], innocents);
        int touched = 0;
        for (int32_t seat = 0; seat < replicas; seat++) {
            touched += worlds[seat].falls > 0;
        }
        /* One that falls only after it was cleared has been sent on like any stream. */
        ck_assert_msg(touched <= (poison_at ? 2 : MIN_OF(2, replicas - 1)), "run %u: %d replicas fell", run, touched);
        end();
    }
}
END_TEST

START_TEST(an_idle_replica_takes_over_from_a_queue) {
    begin(2);
    fall(1, false);
    for (int count = 0; count < 2 * SLOTS; count++) {
        open_request(1, NO_END, HARMLESS * NO_END);
    }
    run_rounds(4);
    for (int at = 0; at < 2 * SLOTS; at++) {
        ck_assert_uint_gt(requests[at].choices[0].tokens.count, 1);
    }
    end();
}
END_TEST

START_TEST(a_single_replica_serves_both_versions_only_if_it_has_room) {
    has_room_for_twin = _i;
    begin(1);
    for (int version = 1; version < VERSIONS; version++) {
        const fake_request *early = open_request(1, 50, HARMLESS);
        run_rounds(3);
        update_to(&models[version]);
        run_rounds(3);
        const fake_request *late = open_request(1, 500, HARMLESS);
        run_rounds(3);
        ck_assert_ptr_eq(early->model, &models[version - 1]);
        ck_assert_ptr_eq(late->model, has_room_for_twin ? &models[version] : NULL);
        finish_change();
        run_rounds(3);
        ck_assert_int_eq(finishes[FINISH_LENGTH], 2 * version - 1);
        ck_assert_ptr_eq(late->model, &models[version]);
        run_rounds(500);
    }
    end();
}
END_TEST

START_TEST(weights_that_do_not_start_cost_one_restart_and_no_request) {
    int32_t replicas = 1 + _i;
    begin(replicas);
    open_request(1, 10, HARMLESS);
    broken_model = &models[1];
    update_to(broken_model);
    run_round();
    open_request(1, 10, HARMLESS);
    finish_change();
    run_rounds(20);
    ck_assert_int_eq(outcomes[ROLLOUT_CHANGE_FAILED], 1);
    ck_assert_int_eq(stops, 1);
    ck_assert_int_eq(count_ready(&models[0]), replicas);
    ck_assert_int_eq(finishes[FINISH_LENGTH], 2);
    end();
}
END_TEST

START_TEST(a_broken_replica_is_left_out_of_an_update_and_tried_again_later) {
    begin(3);
    broken_seat = 1;
    update_to(&models[1]);
    finish_change();
    run_rounds(3);
    ck_assert_ptr_eq(plan.model, &models[1]);
    ck_assert_int_eq(count_ready(&models[1]), 2);
    ck_assert_str_eq(plan.seats[1].cause, "made up");
    broken_seat = -1;
    rollout_wake(&plan);
    run_rounds(2);
    ck_assert_int_eq(count_ready(&models[1]), 3);
    ck_assert_ptr_null(plan.seats[1].cause);
    end();
}
END_TEST

START_TEST(a_wake_up_that_fails_leaves_it_asleep) {
    begin(2);
    rollout_sleep(&plan);
    finish_change();
    open_request(1, 5, HARMLESS);
    broken_model = &models[0];
    rollout_wake(&plan);
    finish_change();
    ck_assert(plan.is_asleep && !is_dead && outcomes[ROLLOUT_CHANGE_FAILED] == 1);
    update_to(&models[1]);
    finish_change();
    rollout_wake(&plan);
    run_rounds(10);
    ck_assert_int_eq(count_ready(&models[1]), 2);
    ck_assert_int_eq(finishes[FINISH_LENGTH], 1);
    end();
}
END_TEST

/* The front's queue resumes the paused choice only once the request that has its place has ended. */
START_TEST(a_paused_choice_does_not_block_a_drain_for_ever) {
    begin(1);
    fake_request *paused = open_request(1, 10, HARMLESS);
    run_rounds(3);
    _i ? rollout_sleep(&plan) : update_to(&models[1]);
    tick();
    pause_choice(paused->choices);
    open_request(1, 5, HARMLESS);
    run_rounds(10);
    ck_assert_int_eq(finishes[FINISH_LENGTH], 1);
    resume(paused);
    finish_change();
    ck_assert_int_eq(finishes[FINISH_LENGTH], 2);
    end();
}
END_TEST

Suite *unit_suite(void) {
    log_setup("test", LOG_LEVEL_ERROR + 1); /* thousands of failures are meant */
    Suite *suite = suite_create("rollout");
    TCase *tests = tcase_create("worlds");
    tcase_set_timeout(tests, 120);
    tcase_add_loop_test(tests, any_order_of_events_gives_right_tokens_and_ends, 0, 2 * MOST_SEATS);
    tcase_add_test(tests, streams_go_on_elsewhere_before_their_replica_is_back);
    tcase_add_loop_test(tests, a_request_that_kills_ranks_fails_alone_and_reaches_two_replicas_at_most, 0, 6);
    tcase_add_test(tests, an_idle_replica_takes_over_from_a_queue);
    tcase_add_loop_test(tests, a_single_replica_serves_both_versions_only_if_it_has_room, 0, 2);
    tcase_add_loop_test(tests, weights_that_do_not_start_cost_one_restart_and_no_request, 0, 3);
    tcase_add_test(tests, a_broken_replica_is_left_out_of_an_update_and_tried_again_later);
    tcase_add_test(tests, a_wake_up_that_fails_leaves_it_asleep);
    tcase_add_loop_test(tests, a_paused_choice_does_not_block_a_drain_for_ever, 0, 2);
    suite_add_tcase(suite, tests);
    return suite;
}
