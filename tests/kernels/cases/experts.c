/* The router, the experts, and both as one layer. */
#include "tests/kernels/cases/cases.h"

// clang-format off
#define UNNORMALIZED(k, n, function) .rule = {.count = (n), .chosen = (k), .scoring = (function), .scale = 1.8f}
#define GROUPED_SOFTMAX(k, n, kept, runs) .rule = {(n), (k), SCORING_SOFTMAX, (runs), (kept), .scale = 1}
#define BEST_OF_GROUPS(k, n, kept, runs) \
    .rule = {(n), (k), SCORING_SOFTMAX, (runs), (kept), .scale = 16, .groups_by_best = true}
#define BOTH_SCALES .scale = 0.6f, .expert_scales = true, .normed_gains = true
#define SHARED .folds_shared = true
#define GATED_SHARED .folds_shared = true, .gates_shared = true
#define EACH .variants = 4
#define TIED .logits = LOGITS_TIED
#define FLAT .logits = LOGITS_FLAT
#define NAN_ROWS .nan_sequence = true

#define CLAMPED .gate = GATE_CLAMPED
#define GELU .gate = GATE_GELU_TANH
#define SKEWED .routes = ROUTES_SKEWED
#define SAME .routes = ROUTES_SAME
#define OTHERS_HOLD(before, after) .experts_before = (before), .experts_after = (after)
#define DOWN_IN(kind) .down_differs = true, .down_weights = (kind)

/* From one row to many tiles for each expert. The names of cases say `k` of `n` experts, hidden size x width. */
#define ALL_SIZES(name, ...) \
    EXPERTS_CASE(name, DECODES(1), 2, 4, 64, 64, .variants = 2, __VA_ARGS__), \
    EXPERTS_CASE(name " clamped", DECODES(1), 4, 6, 2880, 192, ONLY(3), CLAMPED, GPU_ONLY, __VA_ARGS__), \
    EXPERTS_CASE(name, DECODES(1), 8, 10, 256, 768, GPU_ONLY, __VA_ARGS__), \
    EXPERTS_CASE(name " range", DECODES(3), 3, 9, 128, 2880, ONLY(1), OTHERS_HOLD(2, 3), GPU_ONLY, __VA_ARGS__), \
    EXPERTS_CASE(name " NaN", DECODES(7), 2, 8, 192, 128, NAN_ROWS, GPU_ONLY, __VA_ARGS__), \
    EXPERTS_CASE(name " gelu", DECODES(13), 8, 40, 128, 64, ONLY(2), GELU, GPU_ONLY, __VA_ARGS__), \
    EXPERTS_CASE(name " clamped range", DECODES(19), 2, 5, 64, 192, ONLY(3), CLAMPED, OTHERS_HOLD(1, 1), \
                 __VA_ARGS__), \
    EXPERTS_CASE(name " skewed", DECODES(64), 4, 32, 320, 192, SKEWED, GPU_ONLY, __VA_ARGS__), \
    EXPERTS_CASE(name " NaN", DECODES(100), 2, 8, 192, 128, ONLY(1), NAN_ROWS, GPU_ONLY, __VA_ARGS__), \
    EXPERTS_CASE(name " clamped", PROMPT(130), 2, 4, 2880, 192, ONLY(3), CLAMPED, GPU_ONLY, __VA_ARGS__), \
    EXPERTS_CASE(name " all alike", PROMPT(300), 2, 16, 128, 320, ONLY(2), SAME, GPU_ONLY, __VA_ARGS__), \
    EXPERTS_CASE(name " skewed range", PROMPT(2100), 4, 20, 192, 128, SKEWED, OTHERS_HOLD(2, 5), GPU_ONLY, __VA_ARGS__)

/* One case for each kind of kernel. */
#define SOME_SIZES(name, ...) \
    EXPERTS_CASE(name, DECODES(1), 2, 4, 832, 320, GPU_ONLY, __VA_ARGS__), \
    EXPERTS_CASE(name, DECODES(21), 2, 3, 192, 64, ONLY(1), __VA_ARGS__), \
    EXPERTS_CASE(name, PROMPT(500), 2, 5, 576, 320, ONLY(3), GPU_ONLY, __VA_ARGS__)

#define MIXTURE_CASE(name, batch, routing, hidden, inner, ...) \
    {&MIXTURE, name " " #routing " " #hidden "x" #inner " " #batch, batch, routing, .columns = (hidden), \
     .width = (inner), __VA_ARGS__}

