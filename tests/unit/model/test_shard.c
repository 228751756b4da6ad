#include <stdlib.h>

#include "lib/base/mem.h"
#include "lib/model/blocks/block.h"
#include "tests/unit/model/llama.h"
#include "tests/unit/unit.h"

enum { MOST_RANKS = 64 };

/* Layers, hidden size, MLP size, vocabulary, query heads, KV heads, head size. */
static const int32_t SHAPES[][7] = {
    {32, 4096, 14336, 128256, 32, 8, 128}, {80, 8192, 28672, 128256, 64, 8, 128},
    {28, 3584, 18944, 152064, 28, 4, 128}, {32, 4096, 11008, 32001, 32, 32, 128},
    {30, 576, 1536, 49152, 9, 3, 64},      {24, 896, 4864, 151936, 14, 2, 64},
    {2, 448, 150, 1031, 7, 1, 64},         {1, 64, 1, 1, 12, 4, 64},
    {1, 64, 65, 129, 40, 8, 64},
};

static transformer_shape config_of(const int32_t *shape) {
    return (transformer_shape){.layers = shape[0],
                               .hidden_size = shape[1],
                               .mlp_size = shape[2],
                               .vocab_size = shape[3],
                               .q_heads = shape[4],
                               .kv_heads = shape[5],
                               .head_dim = shape[6]};
}

/* A rank's share of a dense layer, in the terms of the model's configuration. */
typedef struct {
    shard part;
    range q_heads, kv_heads;
    shard_span mlp, vocabulary;
    head_layout heads;
} share;

static range heads_held(const architecture *model, const shard *part, const char *role) {
    const tensor_spec *tensor = tensor_with_role(model, 0, role);
    range rows = shard_rows(part, tensor).held;
    return (range){rows.first / tensor->cut.head_dim, rows.count / tensor->cut.head_dim};
}

static share share_of(const architecture *model, shard_grid grid, int32_t rank) {
    share out;
    expect_ok(shard_make(&out.part, model, grid, rank));
    out.q_heads = heads_held(model, &out.part, "attention.query");
    out.kv_heads = heads_held(model, &out.part, "attention.key");
    out.mlp = shard_columns(&out.part, tensor_with_role(model, 0, "mlp.down"));
    out.vocabulary = shard_rows(&out.part, architecture_head(model));
    out.heads = attention_block.needs(&model->spec.layers[0].mixer, &out.part).heads;
    return out;
}

static void expect_next(int32_t *covered, range part) {
    ck_assert_int_ge(part.count, 0);
    ck_assert_int_eq(part.first, *covered);
    *covered += part.count;
}

/* By the rule of head_layout, each query head finds the KV head that it has in the whole model, and no other is held.
 */
static void expect_heads_stay_together(const share *part, const transformer_shape *config) {
    const head_layout *heads = &part->heads;
    ck_assert(heads->q_heads == part->q_heads.count && heads->kv_heads == part->kv_heads.count);
    for (int32_t i = 0; i < heads->q_heads; i++) {
        ck_assert_int_eq(part->kv_heads.first + (i + heads->group_offset) / heads->group,
                         (part->q_heads.first + i) * config->kv_heads / config->q_heads);
    }
    ck_assert_int_lt(heads->group_offset, heads->group);
    ck_assert_int_eq((heads->q_heads - 1 + heads->group_offset) / heads->group, heads->kv_heads - 1);
}

static void expect_fit_for_kernels(const share *part, int32_t rank) {
    ck_assert(part->mlp.room >= MAX_OF(part->mlp.held.count, 1) &&
              part->vocabulary.room >= part->vocabulary.held.count);
    ck_assert(part->mlp.room % BACKEND_COLUMN_MULTIPLE == 0 && part->vocabulary.room % BACKEND_ROW_MULTIPLE == 0);
    /* Gathered logits are indexed by token. */
    ck_assert(!part->vocabulary.held.count || part->vocabulary.held.first == rank * part->vocabulary.room);
}

START_TEST(every_row_has_one_rank) {
    transformer_shape config = config_of(SHAPES[_i]);
    const architecture *model = llama_of(config);
    for (int32_t tp_size = 1; tp_size <= config.q_heads; tp_size++) {
        share parts[MOST_RANKS];
        int32_t q_heads = 0, mlp_rows = 0, vocab_rows = 0;
        for (int32_t rank = 0; rank < tp_size; rank++) {
            share *part = &parts[rank];
            *part = share_of(model, (shard_grid){tp_size, 1, 0, 0}, rank);
            expect_next(&q_heads, part->q_heads);
            expect_next(&mlp_rows, part->mlp.held);
            expect_next(&vocab_rows, part->vocabulary.held);
            expect_heads_stay_together(part, &config);
            expect_fit_for_kernels(part, rank);
            ck_assert(part->part.layers.first == 0 && part->part.layers.count == config.layers);
            ck_assert_int_eq(part->vocabulary.room, parts[0].vocabulary.room);
            ck_assert_int_le(abs(parts[0].q_heads.count - part->q_heads.count), 1);
            ck_assert_int_le(abs(parts[0].mlp.room - part->mlp.room), 64);
        }
        ck_assert_int_eq(q_heads, config.q_heads);
        ck_assert_int_eq(mlp_rows, config.mlp_size);
        ck_assert_int_eq(vocab_rows, config.vocab_size);
    }
}
END_TEST

