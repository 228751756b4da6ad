/* How a plan's blocks reach a backend when the KV cache has groups or states. */
#include "lib/base/mem.h"
#include "lib/model/step.h"
#include "tests/unit/model/llama.h"
#include "tests/unit/unit.h"

static const transformer_shape SHAPE = {.layers = 1,
                                        .hidden_size = 64,
                                        .mlp_size = 64,
                                        .vocab_size = 64,
                                        .q_heads = 1,
                                        .kv_heads = 1,
                                        .head_dim = 64,
                                        .max_context = 1024};
static const plan_limits LIMITS = {.max_sequences = 2,
                                   .max_rows = 64,
                                   .max_outputs = 2,
                                   .max_context = 1024,
                                   .kv_blocks = 100,
                                   .group_count = 2,
                                   .groups = {{PLAN_GROUP_WINDOW, 40, 3}, {PLAN_GROUP_FULL, 0, 2}}};

enum { TENTATIVE_ROWS = 4 };

static plan_limits limits;
static step_plan plan;
static batch_state submitted_states[2];
static batch_sequence submitted[2];

static status keep_sequences(backend *device, const batch *step) {
    (void)device;
    memcpy(submitted, step->sequences, sizeof submitted);
    if (step->states) {
        memcpy(submitted_states, step->states, sizeof submitted_states);
    }
    return STATUS_OK;
}

static void add(int32_t position, int32_t rows, int32_t blocks) {
    plan_sequence sequence = {(int32_t)plan.sequences.count, position, rows, .block_count = blocks};
    VEC_PUSH(&plan.sequences, sequence);
    for (int32_t row = 0; row < rows; row++) {
        VEC_PUSH(&plan.tokens, 0);
    }
    for (int32_t block = 0; block < blocks; block++) {
        VEC_PUSH(&plan.blocks, block);
    }
}

/* Position 200 sees 161 to 200, which lie in pages 5 and 6 of 7. Rows 70 to 99 see pages 0 to 3, from position 31. */
static void start(void) {
    limits = LIMITS;
    add(200, 1, 2 * 3 + 7 * 2);
    add(70, 30, 4 * 3 + 4 * 2);
}

/* The first sequence starts and takes a snapshot. The second goes on from one, after 3 pages and its own state. */
static void start_with_states(void) {
    limits = LIMITS;
    limits.group_count = 1;
    limits.groups[0] = (plan_group){PLAN_GROUP_FULL, 0, 1};
    limits.state_blocks = 5;
    add(0, 40, 2 + 2 * 5);
    VEC_PUSH(&plan.states, (plan_state){PLAN_NO_STATE, .saves = {{40, 0}, {32, 1}}});
    add(64, 3, 3 + 2 * 5);
    VEC_PUSH(&plan.states, (plan_state){1, .saves = {{1, 0}}});
}

static void finish(void) {
    step_plan_free(&plan);
}

static status submit(void) {
    static const backend_interface KEEPER = {.submit = keep_sequences};
    network net = {.interface = &KEEPER, .model = llama_of(SHAPE), .part.tp_size = 1, .tentative_rows = TENTATIVE_ROWS};
    step_staging staging;
    step_staging_init(&staging, &net, &limits, NULL, NULL);
    status error = step_submit(&staging, &net, &plan);
    step_staging_free(&staging);
    return error;
}

START_TEST(each_groups_first_live_page_follows_the_group_before) {
    expect_ok(submit());
    ck_assert_int_eq(submitted[0].origins[0] + 5 * 3, 0);
    ck_assert_int_eq(submitted[0].origins[1], 6);
    ck_assert_int_eq(submitted[1].origins[0], 20);
    ck_assert_int_eq(submitted[1].origins[1], 32);
}
END_TEST

START_TEST(a_list_with_other_pages_than_the_live_ones_is_refused) {
    plan.sequences.items[1].position++;
    expect_error(submit(), "counts of blocks");
    plan.sequences.items[1].position--;
    plan.blocks.count--;
    expect_error(submit(), "shares");
}
END_TEST

START_TEST(a_block_outside_the_pool_is_refused) {
    plan.blocks.items[25] = _i ? LIMITS.kv_blocks : -1;
    expect_error(submit(), "tokens or blocks");
}
END_TEST

START_TEST(a_state_is_named_by_its_first_block_in_the_batch) {
    expect_ok(submit());
    static const batch_state EXPECTED[] = {{BATCH_NO_STATE, .saves = {{40, 2}, {32, 7}}}, {20, .saves = {{1, 15}}}};
    ck_assert_mem_eq(submitted_states, EXPECTED, sizeof EXPECTED);
}
END_TEST

START_TEST(a_state_outside_the_sequences_share_or_rows_is_refused) {
    plan_state *first = &plan.states.items[0], *second = first + 1;
    const struct {
        int32_t *field, value;
    } mistakes[] = {
        {&first->from, 0},
        {&second->from, PLAN_NO_STATE},
        {&second->from, 2},
        {&first->saves[1].to, 2},
        {&first->saves[1].to, -1},
        {&first->saves[1].to, 0},
        {&second->saves[0].rows, 4},
        {&first->from_tentative, 1},
        {&second->from_tentative, TENTATIVE_ROWS + 1},
        {&second->from_absorbed, 1},
        {&first->tentative, 1},
        {&second->tentative, 2},
        {&second->saves[1].rows, -1},
        {&plan.sequences.items[0].block_count, 11},
        {&plan.sequences.items[0].block_count, -3},
    };
    for (size_t index = 0; index < COUNT_OF(mistakes); index++) {
        int32_t right = *mistakes[index].field;
        *mistakes[index].field = mistakes[index].value;
        expect_error(submit(), "states");
        *mistakes[index].field = right;
    }
    plan.states.count--;
    expect_error(submit(), "counts");
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("from a plan to a batch");
    TCase *tests = tcase_create("blocks");
    tcase_add_checked_fixture(tests, start, finish);
    tcase_add_test(tests, each_groups_first_live_page_follows_the_group_before);
    tcase_add_test(tests, a_list_with_other_pages_than_the_live_ones_is_refused);
    tcase_add_loop_test(tests, a_block_outside_the_pool_is_refused, 0, 2);
    suite_add_tcase(suite, tests);
    tests = tcase_create("states");
    tcase_add_checked_fixture(tests, start_with_states, finish);
    tcase_add_test(tests, a_state_is_named_by_its_first_block_in_the_batch);
    tcase_add_test(tests, a_state_outside_the_sequences_share_or_rows_is_refused);
    suite_add_tcase(suite, tests);
    return suite;
}
