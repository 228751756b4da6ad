/* The format and shape in which a rank holds a quantized matrix, above all on a GPU, which no other test has at hand.
 */
#include <string.h>

#include "lib/model/forecast.h"
#include "lib/model/holding.h"
#include "tests/unit/model/llama.h"
#include "tests/unit/unit.h"

static const coding INT4 = {FORMAT_INT4, .block_rows = 1, .block_columns = 128};

/* Six heads of this size, with all layers in one coding. */
static architecture *model_in(coding how, int32_t head_dim) {
    architecture *model = llama_of((transformer_shape){.layers = 12,
                                                       .hidden_size = 384,
                                                       .mlp_size = 768,
                                                       .vocab_size = 512,
                                                       .q_heads = 6,
                                                       .kv_heads = 6,
                                                       .head_dim = head_dim,
                                                       .max_context = 64});
    forecast_storage(model, &(module_rules){&(module_rule){MODULES_OF_LAYERS, STR(""), how}, 1, 1});
    return model;
}

typedef struct {
    backend_kind kind;
    int32_t rank, ranks;
} place;

static status hold(holding *out, const architecture *model, const char *role, place at) {
    shard part;
    TRY(shard_make(&part, model, (shard_grid){at.ranks, 1, 0, 0}, at.rank));
    stack parts = stack_at(model, tensor_with_role(model, strcmp(role, "head.output") ? 0 : -1, role));
    return holding_choose(out, &(holding_context){model, &part, at.kind, false}, parts);
}

static matrix held(const architecture *model, const char *role, place at) {
    holding out;
    expect_ok(hold(&out, model, role, at));
    return out.shape;
}

static tensor_storage *storage(architecture *model, int32_t layer, const char *role) {
    return &model->tensors[architecture_index(model, tensor_with_role(model, layer, role))].stored;
}

START_TEST(blocks_shrink_only_where_a_cut_falls_inside_one) {
    const architecture *model = model_in(INT4, 64);
    ck_assert_int_eq(held(model, "attention.output", (place){BACKEND_CUDA, 0, 2}).block_columns, 128);
    ck_assert_int_eq(held(model, "attention.output", (place){BACKEND_CUDA, 1, 2}).block_columns, 64);
    ck_assert_int_eq(held(model, "attention.query", (place){BACKEND_CUDA, 1, 2}).block_columns, 128);
    coding odd = {FORMAT_INT4, .block_rows = 1, .block_columns = 96};
    ck_assert_int_eq(held(model_in(odd, 64), "mlp.gate", (place){BACKEND_CUDA, 0, 1}).block_columns, 32);
    odd.block_columns = 384;
    ck_assert_int_eq(held(model_in(odd, 64), "mlp.gate", (place){BACKEND_CUDA, 0, 1}).block_columns, FORMAT_WHOLE_ROW);
}

START_TEST(a_rank_keeps_all_scales_of_scattered_blocks) {
    coding scattered = INT4;
    scattered.is_scattered = true;
    matrix down = held(model_in(scattered, 64), "mlp.down", (place){BACKEND_CUDA, 2, 3});
    ck_assert_int_eq(down.columns, 256);
    ck_assert_int_eq(matrix_blocks_across(&down), 6);
}

START_TEST(scales_of_integers_are_bf16_only_on_a_gpu) {
    architecture *model = model_in(INT4, 64);
    storage(model, 0, "mlp.down")->scale_type = DTYPE_F16;
    ck_assert_int_eq(held(model, "mlp.down", (place){BACKEND_CUDA, 0, 1}).scale_type, DTYPE_BF16);
    ck_assert_int_eq(held(model, "mlp.down", (place){BACKEND_CPU, 0, 1}).scale_type, DTYPE_F16);
}

START_TEST(a_stack_is_dequantized_only_if_no_matrix_can_hold_its_parts) {
    architecture *model = model_in(INT4, 64);
    place gpu = {BACKEND_CUDA, 0, 1};
    tensor_storage *up = storage(model, 0, "mlp.up");
    up->block_columns = 32;
    up->has_zeros = true;
    holding both = {0};
    expect_ok(hold(&both, model, "mlp.gate", gpu));
    ck_assert(both.shape.format == FORMAT_INT4 && both.shape.block_columns == 32 && both.has_zeros);
    up->format = FORMAT_INT8;
    ck_assert_int_eq(held(model, "mlp.gate", gpu).format, FORMAT_BF16);
    storage(model, 0, "attention.key")->scatter = 1;
    ck_assert_int_eq(held(model, "attention.query", gpu).format, FORMAT_BF16);
}

