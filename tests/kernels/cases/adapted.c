/* Sequences take turns among the adapters, so the rows of one are not adjacent. */
#include "tests/kernels/cases/cases.h"

// clang-format off
#define LORA(batch, rows, width, ...) \
    {&GEMM, "lora " #rows "x" #width " " #batch " " #__VA_ARGS__, batch, .weight_rows = (rows), .columns = (width), \
     __VA_ARGS__}
#define LONG_MIXED SEQUENCES(CONTEXTS(9, 9, 1), {101, 0, 8, 3})
#define LONG_PROMPTS SEQUENCES({401, 0, 4, 0}, CONTEXTS(5, 9, 1), {33, 0, 3, 0})

const shape ADAPTED_SHAPES[] = {
    {&EMBED, "lora 1 row", DECODES(1), .variants = 10, .weight_rows = 8, .columns = 8, ONE_ADAPTER},
    {&EMBED, "lora 11 decodes", DECODES(11), .variants = 4, .weight_rows = 200, .columns = 576, BASE_AND(7)},
    {&EMBED, "lora 35 decodes", DECODES(35), .variants = 2, .weight_rows = 24, .columns = 72, .adapters = 10},
    {&EMBED, "lora mixed", MIXED, .variants = 2, .weight_rows = 64, .columns = 4104, BASE_AND(3)},
    {&EMBED, "lora rank 512", MIXED, .variants = 2, .weight_rows = 24, .columns = 72, BASE_AND(2), .rank = 512},
    {&EMBED, "lora unused", DECODES(3), .variants = 2, .weight_rows = 24, .columns = 72, BASE_AND(0)},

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
    {0},
};
// clang-format on
