/* What a drafter adds to a rank's memory plan, and the batches that a plan gives it. */
#include "lib/base/mem.h"
#include "lib/model/folder.h"
#include "lib/model/step.h"
#include "tests/unit/model/llama.h"
#include "tests/unit/unit.h"

#define GIB (1024 * MIB)

static const transformer_shape LLAMA_8B = {.layers = 32,
                                           .hidden_size = 4096,
                                           .mlp_size = 14336,
                                           .vocab_size = 128256,
                                           .q_heads = 32,
                                           .kv_heads = 8,
                                           .head_dim = 128,
                                           .max_context = 4096};
/* One of its layers has so many weights, and so many bytes of KV in a page. */
#define LAYER_WEIGHTS ((size_t)218112000)
#define LAYER_PAGE_BYTES ((size_t)128 << 10)
#define TABLE_WEIGHTS ((size_t)128256 * 4096)

enum { BLOCK_ROWS = 8, MASK_TOKEN = 99, NEXT_TOKEN = 77 };

static architecture *target, *drafter;
static budget memory;
static step_plan plan;
static step_staging staging;
static network net;

/* One layer of the target's shape. DFlash has three, of which two are causal. */
static void make_drafter(drafter_kind kind) {
    transformer_shape shape = LLAMA_8B;
    shape.layers = kind == DRAFTER_DFLASH ? 3 : 1;
    model_spec *spec = &llama_of(shape)->spec;
    spec->drafter = (drafter_spec){.kind = kind, .target_size = shape.hidden_size, .head_tokens = shape.vocab_size};
    spec->drafter.layout = kind == DRAFTER_MTP ? LAYOUT_MTP_QWEN : LAYOUT_FAMILY;
    if (kind == DRAFTER_DFLASH) {
        spec->drafter.layout = LAYOUT_DFLASH;
        spec->drafter.tap_count = 1;
        spec->drafter.block_rows = BLOCK_ROWS;
        spec->drafter.mask_token = MASK_TOKEN;
        spec->layers[2].mixer.attention.sees_block = true;
    }
    target = llama_of(LLAMA_8B);
    drafter = model_declare(spec);
    drafter->weight_type = DTYPE_BF16;
    drafter->borrows_embedding = drafter->borrows_head = kind != DRAFTER_MODEL;
}

static budget plan_stage(const architecture *with, int32_t stages, int32_t stage) {
    budget out;
    shard part;
    budget_request request = {.settings = {.max_sequences = 4, .max_batch_tokens = 24}, .drafter = with};
    expect_ok(shard_make(&part, target, (shard_grid){1, stages, 0, 0}, stage));
    expect_ok(budget_make(&out, target, &part, BACKEND_CUDA, &request, 80 * GIB));
    return out;
}

static void finish(void) {
    step_staging_free(&staging);
    step_plan_free(&plan);
    free(drafter);
    staging = (step_staging){0};
}

START_TEST(an_mtp_layer_takes_no_memory_for_what_it_borrows) {
    make_drafter(DRAFTER_MTP);
    size_t own_bytes = 2 * (LAYER_WEIGHTS + 2 * (size_t)4096 * 4096 + 3 * (size_t)4096);
    budget with = plan_stage(drafter, 1, 0), without = plan_stage(NULL, 1, 0);
    ck_assert_uint_eq(with.weight_bytes - without.weight_bytes, own_bytes);
    ck_assert_uint_eq(budget_page_bytes(&with), 33 * LAYER_PAGE_BYTES);
    ck_assert_uint_lt(with.buffer_bytes - without.buffer_bytes, MIB);

    budget first = plan_stage(drafter, 2, 0), last = plan_stage(drafter, 2, 1);
    ck_assert_uint_eq(first.drafter_bytes, 0);
    ck_assert_uint_eq(last.drafter_bytes, own_bytes + 2 * TABLE_WEIGHTS);
    ck_assert_mem_eq(&first.limits.drafter, &last.limits.drafter, sizeof first.limits.drafter);
    ck_assert_mem_eq(&first.limits.cost, &last.limits.cost, sizeof first.limits.cost);
}
END_TEST

