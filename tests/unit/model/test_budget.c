#include "lib/base/mem.h"
#include "lib/model/budget.h"
#include "tests/unit/model/llama.h"
#include "tests/unit/unit.h"

#define GIB (1024 * MIB)
/* Llama-3.1-8B's published parameter count, and its KV for one token in 16 bits. */
#define PARAMETERS ((size_t)8030261248)
#define TOKEN_BYTES ((size_t)128 << 10)

static const transformer_shape LLAMA_8B = {.layers = 32,
                                           .hidden_size = 4096,
                                           .mlp_size = 14336,
                                           .vocab_size = 128256,
                                           .q_heads = 32,
                                           .kv_heads = 8,
                                           .head_dim = 128,
                                           .max_context = 131072};

static status plan_rank(budget *out, const architecture *model, int32_t tp_size, int32_t rank, backend_kind kind,
                        budget_request request, size_t free_bytes) {
    *out = (budget){0};
    shard part;
    TRY(shard_make(&part, model, (shard_grid){tp_size, 1, 0, 0}, rank));
    return budget_make(out, model, &part, kind, &request, free_bytes);
}

static status plan_gpu(budget *out, budget_request request, size_t free_bytes) {
    return plan_rank(out, llama_of(LLAMA_8B), 1, 0, BACKEND_CUDA, request, free_bytes);
}

/* Seven of every eight layers see 1,024 positions. A layer's page takes 128 KiB. */
static const architecture *windowed_model(void) {
    architecture *model = llama_of(LLAMA_8B);
    for (int32_t layer = 0; layer < LLAMA_8B.layers; layer++) {
        model->spec.layers[layer].mixer.attention.window = layer % 8 == 7 ? 0 : 1024;
    }
    return model;
}

static size_t fixed_bytes(const budget *plan) {
    return plan->weight_bytes + plan->buffer_bytes + plan->reserve_bytes;
}

START_TEST(weights_and_pages_have_the_models_size) {
    budget plan;
    expect_ok(plan_gpu(&plan, (budget_request){0}, 80 * GIB));
    ck_assert_uint_eq(plan.weight_bytes, 2 * PARAMETERS);
    ck_assert_uint_eq(budget_page_bytes(&plan), PLAN_PAGE_TOKENS * TOKEN_BYTES);

    architecture *tied = llama_of(LLAMA_8B);
    tied->shares_matrix = true;
    tied->weight_type = DTYPE_F32;
    size_t parameters = PARAMETERS - (size_t)LLAMA_8B.vocab_size * LLAMA_8B.hidden_size;
    expect_ok(plan_rank(&plan, tied, 1, 0, BACKEND_CUDA, (budget_request){0}, 80 * GIB));
    ck_assert_uint_eq(plan.weight_bytes, 2 * parameters);
    expect_ok(plan_rank(&plan, tied, 1, 0, BACKEND_CPU, (budget_request){0}, 80 * GIB));
    ck_assert_uint_eq(plan.weight_bytes, 4 * parameters);
    ck_assert_uint_eq(budget_page_bytes(&plan), 2 * TOKEN_BYTES * PLAN_PAGE_TOKENS);
}
END_TEST

/* Only norms, padding and the KV heads that two ranks need are held twice. */
START_TEST(ranks_together_hold_the_weights_about_once) {
    size_t total = 0;
    for (int32_t rank = 0; rank < _i; rank++) {
        budget plan;
        expect_ok(plan_rank(&plan, llama_of(LLAMA_8B), _i, rank, BACKEND_CUDA, (budget_request){0}, 80 * GIB));
        total += plan.weight_bytes;
    }
    ck_assert_uint_ge(total, 2 * PARAMETERS);
    ck_assert_uint_le(total, 2 * PARAMETERS / 100 * 103);
}
END_TEST

START_TEST(kv_takes_what_remains_and_never_more) {
    budget plan;
    expect_ok(plan_gpu(&plan, (budget_request){0}, SIZE_MAX));
    size_t least = fixed_bytes(&plan) + budget_page_bytes(&plan);
    expect_error(plan_gpu(&plan, (budget_request){0}, least - 1), "too little memory");
    for (size_t free_bytes = least; free_bytes < 200 * GIB; free_bytes += free_bytes / 7) {
        expect_ok(plan_gpu(&plan, (budget_request){0}, free_bytes));
        size_t used = fixed_bytes(&plan) + budget_kv_bytes(&plan);
        ck_assert(used <= free_bytes && free_bytes - used <= 2 * budget_page_bytes(&plan));
    }
}
END_TEST

