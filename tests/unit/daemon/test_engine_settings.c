/* What follows from the table of keys for a world of several nodes. */
#include "daemon/cluster/shared_config.h"
#include "daemon/config/keys.h"
#include "tests/unit/unit.h"

static const placement RANKS = {BACKEND_CPU, 2, .stages = 1, .nodes = 2, .replicas = 1};

/* A setting of node 1, and why node 0 turns it away; NULL if it may differ. */
static const struct {
    const char *setting, *refusal;
} CASES[] = {
    {"model.max_context=64", "its model.max_context is 64, but node 0's is 0"},
    {"model.quantization=FP8", "its model.quantization is fp8, but node 0's is none"},
    {"model.kv_dtype=fp8", "its model.kv_dtype is fp8, but node 0's is auto"},
    {"world.pipeline_parallel=2", "its world.pipeline_parallel is 2, but node 0's is 1"},
    {"world.expert_parallel=2", "its world.expert_parallel is 2, but node 0's is 0"},
    {"world.collectives=peer", "its world.collectives is peer, but node 0's is auto"},
    {"world.step_timeout_seconds=5", "its world.step_timeout_seconds is 5, but node 0's is 60"},
    {"scheduler.max_sequences=3", "its scheduler.max_sequences is 3, but node 0's is 0"},
    {"scheduler.max_batch_tokens=99", "its scheduler.max_batch_tokens is 99, but node 0's is 0"},
    {"scheduler.prefix_cache=no", "its scheduler.prefix_cache is false, but node 0's is true"},
    {"scheduler.speculation=ngram", "its scheduler.speculation is ngram, but node 0's is auto"},
    {"lora.max_rank=8", "its lora.max_rank is 8, but node 0's is 64"},
    {"lora.max_added_tokens=9", "its lora.max_added_tokens is 9, but node 0's is 0"},
    {"lora.memory_mb=7", "its lora.memory_mb is 7, but node 0's is 0"},
    {"scheduler.kv_cache_mb=9", NULL},
    {"world.memory_share=0.5", NULL},
    {"world.join_timeout_seconds=9", NULL},
    {"lora.directory=adapters", NULL},
    {"server.max_queue=1", NULL},
};

static config load(const char *const *settings, size_t count) {
    config loaded;
    expect_ok(config_load(&loaded, &(config_sources){.model = "model", .settings = settings, .setting_count = count}));
    return loaded;
}

START_TEST(a_node_that_differs_is_told_the_key) {
    config front = load(NULL, 0), other = load(&CASES[_i].setting, 1);
    char *ours = shared_config_describe(&front, &RANKS, NULL), *theirs = shared_config_describe(&other, &RANKS, NULL);
    status verdict = shared_config_compare(str_of(theirs), str_of(ours));
    if (CASES[_i].refusal) {
        expect_error(verdict, CASES[_i].refusal);
    } else {
        expect_ok(verdict);
    }
    free(ours);
    free(theirs);
    config_free(&front);
    config_free(&other);
}
END_TEST

START_TEST(a_node_sizes_its_own_kv_cache_and_takes_the_rest_from_node_0) {
    config front = load(
        (const char *[]){"scheduler.kv_cache_mb=100", "world.join_timeout_seconds=600", "lora.directory=adapters"}, 3);
    config other = load((const char *[]){"scheduler.kv_cache_mb=40", "world.memory_share=0.5"}, 2);
    engine_settings sent = front.engine;
    config_apply_per_node(&sent, &other);
    ck_assert_int_eq(sent.kv_cache_mb, 40);
    ck_assert_float_eq(sent.memory_share, 0.5F);
    ck_assert_int_eq(sent.join_timeout_seconds, 600);
    ck_assert(sent.has_adapters);
    config_free(&front);
    config_free(&other);
}
END_TEST

/* The struct is sent as it lies in memory, so a row that put a pointer into it would break the ranks. */
START_TEST(every_engine_setting_is_a_flag_a_choice_or_a_number) {
    for (const config_key *key = config_keys; key != config_keys + config_key_count; key++) {
        if (key->offset - offsetof(config, engine) < sizeof(engine_settings)) {
            bool is_word = key->parse == config_parse_integer || key->parse == config_parse_choice ||
                           key->parse == config_parse_share;
            ck_assert_msg(is_word || key->parse == config_parse_boolean, "%s", key->name);
            ck_assert_uint_eq(key->size, is_word ? sizeof(int32_t) : sizeof(bool));
        }
    }
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("engine settings");
    TCase *tests = tcase_create("nodes");
    tcase_add_loop_test(tests, a_node_that_differs_is_told_the_key, 0, COUNT_OF(CASES));
    tcase_add_test(tests, a_node_sizes_its_own_kv_cache_and_takes_the_rest_from_node_0);
    tcase_add_test(tests, every_engine_setting_is_a_flag_a_choice_or_a_number);
    suite_add_tcase(suite, tests);
    return suite;
}
