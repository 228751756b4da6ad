/* How ranks and stages share out a model with experts, and how long its steps are. */
#include "lib/model/budget.h"
#include "tests/unit/model/llama.h"
#include "tests/unit/unit.h"

static const transformer_shape QWEN3_30B = {.layers = 48,
                                            .hidden_size = 2048,
                                            .mlp_size = 6144,
                                            .vocab_size = 151936,
                                            .q_heads = 32,
                                            .kv_heads = 4,
                                            .head_dim = 128,
                                            .max_context = 40960};

static architecture *model_of(int32_t count, int32_t width, int32_t block_columns, int32_t dense_layers) {
    experts_spec experts = {.routing = {.count = count, .chosen = MIN_OF(count, 8)}, .width = width, .bias = true};
    architecture *model = llama_with_experts(QWEN3_30B, &experts, dense_layers);
    TENSORS_EACH (tensor, model) {
        tensor->stored.block_columns = tensor_is_quantizable(tensor) ? block_columns : 0;
    }
    return model;
}

static shard part_of(const architecture *model, shard_grid grid, int32_t rank) {
    shard part;
    expect_ok(shard_make(&part, model, grid, rank));
    return part;
}

/* Of one expert: the ranks that hold it have consecutive parts of its width, and exactly one adds its last bias. */
static void expect_held_once(const architecture *model, const shard *parts, int32_t expert) {
    const tensor_spec *gate = tensor_with_role(model, 0, "experts.gate"), *down = architecture_experts(model);
    int32_t width = 0, biases = 0;
    for (const shard *part = parts; part < parts + parts->tp_size; part++) {
        range held = shard_experts(part, down->experts);
        if (expert >= held.first && expert < held.first + held.count) {
            shard_span rows = shard_rows(part, gate), columns = shard_columns(part, down);
            ck_assert_mem_eq(&rows, &columns, sizeof rows);
            ck_assert(columns.held.first == width && columns.room >= MAX_OF(columns.held.count, 1));
            ck_assert(shard_holds_bias(part, gate));
            width += columns.held.count;
            biases += shard_holds_bias(part, down);
        }
    }
    ck_assert(width == down->columns.size && biases == 1);
}

START_TEST(every_part_of_every_expert_has_one_rank) {
    static const int32_t SHAPES[][3] = {{128, 768, 0}, {128, 768, 128}, {32, 2880, 32}, {3, 150, 0}, {1, 1000, 128}};
    const architecture *model = model_of(SHAPES[_i][0], SHAPES[_i][1], SHAPES[_i][2], 0);
    for (int32_t tp_size = 1; tp_size <= 8; tp_size++) {
        for (int32_t runs = 0; runs <= tp_size; runs++) {
            shard parts[8];
            if (runs && tp_size % runs != 0) {
                continue;
            }
            for (int32_t rank = 0; rank < tp_size; rank++) {
                parts[rank] = part_of(model, (shard_grid){tp_size, 1, runs, 0}, rank);
            }
            for (int32_t expert = 0; expert < SHAPES[_i][0]; expert++) {
                expect_held_once(model, parts, expert);
            }
        }
    }
}
END_TEST

static const struct {
    int32_t count, width, block_columns, tp_size, expert_parallel;
} DEFAULTS[] = {
    {8, 14336, 0, 8, 1},    /* Mixtral's are wide enough for any cut */
    {128, 768, 0, 2, 1},    /* Qwen3-30B */
    {128, 768, 0, 4, 2},    /* a quarter would be narrow */
    {128, 1536, 128, 4, 1}, /* Qwen3-235B in blocks of FP8 */
    {128, 1536, 128, 5, 5}, /* twelve blocks do not divide by five */
    {128, 1536, 0, 5, 1},   /* but 24 tiles nearly do */
    {128, 2880, 32, 8, 1},  /* gpt-oss */
    {3, 128, 0, 4, 2},      /* no rank is left without experts */
};