START_TEST(the_pool_of_adapters_comes_out_of_the_cache) {
    budget without, with;
    expect_ok(plan_gpu(&without, (budget_request){.settings = {.adapter_mb = 400}}, 80 * GIB));
    ck_assert(without.adapter_bytes == 0 && without.limits.adapter_units == 0);
    budget_request request = {.settings = {.has_adapters = true, .max_adapter_rank = 64, .adapter_mb = 400}};
    expect_ok(plan_gpu(&with, request, 80 * GIB));
    ck_assert_int_eq(with.limits.adapter_units, 400 * MIB / ADAPTER_UNIT_BYTES);
    ck_assert_uint_eq(with.adapter_bytes, 400 * MIB + ADAPTER_UNIT_BYTES);
    /* A block has 4 MiB. Beside the pool, each slot gets a second mask, of 16 KB. */
    ck_assert_int_eq(without.limits.kv_blocks - with.limits.kv_blocks, 100 + 4);

    request.settings.adapter_mb = 70000;
    expect_error(plan_gpu(&with, request, 80 * GIB), "adapters 70000");
    request.settings.adapter_mb = INT32_MAX;
    expect_error(plan_gpu(&with, request, SIZE_MAX), "lora.memory_mb is 2147483647, but the most");
    expect_error(
        plan_gpu(&with, (budget_request){.settings = {.has_adapters = true, .max_adapter_rank = 513}}, 80 * GIB),
        "lora.max_rank is 513");
}
END_TEST

START_TEST(no_more_pages_than_the_sequences_can_fill) {
    budget plan;
    expect_ok(plan_gpu(&plan, (budget_request){.settings = {.max_sequences = 3, .max_context = 65}}, 80 * GIB));
    ck_assert_int_eq(plan.limits.kv_blocks, 9);
}
END_TEST

START_TEST(a_cache_size_is_kept_or_refused_with_figures) {
    budget plan;
    expect_ok(plan_gpu(&plan, (budget_request){.settings = {.kv_cache_mb = 43}}, 80 * GIB));
    ck_assert_int_eq(plan.limits.kv_blocks, 10);
    expect_error(plan_gpu(&plan, (budget_request){.settings = {.kv_cache_mb = 3}}, 80 * GIB),
                 "one page of 32 tokens takes 4 MiB");
    expect_error(plan_gpu(&plan, (budget_request){.settings = {.kv_cache_mb = 70000}}, 80 * GIB), "81920 MiB are free");
}
END_TEST

START_TEST(a_default_context_is_lowered_and_an_explicit_one_refused) {
    budget plan;
    budget_request request = {0};
    expect_ok(plan_gpu(&plan, request, 80 * GIB));
    expect_ok(budget_agree(&plan, &request, 100));
    ck_assert(plan.limits.kv_blocks == 100 && plan.limits.max_context == 3200);

    request.settings.max_context = 3201;
    expect_ok(plan_gpu(&plan, request, 80 * GIB));
    expect_error(budget_agree(&plan, &request, 100), "set it to 3200 or less");
    expect_ok(budget_agree(&plan, &request, 101));
    ck_assert_int_eq(plan.limits.max_context, 3201);

    expect_error(plan_gpu(&plan, (budget_request){.settings = {.max_context = 131073}}, 80 * GIB),
                 "supports 131072 tokens");
}
END_TEST

START_TEST(a_promised_context_outlasts_a_small_loss_of_memory) {
    budget_request request = {0};
    budget first, later;
    expect_ok(plan_rank(&first, llama_of(LLAMA_8B), 1, 0, _i, request, SIZE_MAX));
    size_t free_bytes = fixed_bytes(&first) + 4 * GIB;
    expect_ok(plan_rank(&first, llama_of(LLAMA_8B), 1, 0, _i, request, free_bytes));
    expect_ok(budget_agree(&first, &request, first.limits.kv_blocks));
    request.promised_context = first.limits.max_context;
    ck_assert_int_lt(request.promised_context, LLAMA_8B.max_context);

    for (size_t then = free_bytes + GIB; then >= free_bytes - 500 * MIB; then -= 127 * MIB) {
        expect_ok(plan_rank(&later, llama_of(LLAMA_8B), 1, 0, _i, request, then));
        expect_ok(budget_agree(&later, &request, later.limits.kv_blocks));
        ck_assert_int_eq(later.limits.max_context, request.promised_context);
        ck_assert_uint_le(fixed_bytes(&later) + budget_kv_bytes(&later), then);
    }
    expect_ok(plan_rank(&later, llama_of(LLAMA_8B), 1, 0, _i, request, free_bytes - 3 * GIB));
    ck_assert_uint_ge(later.reserve_bytes, first.reserve_bytes / 3 * 2);
    expect_error(budget_agree(&later, &request, later.limits.kv_blocks), "clients were promised a context of");
}
END_TEST

