/* Sequences take turns among the adapters, so the rows of one are not adjacent. */
#include "tests/kernels/cases/cases.h"

// clang-format off
#define LORA(batch, rows, width, ...) \
    {&GEMM, "lora " #rows "x" #width " " #batch " " #__VA_ARGS__, batch, .weight_rows = (rows), .columns = (width), \
     __VA_ARGS__}
#define OWN_HEAD(batch, rows, width, percent, ...) \
    {&GEMM, "own rows " #rows "x" #width " " #batch " " #__VA_ARGS__, batch, ONLY(3), .weight_rows = (rows), \
     .columns = (width), .own_percent = (percent), __VA_ARGS__}
#define OWN_EMBED(batch, rows, width, percent, ...) \
    {&EMBED, "own rows " #batch " " #__VA_ARGS__, batch, .variants = 2, .weight_rows = (rows), .columns = (width), \
     .own_percent = (percent), __VA_ARGS__}
#define OWN_SAMPLE(batch, ...) \
    {&SAMPLE, "own vocabulary " #batch " " #__VA_ARGS__, batch, .variants = 2, .vocab_size = 1003, .shard_width = 1152, \
     .own_percent = 100, __VA_ARGS__}
#define LONG_MIXED SEQUENCES(CONTEXTS(9, 9, 1), {101, 0, 8, 3})
#define LONG_PROMPTS SEQUENCES({401, 0, 4, 0}, CONTEXTS(5, 9, 1), {33, 0, 3, 0})