START_TEST(even_a_small_head_stays_quantized_on_a_gpu) {
    architecture *model = model_in(INT4, 64);
    model->shares_matrix = false;
    *storage(model, -1, "head.output") = *storage(model, 0, "mlp.down");
    ck_assert_int_eq(held(model, "head.output", (place){BACKEND_CUDA, 2, 3}).format, FORMAT_INT4);
}

static const struct {
    coding how;
    int32_t head_dim, rank, ranks;
    weight_format on_the_cpu;
    const char *cause;
} MISFITS[] = {
    {{FORMAT_INT4, .block_rows = 1, .block_columns = 128}, 96, 1, 2, FORMAT_INT4, "share is 384 x 288"},
    {{FORMAT_INT8, .block_rows = 1, .block_columns = 16}, 64, 0, 1, FORMAT_INT8, "16 inputs share a scale"},
    {{FORMAT_INT4, .block_rows = 1, .block_columns = 4}, 64, 0, 1, FORMAT_F32, "4 inputs share a scale"},
    {{FORMAT_FP8_BLOCKS, .block_rows = 24, .block_columns = 128}, 64, 0, 1, FORMAT_F32, "blocks have 24 rows"},
    {{FORMAT_MXFP4, .block_rows = 1, .block_columns = 32}, 16, 1, 2, FORMAT_F32, "MXFP4 weights need"},
};

START_TEST(the_cpu_serves_what_a_gpu_refuses_by_name) {
    const architecture *model = model_in(MISFITS[_i].how, MISFITS[_i].head_dim);
    place at = {BACKEND_CUDA, MISFITS[_i].rank, MISFITS[_i].ranks};
    holding unused;
    expect_error(hold(&unused, model, "attention.output", at), "model.layers.0.self_attn.o_proj");
    expect_error(hold(&unused, model, "attention.output", at), MISFITS[_i].cause);
    at.kind = BACKEND_CPU;
    ck_assert_int_eq(held(model, "attention.output", at).format, MISFITS[_i].on_the_cpu);
}

START_TEST(the_forecast_follows_the_last_rule_that_chooses_a_module) {
    architecture *model = model_in(INT4, 64);
    module_rule rules[] = {
        {MODULES_OF_LAYERS, STR(""), INT4},
        {MODULES_NAMED, STR("gate"), {0}},
        {MODULES_NAMED, STR("model.layers.1"), {0}},
        {MODULES_NAMED, STR("model.layers.*.self_attn"), {0}},
        {MODULES_MATCHING, STR("("), {0}},
        {MODULES_MATCHING, STR(".*\\.[12]\\.self_attn\\.o_proj"), {FORMAT_INT8, .block_rows = 1}},
    };
    forecast_storage(model, &(module_rules){rules, COUNT_OF(rules), COUNT_OF(rules)});
    ck_assert_int_eq(storage(model, 10, "mlp.gate")->format, FORMAT_INT4);
    ck_assert_int_eq(storage(model, 1, "mlp.gate")->format, FORMAT_BF16);
    ck_assert_int_eq(storage(model, 0, "attention.output")->format, FORMAT_BF16);
    ck_assert_int_eq(storage(model, 1, "attention.output")->format, FORMAT_INT8);
    ck_assert_int_eq(storage(model, -1, "head.output")->format, FORMAT_BF16);
}

Suite *unit_suite(void) {
    Suite *suite = suite_create("holding");
    TCase *tests = tcase_create("formats");
    tcase_add_test(tests, blocks_shrink_only_where_a_cut_falls_inside_one);
    tcase_add_test(tests, a_rank_keeps_all_scales_of_scattered_blocks);
    tcase_add_test(tests, scales_of_integers_are_bf16_only_on_a_gpu);
    tcase_add_test(tests, a_stack_is_dequantized_only_if_no_matrix_can_hold_its_parts);
    tcase_add_test(tests, even_a_small_head_stays_quantized_on_a_gpu);
    tcase_add_loop_test(tests, the_cpu_serves_what_a_gpu_refuses_by_name, 0, COUNT_OF(MISFITS));
    tcase_add_test(tests, the_forecast_follows_the_last_rule_that_chooses_a_module);
    suite_add_tcase(suite, tests);
    return suite;
}