/* A small model may have to catch up from any position. */
START_TEST(a_drafters_pages_stay_when_its_window_has_passed) {
    make_drafter(DRAFTER_MODEL);
    drafter->spec.layers[0].mixer.attention.window = 64;
    for (int32_t layer = 0; layer < LLAMA_8B.layers; layer++) {
        target->spec.layers[layer].mixer.attention.window = 64;
    }
    memory = plan_stage(drafter, 1, 0);
    ck_assert_int_eq(memory.limits.groups[memory.kv.places[0].group].kind, PLAN_GROUP_WINDOW);
    ck_assert_int_eq(memory.limits.groups[memory.kv.places[LLAMA_8B.layers].group].kind, PLAN_GROUP_FULL);
}
END_TEST

START_TEST(the_drafters_fp8_does_not_make_the_model_quantize) {
    make_drafter(DRAFTER_MODEL);
    memory = plan_stage(drafter, 1, 0);
    memory.drafter_gemms.take_codes = memory.drafter_gemms.quantize_blocks = true;
    held_model both[] = {{.model = target}, {.model = drafter}};
    expect_ok(shard_make(&both[0].part, target, (shard_grid){1, 1, 0, 0}, 0));
    expect_ok(shard_make_drafter(&both[1].part, drafter, &both[0].part));
    buffer_memory sizes = {0};
    buffers of_model, of_drafter;
    buffers_carve(&of_model, &of_drafter, &sizes, both, both + 1, BACKEND_CUDA, &memory);
    buffer_memory real = {.own.base = mem_alloc(1, sizes.own.used_bytes)};
    buffers_carve(&of_model, &of_drafter, &real, both, both + 1, BACKEND_CUDA, &memory);
    ck_assert(of_drafter.normed.codes && of_drafter.inner.codes && of_drafter.block_scratch);
    ck_assert(!of_model.normed.codes && !of_model.inner.codes && !of_model.block_scratch);
    free(real.own.base);
}
END_TEST

/* The measured gaps between tokens on an H100 are 5.1 ms for one stream and 44 ms for 1,024, at about 192 positions. */
START_TEST(the_costs_are_near_those_of_an_h100) {
    make_drafter(DRAFTER_MTP);
    memory = plan_stage(drafter, 1, 0);
    const plan_cost *cost = &memory.limits.cost;
    ck_assert_float_eq_tol(hypotf(cost->weights, cost->row) + cost->output + 192 * cost->context, 5100, 510);
    ck_assert_float_eq_tol(hypotf(cost->weights, 1024 * cost->row) + 1024 * (cost->output + 192 * cost->context), 44000,
                           4400);
    double read_share = (double)(LAYER_WEIGHTS + TABLE_WEIGHTS) / (double)(32 * LAYER_WEIGHTS + TABLE_WEIGHTS);
    ck_assert_double_eq_tol(memory.limits.drafter.cost.weights / cost->weights, read_share, 0.01);
}
END_TEST

static status ignore_step(backend *device, const batch *step) {
    (void)device, (void)step;
    return STATUS_OK;
}

static status ignore_late(backend *device, const batch *step, const sample_op *op) {
    (void)op;
    return ignore_step(device, step);
}

static void add(int32_t position, int32_t rows, int32_t drafts, plan_drafting work) {
    int32_t index = (int32_t)plan.sequences.count;
    plan_sequence sequence = {index, position, rows, .unsettled = drafts, .drafts = drafts, .drafter = work};
    sequence.block_count = DIVIDE_UP(position + plan_reach(&memory.limits, &sequence), PLAN_PAGE_TOKENS);
    VEC_PUSH(&plan.sequences, sequence);
    for (int32_t row = 0; row < rows; row++) {
        VEC_PUSH(&plan.tokens, row);
        if (row >= rows - 1 - drafts && !work.next_token) {
            VEC_PUSH(&plan.outputs, (plan_output){index, row, .target = PLAN_SAMPLE, .top_logprobs = -1});
        }
    }
    for (int32_t block = 0; block < sequence.block_count; block++) {
        VEC_PUSH(&plan.blocks, block);
    }
}