START_TEST(experts_are_dealt_only_where_a_cut_by_width_is_poor) {
    const architecture *model = model_of(DEFAULTS[_i].count, DEFAULTS[_i].width, DEFAULTS[_i].block_columns, 0);
    shard part = part_of(model, (shard_grid){DEFAULTS[_i].tp_size, 1, 0, 0}, 0);
    ck_assert_int_eq(part.expert_parallel, DEFAULTS[_i].expert_parallel);
}
END_TEST

START_TEST(a_cut_takes_whole_blocks_if_that_is_nearly_even) {
    static const struct {
        int32_t width, block_columns, shares[4];
    } CUTS[] = {
        {11008, 0, {2752, 2752, 2752, 2752}}, {11008, 128, {2816, 2816, 2688, 2688}}, {768, 128, {192, 192, 192, 192}}};
    const architecture *model = model_of(8, CUTS[_i].width, CUTS[_i].block_columns, 0);
    for (int32_t rank = 0; rank < 4; rank++) {
        shard part = part_of(model, (shard_grid){4, 1, 1, 0}, rank);
        ck_assert_int_eq(shard_columns(&part, architecture_experts(model)).room, CUTS[_i].shares[rank]);
    }
}
END_TEST

/* A layer with experts weighs 623 million, a dense one 57, and the head 311. */
START_TEST(stages_weigh_about_the_same) {
    static const struct {
        int32_t dense_layers, stages, layers[4];
    } SPLITS[] = {{0, 4, {12, 12, 12, 12}}, {12, 2, {30, 18}}, {24, 3, {31, 9, 8}}};
    const architecture *model = model_of(128, 768, 0, SPLITS[_i].dense_layers);
    for (int32_t stage = 0; stage < SPLITS[_i].stages; stage++) {
        shard part = part_of(model, (shard_grid){1, SPLITS[_i].stages, 0, 0}, stage);
        ck_assert_int_eq(part.layers.count, SPLITS[_i].layers[stage]);
    }
}
END_TEST

static plan_limits limits_of(const architecture *model, precision_choice quantization) {
    shard part = part_of(model, (shard_grid){1, 1, 0, 0}, 0);
    budget plan;
    budget_request request = {.settings.quantization = quantization};
    expect_ok(budget_make(&plan, model, &part, BACKEND_CUDA, &request, SIZE_MAX));
    return plan.limits;
}

/* The scheduler lets such a step cost twice max_rows, and counts its cost as lib/sched/pacing.h says. */
START_TEST(an_idle_gpu_takes_8k_tokens_in_one_step) {
    plan_limits limits = limits_of(model_of(128, 768, 0, 0), _i);
    ck_assert_int_ge(limits.max_rows, 8192);
    ck_assert_int_le(8192 + 8192L * 4096 / limits.attention_parity, 2L * limits.max_rows);
}
END_TEST

START_TEST(a_paced_step_gives_each_expert_a_tile_of_rows) {
    ck_assert_int_eq(limits_of(model_of(256, 4096, 0, 0), PRECISION_FULL).paced_rows, 128L * 256 / 8);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("experts");
    TCase *tests = tcase_create("plans");
    tcase_set_timeout(tests, 60);
    tcase_add_loop_test(tests, every_part_of_every_expert_has_one_rank, 0, 5);
    tcase_add_loop_test(tests, experts_are_dealt_only_where_a_cut_by_width_is_poor, 0, COUNT_OF(DEFAULTS));
    tcase_add_loop_test(tests, a_cut_takes_whole_blocks_if_that_is_nearly_even, 0, 3);
    tcase_add_loop_test(tests, stages_weigh_about_the_same, 0, 3);
    tcase_add_loop_test(tests, an_idle_gpu_takes_8k_tokens_in_one_step, PRECISION_FULL, PRECISION_FP8 + 1);
    tcase_add_test(tests, a_paced_step_gives_each_expert_a_tile_of_rows);
    suite_add_tcase(suite, tests);
    return suite;
}
