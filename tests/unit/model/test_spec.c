#include "lib/arch/rope.h"
#include "tests/unit/model/llama.h"
#include "tests/unit/unit.h"

enum { HEAD_DIM = 64 };

static const norm_spec RMS = {NORM_RMS, 1e-5f}, LAYER = {NORM_LAYER, 1e-5f}, NONE = {NORM_NONE, 0};

static model_spec spec;
static layer_spec *const last = &spec.layers[1];

static void start_as_llama(void) {
    spec = llama_of(
               (transformer_shape){.layers = 2, .hidden_size = HEAD_DIM, .mlp_size = 8, .vocab_size = 8, .q_heads = 1})
               ->spec;
    rope_fill_unscaled(&spec, 1e4, HEAD_DIM);
    expect_ok(spec_check(&spec));
}

START_TEST(every_block_and_the_head_need_a_norm) {
    norm_spec *norms[] = {&last->mixer.before, &last->feed_forward.before, &spec.head.norm};
    *norms[_i] = NONE;
    expect_error(spec_check(&spec), "without a norm");
}

START_TEST(a_parallel_layer_has_one_norm) {
    norm_spec *norms[] = {&last->feed_forward.before, &last->mixer.after, &last->feed_forward.after};
    last->parallel = true;
    last->feed_forward.before = NONE;
    expect_ok(spec_check(&spec));
    *norms[_i] = RMS;
    expect_error(spec_check(&spec), "layer 1: a parallel layer with more than one norm");
}

START_TEST(some_norms_must_be_rms) {
    norm_spec *norms[] = {&last->mixer.after, &last->feed_forward.after, &last->mixer.attention.head_norm};
    *norms[_i] = RMS;
    expect_ok(spec_check(&spec));
    *norms[_i] = LAYER;
    expect_error(spec_check(&spec), "LayerNorm");
}

START_TEST(normed_queries_do_not_grow) {
    last->mixer.attention.growth = 0.1f;
    expect_ok(spec_check(&spec));
    last->mixer.attention.head_norm = RMS;
    expect_error(spec_check(&spec), "queries that grow");
}

Suite *unit_suite(void) {
    Suite *suite = suite_create("spec");
    TCase *tests = tcase_create("what the forward pass cannot compute");
    tcase_add_checked_fixture(tests, start_as_llama, NULL);
    tcase_add_loop_test(tests, every_block_and_the_head_need_a_norm, 0, 3);
    tcase_add_loop_test(tests, a_parallel_layer_has_one_norm, 0, 3);
    tcase_add_loop_test(tests, some_norms_must_be_rms, 0, 3);
    tcase_add_test(tests, normed_queries_do_not_grow);
    suite_add_tcase(suite, tests);
    return suite;
}