/* Rows 0 and 1 are a chunk in mid prompt, 2 and 3 end a prompt, and 4 to 6 are a token with two drafts. */
static void start_step(drafter_kind kind) {
    static const backend_interface IDLE = {.submit = ignore_step, .sample_late = ignore_late};
    static drafter_runner runner;
    make_drafter(kind);
    memory = plan_stage(drafter, 1, 0);
    net = (network){.interface = &IDLE, .model = target, .part = {.tp_size = 1, .embeds = true, .samples = true}};
    drafter_init(&runner, &(network){.model = drafter}, &net);
    step_staging_init(&staging, &net, &memory.limits, NULL, &runner);
    add(10, 2, 0, (plan_drafting){.follows = 1, .next_token = NEXT_TOKEN});
    add(20, 2, 0, (plan_drafting){.follows = 1, .proposes = 1});
    add(30, 3, 2, (plan_drafting){.follows = 1, .proposes = 2});
}

static const batch *submit(int32_t expected_batches) {
    expect_ok(step_submit(&staging, &net, &plan));
    ck_assert_int_eq(staging.step.drafter_batch_count, expected_batches);
    return staging.step.drafter_batches;
}

#define EXPECT_TOKENS(of, ...)                                                                                         \
    do {                                                                                                               \
        const int32_t expected[] = {__VA_ARGS__};                                                                      \
        ck_assert_int_eq((of).rows, COUNT_OF(expected));                                                               \
        ck_assert_mem_eq((of).tokens, expected, sizeof expected);                                                      \
    } while (0)

static void expect_row(const batch *of, int32_t row, int32_t slot, int32_t position, int32_t drafted_position) {
    ck_assert(of->sequences[row].after_accepted);
    ck_assert_int_eq(of->sequences[row].slot, slot);
    ck_assert_int_eq(of->sequences[row].position, position);
    ck_assert_int_eq(of->outputs[row].position, drafted_position);
}

START_TEST(a_state_meets_the_next_token_and_sequences_keep_their_rows) {
    start_step(DRAFTER_MTP);
    const batch *passes = submit(3);
    EXPECT_TOKENS(passes[0], batch_token_of_row(1), NEXT_TOKEN, batch_token_of_row(3), batch_sample_of_row(3),
                  batch_sample_of_row(4), batch_sample_of_row(5), batch_sample_of_row(6));
    expect_row(&passes[1], 0, 2, 30, 32);
    expect_row(&passes[1], 1, 1, 21, 23);
    ck_assert_int_eq(passes[1].sequences[0].source_row, 4);
    ck_assert_int_eq(passes[1].sequences[1].source_row, 3);
    EXPECT_TOKENS(passes[2], BATCH_FIRST_DRAFT);
    expect_row(&passes[2], 0, 2, 31, 33);
    ck_assert_int_eq(passes[2].sequences[0].unsettled, 2);
}
END_TEST

START_TEST(a_small_model_catches_up_and_takes_the_new_sample) {
    start_step(DRAFTER_MODEL);
    plan.sequences.items[0].drafter = (plan_drafting){.catch_up_position = 3, .catch_up_rows = 1};
    plan.sequences.items[1].drafter.catch_up_position = 18;
    plan.sequences.items[1].drafter.catch_up_rows = 2;
    VEC_APPEND(&plan.catch_up_tokens, ((int32_t[]){50, 51, 52}), 3);
    const batch *passes = submit(3);
    EXPECT_TOKENS(passes[0], 50, 51, 52, batch_token_of_row(2), batch_token_of_row(3), batch_sample_of_row(3),
                  batch_token_of_row(4), batch_sample_of_row(4), batch_sample_of_row(5), batch_sample_of_row(6));
    ck_assert_int_eq(passes[0].sequences[0].position, 3);
    ck_assert_int_eq(passes[0].sequences[1].position, 18);
    ck_assert_int_eq(passes[1].sequences[0].source_row, 7);
    ck_assert_int_eq(passes[1].sequences[1].source_row, 5);
    expect_row(&passes[2], 0, 2, 32, 33);
}
END_TEST