/* Without windows, 1 GiB holds 8,192 tokens. */
START_TEST(windows_lengthen_the_context_that_a_cache_holds) {
    budget_request request = {.settings.kv_cache_mb = 1024};
    budget plan;
    expect_ok(plan_rank(&plan, windowed_model(), 1, 0, BACKEND_CUDA, request, 80 * GIB));
    expect_ok(budget_agree(&plan, &request, plan.limits.kv_blocks));
    ck_assert_uint_eq(budget_kv_bytes(&plan), GIB);
    ck_assert_uint_eq(budget_page_bytes(&plan), PLAN_PAGE_TOKENS * TOKEN_BYTES);
    int32_t context = plan.limits.max_context, window_tokens = 1024 + plan.limits.paced_rows, layer_tokens = 32 * 8192;
    ck_assert_int_le(4 * context + 28 * window_tokens, layer_tokens);
    ck_assert_int_gt(4 * context + 28 * (window_tokens + 2 * PLAN_PAGE_TOKENS), layer_tokens);

    request.settings.max_context = context + 1;
    expect_ok(plan_rank(&plan, windowed_model(), 1, 0, BACKEND_CUDA, request, 80 * GIB));
    expect_error(budget_agree(&plan, &request, plan.limits.kv_blocks), "but the KV cache holds");
}
END_TEST

/* The promise may be shorter than the window, and the new ranks then have other groups than the first. */
START_TEST(a_context_that_windows_allowed_can_be_promised) {
    const architecture *model = windowed_model();
    budget_request request = {0};
    budget first, later;
    expect_ok(plan_rank(&first, model, 1, 0, BACKEND_CUDA, request, SIZE_MAX));
    size_t free_bytes = fixed_bytes(&first) + (_i ? GIB : 100 * MIB);
    expect_ok(plan_rank(&first, model, 1, 0, BACKEND_CUDA, request, free_bytes));
    expect_ok(budget_agree(&first, &request, first.limits.kv_blocks));
    request.promised_context = first.limits.max_context;
    expect_ok(plan_rank(&later, model, 1, 0, BACKEND_CUDA, request, free_bytes - 90 * MIB));
    expect_ok(budget_agree(&later, &request, later.limits.kv_blocks));
    ck_assert_int_eq(later.limits.max_context, request.promised_context);
    ck_assert_int_eq(later.limits.group_count, 1 + _i);
}
END_TEST

START_TEST(all_ranks_of_a_pipeline_have_the_same_groups) {
    const architecture *model = windowed_model();
    budget plans[9];
    for (int32_t rank = 0; rank < 9; rank++) {
        shard part;
        expect_ok(shard_make(&part, model, (shard_grid){3, 3, 0, 0}, rank));
        expect_ok(budget_make(&plans[rank], model, &part, BACKEND_CUDA, &(budget_request){0}, 80 * GIB));
        ck_assert_int_eq(plans[rank].limits.group_count, 2);
        ck_assert_mem_eq(plans[rank].limits.groups, plans[0].limits.groups, sizeof plans->limits.groups);
    }
}
END_TEST

START_TEST(a_cache_size_outlasts_it_too) {
    budget_request request = {.settings = {.kv_cache_mb = 4096, .max_context = 1024}};
    budget plan;
    expect_ok(plan_gpu(&plan, request, SIZE_MAX));
    size_t too_few = fixed_bytes(&plan) + 4 * GIB - 100 * MIB;
    expect_error(plan_gpu(&plan, request, too_few), "too little memory");
    request.promised_context = 1024;
    expect_ok(plan_gpu(&plan, request, too_few));
    ck_assert_uint_eq(budget_kv_bytes(&plan), 4 * GIB);
}
END_TEST

START_TEST(every_running_sequence_has_a_row_and_an_output) {
    static const int32_t SIZES[] = {0, 1, 45, 129, 2000, 9000};
    for (size_t i = 0; i < COUNT_OF(SIZES) * COUNT_OF(SIZES); i++) {
        budget_request request = {
            .settings = {.max_sequences = SIZES[i / COUNT_OF(SIZES)], .max_batch_tokens = SIZES[i % COUNT_OF(SIZES)]}};
        budget plan;
        expect_ok(plan_rank(&plan, llama_of(LLAMA_8B), 1, 0, _i, request, SIZE_MAX));
        const plan_limits *limits = &plan.limits;
        ck_assert(0 < limits->max_sequences && limits->max_sequences <= limits->max_outputs &&
                  limits->max_outputs <= limits->max_rows);
        ck_assert(!request.settings.max_batch_tokens || limits->max_rows == request.settings.max_batch_tokens);
        ck_assert(!request.settings.max_sequences ||
                  limits->max_sequences == MIN_OF(request.settings.max_sequences, limits->max_rows));
    }
}
END_TEST