const shape EXPERTS_SHAPES[] = {
    ROUTE_CASE("", DECODES(1), SOFTMAX(2, 8), 64, EACH),
    ROUTE_CASE("", DECODES(1), SOFTMAX(8, 128), 2048, EACH, GPU_ONLY),
    ROUTE_CASE("", DECODES(1), SOFTMAX(4, 32), 2880, EACH),
    ROUTE_CASE("", DECODES(1), SIGMOID(8, 256, 4, 8), 7168, .variants = 2, GPU_ONLY),
    ROUTE_CASE("", DECODES(2), SOFTMAX(1, 1), 8, .variants = 2),
    ROUTE_CASE("", DECODES(3), SOFTMAX(3, 3), 72, .variants = 2),
    ROUTE_CASE("", DECODES(5), SOFTMAX(8, 40), 1536, EACH),
    ROUTE_CASE("", DECODES(8), SOFTMAX(10, 512), 2048, .variants = 2, GPU_ONLY),
    ROUTE_CASE("", DECODES(9), SIGMOID(8, 160, 1, 1), 5120, .variants = 2, GPU_ONLY),
    ROUTE_CASE("", DECODES(13), SOFTMAX(16, 512), 72, .variants = 2),
    ROUTE_CASE("", DECODES(17), SIGMOID(6, 160, 3, 8), 136, EACH),
    ROUTE_CASE("", DECODES(33), SIGMOID(16, 512, 5, 32), 200, .variants = 2, GPU_ONLY),
    ROUTE_CASE("", DECODES(64), SOFTMAX(8, 128), 2048, .variants = 2, GPU_ONLY),
    ROUTE_CASE("", DECODES(100), SOFTMAX(4, 61), 776, .variants = 2, GPU_ONLY),
    ROUTE_CASE("", PROMPT(15), UNNORMALIZED(4, 60, SCORING_SOFTMAX), 200, EACH),
    ROUTE_CASE("", PROMPT(15), UNNORMALIZED(2, 7, SCORING_SIGMOID), 200, EACH),
    ROUTE_CASE("", MIXED, GROUPED_SOFTMAX(4, 12, 2, 6), 64, .variants = 2),
    ROUTE_CASE("choice bias ", MIXED, SOFTMAX(4, 21), 64, .variants = 2, .choice_bias = true),
    ROUTE_CASE("", PROMPT(130), SOFTMAX(2, 10), 64, .variants = 2),
    ROUTE_CASE("", PROMPT(512), SOFTMAX(8, 128), 520, .variants = 2, GPU_ONLY),
    ROUTE_CASE("", PROMPT(513), SOFTMAX(8, 40), 2880, EACH, GPU_ONLY),
    ROUTE_CASE("", PROMPT(600), SOFTMAX(3, 7), 72, .variants = 2, GPU_ONLY),
    ROUTE_CASE("", PROMPT(700), SOFTMAX(10, 512), 64, ONLY(1), GPU_ONLY),
    ROUTE_CASE("", PROMPT(2100), SIGMOID(8, 160, 4, 8), 128, GPU_ONLY),
    ROUTE_CASE("", DECODES(9), BEST_OF_GROUPS(6, 160, 3, 8), 136, .variants = 2),
    ROUTE_CASE("", PROMPT(520), BEST_OF_GROUPS(4, 24, 2, 6), 64, GPU_ONLY),
    ROUTE_CASE("scaled ", DECODES(3), SOFTMAX(8, 128), 72, EACH, BOTH_SCALES),
    ROUTE_CASE("scaled ", DECODES(33), SOFTMAX(8, 256), 200, .variants = 2, BOTH_SCALES, GPU_ONLY),
    ROUTE_CASE("scaled ", PROMPT(520), SOFTMAX(3, 7), 72, .variants = 2, BOTH_SCALES, GPU_ONLY),
    ROUTE_CASE("shared ", DECODES(2), SIGMOID(4, 64, 1, 1), 136, .variants = 2, SHARED),
    ROUTE_CASE("shared gated ", DECODES(1), SOFTMAX(8, 256), 2048, .variants = 2, GATED_SHARED, GPU_ONLY),
    ROUTE_CASE("shared gated ", DECODES(5), SOFTMAX(2, 6), 328, EACH, GATED_SHARED),
    ROUTE_CASE("shared gated ", DECODES(19), SOFTMAX(15, 511), 72, .variants = 2, GATED_SHARED, GPU_ONLY),
    ROUTE_CASE("shared gated ", PROMPT(512), SOFTMAX(8, 128), 200, .variants = 2, GATED_SHARED, GPU_ONLY),
    ROUTE_CASE("shared gated NaN ", DECODES(5), SOFTMAX(4, 32), 72, NAN_ROWS, GATED_SHARED),
    ROUTE_CASE("large logits ", DECODES(5), SOFTMAX(4, 32), 64, ONLY(1), .mean_logit = 90),
    ROUTE_CASE("ties ", DECODES(11), SOFTMAX(8, 128), 200, EACH, TIED),
    ROUTE_CASE("ties ", DECODES(11), SIGMOID(8, 160, 3, 8), 200, .variants = 2, TIED),
    ROUTE_CASE("ties ", PROMPT(520), SOFTMAX(8, 40), 64, TIED, GPU_ONLY),
    ROUTE_CASE("all equal ", DECODES(3), SOFTMAX(16, 512), 64, .variants = 2, FLAT),
    ROUTE_CASE("all equal ", DECODES(3), SIGMOID(8, 40, 2, 8), 64, .variants = 2, FLAT),
    ROUTE_CASE("NaN ", DECODES(5), SOFTMAX(8, 128), 72, .variants = 2, NAN_ROWS),
    ROUTE_CASE("NaN ", DECODES(20), SIGMOID(8, 160, 3, 8), 72, .variants = 2, NAN_ROWS),
    ROUTE_CASE("NaN ", SEQUENCES({200, 0, 3, 0}), SOFTMAX(4, 32), 72, NAN_ROWS, GPU_ONLY),
    ROUTE_CASE("infinite ", DECODES(3), SOFTMAX(4, 40), 64, ONLY(1), .logits = LOGITS_NOT_FINITE),
    ROUTE_CASE("infinite ", DECODES(3), SIGMOID(4, 40, 2, 4), 64, ONLY(1), .logits = LOGITS_NOT_FINITE),
    ROUTE_CASE("f16 ", MIXED, SOFTMAX(2, 6), 72, .weights = WEIGHTS_F16),
    ROUTE_CASE("f32 ", MIXED, SOFTMAX(2, 6), 72, .weights = WEIGHTS_F32),

    ALL_SIZES("bf16", .weights = WEIGHTS_BF16),
    ALL_SIZES("row-FP8", .weights = WEIGHTS_FP8),
    ALL_SIZES("row-FP8 quantizing", FP8),
    ALL_SIZES("block-FP8", BLOCK_FP8),
    ALL_SIZES("block-FP8 quantizing", BLOCK_FP8, QUANTIZING),
    ALL_SIZES("block-FP8 quantizing, then bf16", BLOCK_FP8, QUANTIZING, DOWN_IN(WEIGHTS_BF16)),
    ALL_SIZES("int4", INT4),
    ALL_SIZES("int4 by 32, zeros", INT4, BLOCKS_OF(32), ZEROS),
    ALL_SIZES("int8", INT8),
    ALL_SIZES("MXFP4", MXFP4),
    ALL_SIZES("NVFP4", NVFP4),
    SOME_SIZES("row-FP8 quantizing, then int8", FP8, DOWN_IN(WEIGHTS_INT8)),
    SOME_SIZES("block-FP8 by 16", BLOCK_FP8, BLOCKS_OF(16)),
    SOME_SIZES("block-FP8 by 64, quantizing", BLOCK_FP8, BLOCKS_OF(64), QUANTIZING),
    SOME_SIZES("row-FP8 quantizing, then block-FP8 by 32", FP8, DOWN_IN(WEIGHTS_FP8_BLOCKS), BLOCKS_OF(32)),
    SOME_SIZES("int4 by rows", INT4, BLOCKS_OF(FORMAT_WHOLE_ROW)),
    SOME_SIZES("int4 scattered, zeros", INT4, BLOCKS_OF(32), SCATTERED, ZEROS),
    SOME_SIZES("int8 by 64, zeros", INT8, BLOCKS_OF(64), ZEROS),
    SOME_SIZES("NVFP4, then row-FP8", NVFP4, DOWN_IN(WEIGHTS_FP8)),

    /* Sizes that only some formats have. */
    EXPERTS_CASE("bf16", DECODES(1), 2, 4, 72, 8, EACH),
    EXPERTS_CASE("bf16", DECODES(6), 2, 4, 1096, 40, EACH),
    EXPERTS_CASE("bf16", PROMPT(230), 2, 3, 72, 24, EACH),
    EXPERTS_CASE("bf16", DECODES(1), 2, 2, 256, 14336, GPU_ONLY),
    EXPERTS_CASE("bf16", DECODES(2), 2, 3, 7168, 256, GPU_ONLY),
    EXPERTS_CASE("f16", MIXED, 2, 4, 72, 24, .weights = WEIGHTS_F16),
    EXPERTS_CASE("f32", MIXED, 2, 4, 72, 24, .weights = WEIGHTS_F32),
    EXPERTS_CASE("block-FP8", DECODES(2), 2, 4, 208, 48, ONLY(1), BLOCK_FP8),
    EXPERTS_CASE("block-FP8 quantizing", PROMPT(90), 2, 4, 208, 144, ONLY(1), BLOCK_FP8, QUANTIZING),
    EXPERTS_CASE("block-FP8 quantizing", PROMPT(200), 2, 4, 128, 96, BLOCK_FP8, QUANTIZING, GPU_ONLY),

    /* How the pairs fall among the experts and the ranks. */
    EXPERTS_CASE("bf16 none held", DECODES(1), 2, 3, 64, 64, .variants = 2, OTHERS_HOLD(3, 0)),
    EXPERTS_CASE("int4 none held", PROMPT(40), 2, 3, 64, 64, .variants = 2, OTHERS_HOLD(1, 2), INT4),
    EXPERTS_CASE("bf16 none chosen", DECODES(1), 2, 8, 64, 64, .variants = 2, SAME, OTHERS_HOLD(2, 3)),
    EXPERTS_CASE("bf16 none chosen", PROMPT(70), 2, 8, 64, 64, .variants = 2, SAME, OTHERS_HOLD(2, 3)),
    EXPERTS_CASE("bf16 one held", DECODES(11), 2, 8, 64, 64, .variants = 2, OTHERS_HOLD(4, 3)),
    EXPERTS_CASE("bf16 one held", PROMPT(300), 2, 8, 64, 64, .variants = 2, OTHERS_HOLD(7, 0), GPU_ONLY),
    EXPERTS_CASE("bf16 all alike", DECODES(16), 1, 8, 64, 64, SAME),
    EXPERTS_CASE("bf16 all alike", DECODES(128), 1, 128, 64, 64, SAME, GPU_ONLY),
    /* `widen` is so tall that Hopper gets its rows spread to their places. */
    EXPERTS_CASE("bf16 tall range", PROMPT(400), 2, 5, 192, 1536, .variants = 2, OTHERS_HOLD(1, 1), GPU_ONLY),
    EXPERTS_CASE("bf16 all alike", PROMPT(3000), 1, 8, 64, 64, SAME, GPU_ONLY),
    EXPERTS_CASE("bf16", DECODES(1), 16, 512, 64, 64, GPU_ONLY),
    EXPERTS_CASE("bf16", DECODES(2), 16, 512, 64, 64, GPU_ONLY),
    EXPERTS_CASE("bf16", DECODES(4), 8, 128, 64, 64, GPU_ONLY),
    EXPERTS_CASE("bf16", DECODES(9), 16, 512, 16, 8, ONLY(1)),
    EXPERTS_CASE("bf16", DECODES(33), 10, 512, 64, 64, GPU_ONLY),
    EXPERTS_CASE("bf16 range", PROMPT(700), 8, 160, 64, 64, OTHERS_HOLD(54, 53), GPU_ONLY),
    EXPERTS_CASE("bf16 skewed", PROMPT(4100), 16, 512, 64, 64, SKEWED, GPU_ONLY),
    EXPERTS_CASE("bf16 clamped NaN", SEQUENCES({9, 0, 3, 0}), 2, 4, 64, 64, .variants = 2, CLAMPED, NAN_ROWS),
    EXPERTS_CASE("bf16 gelu", DECODES(2), 2, 4, 64, 64, GELU),

    MIXTURE_CASE("bf16", DECODES(1), SOFTMAX(8, 32), 2048, 128, .variants = 2, GPU_ONLY),
    MIXTURE_CASE("bf16", DECODES(3), SIGMOID(4, 20, 2, 4), 64, 64, EACH),
    MIXTURE_CASE("bf16 range", DECODES(11), SIGMOID(8, 160, 1, 1), 128, 64, OTHERS_HOLD(40, 80), GPU_ONLY),
    MIXTURE_CASE("bf16 none held", DECODES(5), SOFTMAX(2, 3), 64, 64, OTHERS_HOLD(3, 0)),
    MIXTURE_CASE("bf16 NaN", DECODES(5), SOFTMAX(2, 8), 64, 64, NAN_ROWS),
    MIXTURE_CASE("bf16 NaN", DECODES(35), SOFTMAX(2, 8), 128, 64, NAN_ROWS, GPU_ONLY),
    MIXTURE_CASE("bf16", PROMPT(600), SIGMOID(4, 40, 2, 4), 192, 64, GPU_ONLY),
    MIXTURE_CASE("block-FP8", DECODES(1), SIGMOID(8, 16, 1, 1), 1024, 384, BLOCK_FP8, GPU_ONLY),
    MIXTURE_CASE("block-FP8", DECODES(50), SIGMOID(8, 64, 1, 1), 256, 128, BLOCK_FP8, GPU_ONLY),
    MIXTURE_CASE("MXFP4 clamped", DECODES(1), SOFTMAX(4, 8), 2880, 320, ONLY(3), MXFP4, CLAMPED, GPU_ONLY),
    MIXTURE_CASE("MXFP4 clamped", DECODES(19), SOFTMAX(4, 32), 320, 192, ONLY(3), MXFP4, CLAMPED, GPU_ONLY),
    MIXTURE_CASE("int4", MIXED, SOFTMAX(2, 4), 64, 64, INT4),
    {0},
};
// clang-format on