START_TEST(a_block_gives_all_drafts_in_one_pass) {
    start_step(DRAFTER_DFLASH);
    const batch *causal = submit(3) + 1, *block = causal + 1;
    ck_assert(!causal->sees_block && causal->output_count == 0 && causal->rows == block->rows);
    ck_assert(block->sees_block);
    ck_assert_int_eq(block->rows, BLOCK_ROWS + BLOCK_ROWS);
    ck_assert_int_eq(block->tokens[BLOCK_ROWS - 1], MASK_TOKEN);
    ck_assert_int_eq(block->tokens[BLOCK_ROWS], BATCH_LAST_SAMPLE);
    expect_row(block, 0, 1, 22, 23);
    expect_row(block, 1, 2, 31, 32);
    ck_assert_int_eq(block->output_count, 3);
    ck_assert_int_eq(block->outputs[0].row, 1);
    ck_assert_int_eq(block->outputs[2].row, BLOCK_ROWS + 2);
}
END_TEST

START_TEST(drafting_that_is_out_of_bounds_is_refused) {
    start_step(DRAFTER_MODEL);
    plan_sequence *chunk = plan.sequences.items, *decode = chunk + 2;
    const struct {
        int32_t *field, value;
        const char *part;
    } mistakes[] = {
        {&decode->drafts, 1, "drafts"},
        {&decode->unsettled, PLAN_MAX_DRAFT_TOKENS + 1, "drafts"},
        {&decode->unsettled, -1, "drafts"},
        {&decode->drafter.proposes, PLAN_MAX_DRAFT_TOKENS + 1, "drafts"},
        {&decode->drafter.follows, 0, "drafts"},
        {&decode->position, LLAMA_8B.max_context - 6, "sequences"},
        {&chunk->drafter.proposes, 1, "drafts"},
        {&chunk->drafter.next_token, LLAMA_8B.vocab_size, "drafts"},
        {&chunk->drafter.catch_up_rows, 1, "drafts"},
        {&plan.outputs.items[2].target, 5, "drafts"},
        {&plan.outputs.items[2].row, 0, "outputs"},
        {&plan.tokens.items[5], PLAN_FIRST_DRAFT - PLAN_MAX_DRAFT_TOKENS, "tokens"},
        {&staging.limits.max_rows, 8, "drafts"},
    };
    for (size_t index = 0; index < COUNT_OF(mistakes); index++) {
        int32_t right = *mistakes[index].field;
        *mistakes[index].field = mistakes[index].value;
        expect_error(step_submit(&staging, &net, &plan), mistakes[index].part);
        *mistakes[index].field = right;
    }
    submit(3);
    net.part.embeds = false;
    expect_error(step_submit(&staging, &net, &plan), "drafts");
}
END_TEST

START_TEST(each_late_sequence_gets_its_cap) {
    start_step(DRAFTER_MTP);
    plan.outputs.items[1].late = true;
    expect_error(step_submit(&staging, &net, &plan), "drafts");
    plan.outputs.items[2].late = plan.outputs.items[3].late = true;
    submit(3);
    int32_t cap = 1;
    plan_masks masks = {.caps = {&cap, 1, 1}};
    expect_ok(step_sample_late(&staging, &net, &masks));
    ck_assert_mem_eq(staging.step.caps, ((int32_t[]){2, 2, 1}), 3 * sizeof cap);
    cap = 4;
    expect_error(step_sample_late(&staging, &net, &masks), "caps");
    expect_ok(step_sample_late(&staging, &net, &(plan_masks){0}));
    ck_assert_int_eq(staging.step.caps[2], 0);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("drafting");
    TCase *tests = tcase_create("drafting");
    tcase_add_checked_fixture(tests, NULL, finish);
    tcase_add_test(tests, an_mtp_layer_takes_no_memory_for_what_it_borrows);
    tcase_add_test(tests, a_drafters_pages_stay_when_its_window_has_passed);
    tcase_add_test(tests, the_drafters_fp8_does_not_make_the_model_quantize);
    tcase_add_test(tests, the_costs_are_near_those_of_an_h100);
    tcase_add_test(tests, a_state_meets_the_next_token_and_sequences_keep_their_rows);
    tcase_add_test(tests, a_small_model_catches_up_and_takes_the_new_sample);
    tcase_add_test(tests, a_block_gives_all_drafts_in_one_pass);
    tcase_add_test(tests, drafting_that_is_out_of_bounds_is_refused);
    tcase_add_test(tests, each_late_sequence_gets_its_cap);
    suite_add_tcase(suite, tests);
    return suite;
}