START_TEST(a_head_size_without_a_kernel_is_refused) {
    transformer_shape shape = LLAMA_8B;
    shape.head_dim = 80;
    budget plan;
    expect_error(plan_rank(&plan, llama_of(shape), 1, 0, BACKEND_CUDA, (budget_request){0}, SIZE_MAX), "head size 80");
    expect_ok(plan_rank(&plan, llama_of(shape), 1, 0, BACKEND_CPU, (budget_request){0}, SIZE_MAX));
}
END_TEST

START_TEST(a_share_is_of_the_whole_device_but_never_more_than_is_free) {
    backend_device gpu = {.free_bytes = 70 * GIB, .total_bytes = 80 * GIB};
    budget_request request = {.ranks_on_device = 2, .world_ranks_on_device = 2};
    ck_assert_uint_eq(budget_share(&gpu, BACKEND_CUDA, &request), 35 * GIB);
    request.settings.memory_share = 0.5F;
    ck_assert_uint_eq(budget_share(&gpu, BACKEND_CPU, &request), 20 * GIB);
    size_t beside_context = budget_share(&gpu, BACKEND_CUDA, &request);
    ck_assert(beside_context > 19 * GIB && beside_context < 20 * GIB - 500 * MIB);
    gpu.free_bytes = 30 * GIB;
    ck_assert_uint_eq(budget_share(&gpu, BACKEND_CUDA, &request), 15 * GIB);
}
END_TEST

START_TEST(a_replica_gets_the_same_share_whether_or_not_the_other_runs) {
    budget_request request = {.ranks_on_device = 2, .world_ranks_on_device = 1, .allowed_bytes = 39 * GIB};
    backend_device empty = {.free_bytes = 78 * GIB, .total_bytes = 80 * GIB};
    backend_device half_full = {.free_bytes = 39 * GIB - 500 * MIB, .total_bytes = 80 * GIB};
    size_t share = budget_share(&empty, BACKEND_CUDA, &request);
    ck_assert(share > 38 * GIB && share < 39 * GIB);
    ck_assert_uint_eq(budget_share(&half_full, BACKEND_CUDA, &request), share);
}
END_TEST

/* The weights take 15 GiB, and the buffers and the reserve about 3. */
START_TEST(a_twin_needs_room_for_as_large_a_cache) {
    budget plan;
    expect_ok(plan_gpu(&plan, (budget_request){0}, 80 * GIB));
    ck_assert(!plan.has_room_for_twin);
    expect_ok(plan_gpu(&plan, (budget_request){.settings.kv_cache_mb = 16 << 10}, 80 * GIB));
    ck_assert(plan.has_room_for_twin);
    expect_ok(plan_gpu(&plan, (budget_request){.settings.kv_cache_mb = 24 << 10}, 80 * GIB));
    ck_assert(!plan.has_room_for_twin);
}
END_TEST

Suite *unit_suite(void) {
    Suite *suite = suite_create("memory budget");
    TCase *tests = tcase_create("plans");
    tcase_add_test(tests, weights_and_pages_have_the_models_size);
    tcase_add_loop_test(tests, ranks_together_hold_the_weights_about_once, 2, 9);
    tcase_add_test(tests, kv_takes_what_remains_and_never_more);
    tcase_add_test(tests, the_pool_of_adapters_comes_out_of_the_cache);
    tcase_add_test(tests, no_more_pages_than_the_sequences_can_fill);
    tcase_add_test(tests, a_cache_size_is_kept_or_refused_with_figures);
    tcase_add_test(tests, a_default_context_is_lowered_and_an_explicit_one_refused);
    tcase_add_loop_test(tests, a_promised_context_outlasts_a_small_loss_of_memory, BACKEND_CPU, BACKEND_CUDA + 1);
    tcase_add_test(tests, windows_lengthen_the_context_that_a_cache_holds);
    tcase_add_loop_test(tests, a_context_that_windows_allowed_can_be_promised, 0, 2);
    tcase_add_test(tests, all_ranks_of_a_pipeline_have_the_same_groups);
    tcase_add_test(tests, a_cache_size_outlasts_it_too);
    tcase_add_loop_test(tests, every_running_sequence_has_a_row_and_an_output, BACKEND_CPU, BACKEND_CUDA + 1);
    tcase_add_test(tests, a_head_size_without_a_kernel_is_refused);
    tcase_add_test(tests, a_share_is_of_the_whole_device_but_never_more_than_is_free);
    tcase_add_test(tests, a_replica_gets_the_same_share_whether_or_not_the_other_runs);
    tcase_add_test(tests, a_twin_needs_room_for_as_large_a_cache);
    suite_add_tcase(suite, tests);
    return suite;
}