const shape ADAPTED_SHAPES[] = {
    {&EMBED, "lora 1 row", DECODES(1), .variants = 10, .weight_rows = 8, .columns = 8, ONE_ADAPTER},
    {&EMBED, "lora 11 decodes", DECODES(11), .variants = 4, .weight_rows = 200, .columns = 576, BASE_AND(7)},
    {&EMBED, "lora 35 decodes", DECODES(35), .variants = 2, .weight_rows = 24, .columns = 72, .adapters = 10},
    {&EMBED, "lora mixed", MIXED, .variants = 2, .weight_rows = 64, .columns = 4104, BASE_AND(3)},
    {&EMBED, "lora rank 512", MIXED, .variants = 2, .weight_rows = 24, .columns = 72, BASE_AND(2), .rank = 512},
    {&EMBED, "lora unused", DECODES(3), .variants = 2, .weight_rows = 24, .columns = 72, BASE_AND(0)},

    OWN_EMBED(DECODES(1), 8, 8, 100, ONE_ADAPTER),
    OWN_EMBED(DECODES(35), 24, 72, 50, BASE_AND(7), .scale = 11.3f),
    OWN_EMBED(MIXED, 64, 2056, 100, BASE_AND(4), .learned_positions = true),
    OWN_EMBED(MIXED, 24, 72, 1, BASE_AND(3)),
    OWN_HEAD(DECODES(1), 8, 8, 100, ONE_ADAPTER),
    OWN_HEAD(DECODES(1), 328, 776, 100, ONE_ADAPTER),
    OWN_HEAD(DECODES(3), 200, 72, 3, BASE_AND(2), .head_bias = true, .layer_norm = true),
    OWN_HEAD(DECODES(13), 200, 104, 60, BASE_AND(12), .scale = 3, .cap = 2),
    OWN_HEAD(DECODES(13), 64, 64, 1, BASE_AND(12)),
    OWN_HEAD(DECODES(9), 192, 256, 50, BASE_AND(4), INT4),
    OWN_HEAD(DECODES(33), 136, 72, 100, BASE_AND(4), .nan_sequence = true),
    OWN_HEAD(MIXED, 264, 136, 100, .adapters = 3),
    OWN_HEAD(DECODES(64), 20008, 576, 100, BASE_AND(3), GPU_ONLY),
    OWN_HEAD(PROMPT(1600), 200, 72, 70, ONE_ADAPTER, GPU_ONLY),
    OWN_SAMPLE(DECODES(1), .masked = true),
    OWN_SAMPLE(DECODES(19), .history = HISTORY_MIXED),
    OWN_SAMPLE(DECODES(19), .masked = true, .late = true),
    OWN_SAMPLE(MIXED, .masked = true),

    LORA(DECODES(1), 776, 200, .parts = 4, ONE_ADAPTER),
    LORA(DECODES(7), 776, 200, .parts = 4, BASE_AND(4)),
    LORA(DECODES(64), 776, 72, .parts = 4, BASE_AND(9)),
    LORA(PROMPT(600), 776, 72, .parts = 4, ONE_ADAPTER, GPU_ONLY),
    LORA(LONG_MIXED, 776, 72, .parts = 4, BASE_AND(5), GPU_ONLY),
    LORA(DECODES(1), 8, 8, BIASED, ONE_ADAPTER),
    LORA(DECODES(1), 104, 72, EVERY, ONE_ADAPTER),
    LORA(DECODES(1), 200, 576, EVERY, ONE_ADAPTER),
    LORA(DECODES(1), 1000, 2048, BIASED, ONE_ADAPTER),
    LORA(DECODES(1), 96, 4096, BIASED, ONE_ADAPTER, .rank = 16),
    LORA(DECODES(1), 96, 5000, BIASED, ONE_ADAPTER),
    LORA(DECODES(1), 96, 14336, PLAIN, ONE_ADAPTER),
    LORA(DECODES(1), 40, 18944, BIASED, ONE_ADAPTER),
    LORA(DECODES(1), 20008, 64, PLAIN, ONE_ADAPTER),
    LORA(DECODES(1), 104, 776, PLAIN, ONE_ADAPTER, .rank = 512),
    LORA(DECODES(1), 104, 576, BIASED, BASE_AND(0)),
    LORA(DECODES(2), 8, 8, PLAIN, BASE_AND(1)),
    LORA(DECODES(2), 104, 72, EVERY, .adapters = 2),
    LORA(DECODES(3), 200, 576, BIASED, BASE_AND(1)),
    LORA(DECODES(4), 96, 18944, PLAIN, BASE_AND(2)),
    LORA(DECODES(5), 104, 72, PLAIN, BASE_AND(0)),
    LORA(DECODES(7), 104, 5000, BIASED, BASE_AND(2)),
    LORA(DECODES(8), 1000, 64, EVERY, BASE_AND(5)),
    LORA(DECODES(9), 96, 2048, BIASED, ONE_ADAPTER),
    LORA(DECODES(13), 40, 14336, PLAIN, BASE_AND(3)),
    LORA(DECODES(16), 96, 4096, BIASED, .adapters = 16, .rank = 16),
    LORA(DECODES(16), 5000, 64, PLAIN, BASE_AND(6)),
    LORA(PROMPT(2), 200, 2048, PLAIN, ONE_ADAPTER),
    LORA(PROMPT(15), 104, 776, EVERY, ONE_ADAPTER),
    LORA(SEQUENCES({3, 0, 5, 9}), 104, 72, BIASED, BASE_AND(2)),
    LORA(DECODES(17), 8, 8, PLAIN, ONE_ADAPTER),
    LORA(DECODES(17), 104, 72, EVERY, BASE_AND(5)),
    LORA(DECODES(20), 104, 72, PLAIN, BASE_AND(0)),
    LORA(DECODES(33), 200, 576, BIASED, BASE_AND(10)),
    LORA(DECODES(40), 96, 18944, PLAIN, BASE_AND(1), GPU_ONLY),
    LORA(DECODES(64), 104, 1544, BIASED, BASE_AND(2)),
    LORA(DECODES(64), 1000, 4096, PLAIN, .adapters = 32, .rank = 16, GPU_ONLY),
    LORA(DECODES(64), 20008, 64, BIASED, BASE_AND(31), .rank = 16, GPU_ONLY),
    /* Hopper's tiled GEMM takes these heights, and shrinking then runs beside it. */
    LORA(DECODES(17), 192, 2112, EVERY, BASE_AND(5)),
    LORA(PROMPT(90), 192, 2112, BIASED, ONE_ADAPTER),
    LORA(DECODES(64), 4160, 3072, PLAIN, .adapters = 32, .rank = 16, GPU_ONLY),
    LORA(PROMPT(50), 768, 576, .parts = 4, ONE_ADAPTER),
    LORA(DECODES(110), 104, 72, PLAIN, BASE_AND(105)),
    LORA(PROMPT(17), 96, 5000, BIASED, ONE_ADAPTER),
    LORA(PROMPT(40), 104, 72, PLAIN, BASE_AND(0)),
    LORA(PROMPT(100), 5000, 64, PLAIN, ONE_ADAPTER, GPU_ONLY),
    LORA(PROMPT(301), 200, 72, BIASED, ONE_ADAPTER),
    LORA(PROMPT(130), 96, 14336, PLAIN, ONE_ADAPTER, GPU_ONLY),
    LORA(MIXED, 200, 64, EVERY, BASE_AND(2)),
    LORA(MIXED, 104, 776, PLAIN, BASE_AND(2), .rank = 512),
    LORA(SEQUENCES({3, 0, 120, 1}), 104, 72, PLAIN, BASE_AND(110), GPU_ONLY),
    LORA(LONG_PROMPTS, 104, 136, PLAIN, .adapters = 3, GPU_ONLY),
    LORA(LONG_MIXED, 200, 72, EVERY, BASE_AND(7), GPU_ONLY),
    LORA(LONG_MIXED, 104, 776, PLAIN, BASE_AND(2), .rank = 512, GPU_ONLY),
    LORA(LONG_MIXED, 7000, 64, PLAIN, BASE_AND(3), GPU_ONLY),
    LORA(LONG_MIXED, 104, 72, PLAIN, ONE_ADAPTER, .nan_sequence = true, GPU_ONLY),
    LORA(SEQUENCES({1100, 0, 4, 0}), 104, 72, PLAIN, BASE_AND(2), GPU_ONLY),
    LORA(DECODES(5), 104, 72, PLAIN, BASE_AND(1), .nan_sequence = true),
    LORA(DECODES(5), 104, 72, PLAIN, ONE_ADAPTER, .nan_sequence = true),
    LORA(DECODES(20), 104, 72, PLAIN, .adapters = 2, .nan_sequence = true),
    LORA(MIXED, 104, 72, PLAIN, ONE_ADAPTER, .nan_sequence = true),

    ROUTE_CASE("lora ", DECODES(1), SOFTMAX(2, 7), 72, .variants = 4, ONE_ADAPTER),
    ROUTE_CASE("lora ", DECODES(1), SOFTMAX(8, 128), 2048, .variants = 2, ONE_ADAPTER, GPU_ONLY),
    ROUTE_CASE("lora ", DECODES(3), SOFTMAX(2, 8), 64, BASE_AND(0)),
    ROUTE_CASE("lora ", DECODES(11), SIGMOID(4, 300, 2, 4), 1096, .variants = 2, BASE_AND(7), GPU_ONLY),
    ROUTE_CASE("lora ", MIXED, SOFTMAX(4, 21), 64, .variants = 2, BASE_AND(3)),
    ROUTE_CASE("lora ", LONG_PROMPTS, SOFTMAX(3, 40), 136, .variants = 2, BASE_AND(4), GPU_ONLY),
    ROUTE_CASE("lora ", SEQUENCES({1100, 0, 4, 0}), SOFTMAX(2, 13), 72, BASE_AND(2), GPU_ONLY),
    ROUTE_CASE("lora NaN ", LONG_MIXED, SOFTMAX(2, 8), 72, ONE_ADAPTER, .nan_sequence = true, GPU_ONLY),

    EXPERTS_CASE("lora", DECODES(1), 2, 4, 72, 8, .variants = 4, ONE_ADAPTER),
    EXPERTS_CASE("lora", DECODES(1), 8, 10, 2048, 768, .variants = 2, ONE_ADAPTER, GPU_ONLY),
    EXPERTS_CASE("lora rank 512", DECODES(2), 2, 3, 136, 64, .adapters = 2, .rank = 512),
    EXPERTS_CASE("lora unused", DECODES(3), 2, 4, 64, 64, BASE_AND(0)),
    EXPERTS_CASE("lora clamped", DECODES(3), 4, 6, 2880, 192, ONLY(3), BASE_AND(2), MXFP4, .gate = GATE_CLAMPED, GPU_ONLY),
    EXPERTS_CASE("lora range", DECODES(11), 3, 9, 64, 40, .variants = 2, BASE_AND(7), .experts_before = 2,
                 .experts_after = 3),
    EXPERTS_CASE("lora", DECODES(64), 8, 32, 320, 192, BASE_AND(5), INT4, .rank = 16, GPU_ONLY),
    EXPERTS_CASE("lora quantizing", MIXED, 2, 4, 128, 64, BASE_AND(2), BLOCK_FP8, QUANTIZING, .down_differs = true),
    EXPERTS_CASE("lora quantizing", LONG_PROMPTS, 2, 4, 256, 128, BASE_AND(2), BLOCK_FP8, QUANTIZING,
                 .down_differs = true, GPU_ONLY),
    EXPERTS_CASE("lora gelu", LONG_MIXED, 4, 12, 1096, 328, BASE_AND(3), .gate = GATE_GELU_TANH, GPU_ONLY),
    EXPERTS_CASE("lora skewed range", SEQUENCES({3, 0, 120, 1}, {900, 0, 2, 0}), 4, 20, 64, 64, ONLY(1), BASE_AND(6),
                 .routes = ROUTES_SKEWED, .experts_before = 2, .experts_after = 5, GPU_ONLY),
    EXPERTS_CASE("lora NaN", DECODES(5), 2, 3, 64, 64, ONE_ADAPTER, .nan_sequence = true),
    EXPERTS_CASE("lora NaN", LONG_MIXED, 4, 6, 64, 64, ONE_ADAPTER, .nan_sequence = true, GPU_ONLY),
    {0},
};
// clang-format on
