/* The rendezvous as the calling rank sees it, with both sides on one loop. Every test ends with nothing left on it. */
#include <netinet/in.h>
#include <signal.h>
#include <unistd.h>

#include "daemon/net/rendezvous.h"
#include "lib/base/log.h"
#include "tests/unit/unit.h"

enum { RANKS = 3, PATIENT_MS = 30000, HASTY_MS = 150 };

typedef struct {
    rendezvous *meeting;
    bool joined;
    strbuf gathered;
    status error;
} party;

static uv_loop_t loop;
static party parties[RANKS];
static int listener; /* bound, so the port is ours, but it refuses callers until the leader starts */
static net_address address;

static void on_joined(void *context) {
    ((party *)context)->joined = true;
}

static void on_gathered(void *context, str all) {
    strbuf_add(&((party *)context)->gathered, all);
}

static void on_failed(void *context, status cause) {
    party *self = context;
    status_free(self->error);
    self->error = cause;
}

static void start(int32_t rank, uint8_t secret, uint64_t timeout_ms) {
    rendezvous_options options = {
        .own = {{secret}, {.version = PROTOCOL_VERSION, .rank = rank, .world_size = RANKS}},
        .listener = rank == 0 ? dup(listener) : -1,
        .leader = address,
        .join_timeout_ms = timeout_ms,
        .context = &parties[rank],
        .joined = on_joined,
        .gathered = on_gathered,
        .failed = on_failed,
    };
    expect_ok(rendezvous_start(&parties[rank].meeting, &loop, &options));
}

#define RUN_UNTIL(condition)                                                                                           \
    while (!(condition)) {                                                                                             \
        uv_run(&loop, UV_RUN_NOWAIT);                                                                                  \
        usleep(1000);                                                                                                  \
    }

static void expect_failure(int32_t rank, const char *fragment) {
    RUN_UNTIL(parties[rank].error)
    expect_error(parties[rank].error, fragment);
    rendezvous_close(parties[rank].meeting);
    parties[rank] = (party){0};
}

static void set_up(void) {
    signal(SIGPIPE, SIG_IGN);
    log_setup("test", LOG_LEVEL_ERROR);
    uint8_t unused[MESSAGE_DIGEST_BYTES];
    expect_ok(credentials_load_secret(unused, NULL));
    ck_assert_int_eq(uv_loop_init(&loop), 0);
    listener = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ck_assert_int_eq(bind(listener, (struct sockaddr *)&loopback, sizeof loopback), 0);
    address = address_of_socket(listener);
}

static void tear_down(void) {
    for (party *self = parties; self < parties + RANKS; self++) {
        expect_ok(self->error);
        rendezvous_close(self->meeting);
        strbuf_free(&self->gathered);
    }
    close(listener);
    uv_run(&loop, UV_RUN_DEFAULT);
    ck_assert_int_eq(uv_loop_close(&loop), 0);
}

START_TEST(ranks_may_start_before_the_leader_and_gather_in_rank_order) {
    start(2, 7, PATIENT_MS);
    start(1, 7, HASTY_MS);
    expect_failure(1, "within 0.15 s (world.join_timeout_seconds): connection refused");
    start(0, 7, PATIENT_MS);
    start(1, 7, PATIENT_MS);
    RUN_UNTIL(parties[0].joined && parties[1].joined && parties[2].joined)
    rendezvous_gather(parties[2].meeting, STR("cc"));
    rendezvous_gather(parties[0].meeting, STR("aa"));
    rendezvous_gather(parties[1].meeting, STR("bb"));
    for (party *self = parties; self < parties + RANKS; self++) {
        RUN_UNTIL(self->gathered.len)
        ck_assert_str_eq(self->gathered.ptr, "aabbcc");
    }
}
END_TEST

START_TEST(a_rank_with_the_wrong_secret_is_told_so_and_takes_no_place) {
    start(0, 7, PATIENT_MS);
    start(1, 8, PATIENT_MS);
    expect_failure(1, "turned this rank away: it has the wrong secret");
    start(1, 7, PATIENT_MS);
    start(2, 7, PATIENT_MS);
    RUN_UNTIL(parties[0].joined)
}
END_TEST

START_TEST(the_leader_names_the_ranks_that_never_came) {
    start(0, 7, HASTY_MS);
    expect_failure(0, "rank 1, rank 2 did not join within 0.15 s");
}
END_TEST

START_TEST(a_silent_listener_does_not_hold_a_rank_past_its_deadline) {
    ck_assert_int_eq(listen(listener, 1), 0);
    start(1, 7, HASTY_MS);
    expect_failure(1, "it does not answer");
}
END_TEST

static void forget_link(void *context, status cause) {
    *(net_link **)context = NULL;
    status_free(cause);
}

static status reflect(void *context, message *incoming) {
    link_send(*(net_link **)context, incoming);
    return STATUS_OK;
}

START_TEST(a_listener_cannot_pass_off_the_callers_proof_as_its_own) {
    ck_assert_int_eq(listen(listener, 1), 0);
    start(1, 7, PATIENT_MS);
    uv_run(&loop, UV_RUN_NOWAIT);
    net_link *link;
    link = link_adopt(&loop, accept(listener, NULL, NULL), &(link_handler){&link, reflect, forget_link, 512});
    link_send(link, &(message){.type = MESSAGE_CHALLENGE});
    RUN_UNTIL(parties[1].error)
    link_close(link);
    expect_failure(1, "does not know the secret");
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("rendezvous");
    TCase *tests = tcase_create("rendezvous");
    tcase_set_timeout(tests, 60);
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_test(tests, ranks_may_start_before_the_leader_and_gather_in_rank_order);
    tcase_add_test(tests, a_rank_with_the_wrong_secret_is_told_so_and_takes_no_place);
    tcase_add_test(tests, the_leader_names_the_ranks_that_never_came);
    tcase_add_test(tests, a_silent_listener_does_not_hold_a_rank_past_its_deadline);
    tcase_add_test(tests, a_listener_cannot_pass_off_the_callers_proof_as_its_own);
    suite_add_tcase(suite, tests);
    return suite;
}