START_TEST(three_ranks_share_32_query_and_8_kv_heads) {
    static const int32_t GROUPS[3][4] = {{4, 4, 3}, {1, 4, 4, 2}, {2, 4, 4}}, FIRST_KV_HEADS[] = {0, 2, 5};
    transformer_shape config = config_of(SHAPES[0]);
    share part = share_of(llama_of(config), (shard_grid){3, 1, 0, 0}, _i);
    int32_t groups[4] = {0};
    for (int32_t i = 0; i < part.heads.q_heads; i++) {
        groups[(i + part.heads.group_offset) / part.heads.group]++;
    }
    ck_assert_mem_eq(groups, GROUPS[_i], sizeof groups);
    ck_assert_int_eq(part.kv_heads.first, FIRST_KV_HEADS[_i]);
}
END_TEST

START_TEST(more_ranks_than_query_heads_are_refused) {
    transformer_shape config = config_of(SHAPES[0]);
    shard part;
    expect_error(shard_make(&part, llama_of(config), (shard_grid){33, 1, 0, 0}, 0),
                 "is 33, but the model has only 32 query heads");
}
END_TEST

START_TEST(every_layer_has_one_stage) {
    transformer_shape config = config_of(SHAPES[_i]);
    const architecture *model = llama_of(config);
    for (int32_t stages = 1; stages <= config.layers; stages++) {
        int32_t layers = 0, first_count = 0;
        for (int32_t stage = 0; stage < stages; stage++) {
            shard part, neighbour;
            expect_ok(shard_make(&part, model, (shard_grid){2, stages, 0, 0}, 2 * stage));
            expect_ok(shard_make(&neighbour, model, (shard_grid){2, stages, 0, 0}, 2 * stage + 1));
            expect_next(&layers, part.layers);
            first_count = stage == 0 ? part.layers.count : first_count;
            ck_assert(part.layers.count >= 1 && part.layers.count <= first_count + 1);
            ck_assert(part.embeds == (stage == 0) && part.samples == (stage == stages - 1));
            ck_assert_mem_eq(&part.layers, &neighbour.layers, sizeof part.layers);
            ck_assert(part.tp_rank == 0 && neighbour.tp_rank == 1);
        }
        ck_assert_int_eq(layers, config.layers);
    }
}
END_TEST

/* The head weighs 2.4 layers in the first model, 1.2 in the second and 9.1 in the last. */
START_TEST(the_stage_with_the_head_has_fewer_layers) {
    static const struct {
        int32_t shape, stages, layers[4];
    } SPLITS[] = {{0, 2, {17, 15}}, {0, 3, {11, 12, 9}}, {1, 4, {20, 20, 21, 19}}, {5, 4, {7, 8, 8, 1}}};
    transformer_shape config = config_of(SHAPES[SPLITS[_i].shape]);
    for (int32_t stage = 0; stage < SPLITS[_i].stages; stage++) {
        shard part;
        expect_ok(shard_make(&part, llama_of(config), (shard_grid){1, SPLITS[_i].stages, 0, 0}, stage));
        ck_assert_int_eq(part.layers.count, SPLITS[_i].layers[stage]);
    }
}
END_TEST

START_TEST(more_stages_than_layers_are_refused) {
    transformer_shape config = config_of(SHAPES[0]);
    shard part;
    expect_error(shard_make(&part, llama_of(config), (shard_grid){1, 33, 0, 0}, 0),
                 "is 33, but the model has only 32 layers");
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("shard map");
    TCase *tests = tcase_create("ranges");
    tcase_set_timeout(tests, 60);
    tcase_add_loop_test(tests, every_row_has_one_rank, 0, COUNT_OF(SHAPES));
    tcase_add_loop_test(tests, three_ranks_share_32_query_and_8_kv_heads, 0, 3);
    tcase_add_test(tests, more_ranks_than_query_heads_are_refused);
    tcase_add_loop_test(tests, every_layer_has_one_stage, 0, COUNT_OF(SHAPES));
    tcase_add_loop_test(tests, the_stage_with_the_head_has_fewer_layers, 0, 4);
    tcase_add_test(tests, more_stages_than_layers_are_refused);
    suite_add_tcase(suite, tests);
    return suite;
}
