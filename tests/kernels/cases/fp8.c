#include "tests/kernels/cases/cases.h"

// clang-format off
#define NARROW(batch, rows, width, ...) \
    {&GEMM, "fp8 " #rows "x" #width " " #batch, batch, .weight_rows = (rows), .columns = (width), FP8, __VA_ARGS__}
#define NARROW_LORA(batch, rows, width, ...) \
    {&GEMM, "fp8 lora " #rows "x" #width " " #batch, batch, .weight_rows = (rows), .columns = (width), FP8, \
     __VA_ARGS__}
#define WEIGHT_ONLY(batch, rows, width, ...) \
    {&GEMM, "fp8 weight-only " #rows "x" #width " " #batch, batch, .weight_rows = (rows), .columns = (width), \
     .weights = WEIGHTS_FP8, __VA_ARGS__}
#define FEEDS(batch, hidden, width, ...) \
    {&CHAIN, "fp8 " #hidden "x" #width " " #batch, batch, .weight_rows = (hidden), .columns = (width), FP8, __VA_ARGS__}
#define REDUCE_FEEDS(batch, rows, width, ...) \
    {&FEEDING_REDUCE, "fp8 " #rows "x" #width " " #batch, batch, .weight_rows = (rows), .columns = (width), FP8, \
     __VA_ARGS__}
/* The lists of variants, less those for logits. */
#define PLAIN_3 .variants = 3
#define BIASED_6 .variants = 6
#define EVERY_12 .variants = 12
#define PAGES(name, batch, ...) {&ATTEND, "fp8 " name, batch, FP8_KV, __VA_ARGS__}
#define UNEVEN .uneven_heads = true

const shape FP8_SHAPES[] = {
    NARROW(DECODES(1), 16, 16, PLAIN_3),
    NARROW(DECODES(1), 1008, 80, EVERY_12),
    NARROW(DECODES(1), 208, 576, EVERY_12),
    NARROW(DECODES(1), 1008, 2048, PLAIN_3),
    NARROW(DECODES(1), 48, 4096, BIASED_6),
    NARROW(DECODES(1), 48, 5008, BIASED_6),
    NARROW(DECODES(1), 16, 8192, PLAIN_3),
    NARROW(DECODES(1), 48, 14336, BIASED_6),
    NARROW(DECODES(1), 16, 18944, BIASED_6),
    NARROW(DECODES(1), 16, 30000, PLAIN_3),
    NARROW(DECODES(1), 20016, 64, PLAIN_3),
    NARROW(DECODES(2), 16, 16, PLAIN_3),
    NARROW(DECODES(2), 48, 80, EVERY_12),
    NARROW(DECODES(3), 208, 576, BIASED_6),
    NARROW(DECODES(4), 16, 18944, PLAIN_3),
    NARROW(DECODES(7), 48, 5008, BIASED_6),
    NARROW(DECODES(8), 1008, 64, EVERY_12),
    NARROW(DECODES(9), 48, 2048, BIASED_6),
    NARROW(DECODES(13), 16, 14336, PLAIN_3),
    NARROW(DECODES(16), 48, 4096, BIASED_6),
    NARROW(DECODES(16), 5008, 64, PLAIN_3),
    NARROW(PROMPT(5), 208, 80, EVERY_12),
    NARROW(PROMPT(15), 48, 784, BIASED_6),
    NARROW(DECODES(17), 16, 16, PLAIN_3),
    NARROW(DECODES(17), 48, 80, EVERY_12),
    NARROW(DECODES(33), 208, 576, BIASED_6),
    NARROW(DECODES(64), 1008, 4096, PLAIN_3, GPU_ONLY),
    NARROW(PROMPT(17), 16, 5008, BIASED_6),
    NARROW(PROMPT(35), 48, 18944, PLAIN_3, GPU_ONLY),
    NARROW(MIXED, 208, 64, EVERY_12),
    NARROW(PROMPT(40), 48, 5120, PLAIN_3, GPU_ONLY),
    NARROW(PROMPT(40), 48, 5136, PLAIN_3, GPU_ONLY),
    NARROW(PROMPT(100), 80, 1552, PLAIN_3),
    NARROW(PROMPT(301), 208, 80, BIASED_6),
    NARROW(DECODES(5), 48, 80, PLAIN_3, .nan_sequence = true),
    NARROW(DECODES(20), 48, 80, PLAIN_3, .nan_sequence = true),
    WEIGHT_ONLY(DECODES(1), 48, 784, PLAIN_3),
    WEIGHT_ONLY(DECODES(9), 48, 784, PLAIN_3),
    WEIGHT_ONLY(DECODES(16), 208, 576, BIASED_6),
    WEIGHT_ONLY(PROMPT(13), 112, 80, EVERY_12, BASE_AND(2)),
    /* A GPU dequantizes these. A block of that kernel spans 8,192 columns. */
    WEIGHT_ONLY(DECODES(17), 16, 16, PLAIN_3),
    WEIGHT_ONLY(DECODES(33), 208, 576, EVERY_12),
    WEIGHT_ONLY(DECODES(64), 1008, 4096, PLAIN_3, GPU_ONLY),
    WEIGHT_ONLY(PROMPT(35), 48, 8208, PLAIN_3, GPU_ONLY),
    WEIGHT_ONLY(MIXED, 112, 80, BIASED_6, BASE_AND(2)),
    WEIGHT_ONLY(PROMPT(301), 112, 80, PLAIN_3, ONE_ADAPTER),
    WEIGHT_ONLY(DECODES(20), 48, 80, PLAIN_3, .nan_sequence = true),
    NARROW_LORA(DECODES(1), 112, 80, EVERY_12, ONE_ADAPTER),
    NARROW_LORA(DECODES(1), 208, 4096, BIASED_6, ONE_ADAPTER),
    NARROW_LORA(DECODES(1), 96, 18944, PLAIN_3, ONE_ADAPTER),
    NARROW_LORA(DECODES(3), 112, 576, BIASED_6, BASE_AND(1)),
    NARROW_LORA(DECODES(16), 112, 2048, BIASED_6, BASE_AND(5)),
    NARROW_LORA(DECODES(17), 112, 80, EVERY_12, BASE_AND(5)),
    NARROW_LORA(DECODES(64), 208, 4096, PLAIN_3, BASE_AND(2), GPU_ONLY),
    NARROW_LORA(MIXED, 208, 784, BIASED_6, BASE_AND(2)),
    NARROW_LORA(PROMPT(301), 112, 80, BIASED_6, ONE_ADAPTER),
    NARROW_LORA(DECODES(20), 112, 80, PLAIN_3, BASE_AND(1), .nan_sequence = true),

    FEEDS(DECODES(1), 32, 208, ),
    FEEDS(DECODES(16), 32, 1040, ),
    FEEDS(DECODES(17), 16, 16, ),
    FEEDS(DECODES(33), 48, 1024, .variants = 2),
    FEEDS(PROMPT(17), 32, 1040, ),
    FEEDS(MIXED, 64, 4864, GPU_ONLY),
    FEEDS(PROMPT(301), 80, 5136, GPU_ONLY),
    FEEDS(DECODES(64), 64, 14336, GPU_ONLY),
    FEEDS(PROMPT(35), 48, 14336, GPU_ONLY),
    /* The widest row that a GPU quantizes as it gates, and one beyond. */
    FEEDS(PROMPT(18), 32, 32768, GPU_ONLY),
    FEEDS(PROMPT(18), 32, 32784, GPU_ONLY),
    FEEDS(DECODES(20), 32, 208, .variants = 2, .nan_sequence = true),

    REDUCE_FEEDS(DECODES(1), 64, 128, ),
    REDUCE_FEEDS(DECODES(16), 64, 576, ),
    REDUCE_FEEDS(DECODES(17), 64, 576, ),
    REDUCE_FEEDS(DECODES(20), 48, 160, .nan_sequence = true),
    REDUCE_FEEDS(MIXED, 32, 4112, ),
    REDUCE_FEEDS(PROMPT(300), 256, 4096, GPU_ONLY),

    PAGES("decode 1", SEQUENCES(CONTEXT(1)), HEADS(4, 1, 64)),
    PAGES("decode 2", SEQUENCES(CONTEXT(2)), HEADS(2, 2, 128)),
    PAGES("decode 31", SEQUENCES(CONTEXT(31)), HEADS(9, 3, 64)),
    PAGES("decode 32", SEQUENCES(CONTEXT(32)), HEADS(8, 2, 128)),
    PAGES("decode 33", SEQUENCES(CONTEXT(33)), HEADS(14, 2, 64)),
    PAGES("decode 129", SEQUENCES(CONTEXT(129)), HEADS(32, 8, 128), UNEVEN),
    PAGES("decode 1000", SEQUENCES(CONTEXT(1000)), HEADS(16, 4, 64), UNEVEN),
    PAGES("decode 1000, group 12", SEQUENCES(CONTEXT(1000)), HEADS(24, 2, 128)),
    PAGES("decode 5000", SEQUENCES(CONTEXT(5000)), HEADS(8, 2, 128), UNEVEN, GPU_ONLY),
    PAGES("decode 5000, group 32", SEQUENCES(CONTEXT(5000)), HEADS(32, 1, 64), GPU_ONLY),
    PAGES("decode long and short", SEQUENCES(CONTEXT(3), CONTEXT(3000), CONTEXT(64)), HEADS(7, 1, 128)),
    PAGES("decode 13 unequal", SEQUENCES(CONTEXTS(13, 1, 37)), HEADS(8, 4, 128), UNEVEN, GPU_ONLY),
    PAGES("decode 64 in a row", SEQUENCES(CONTEXTS(64, 1, 1)), HEADS(4, 4, 64), UNEVEN),
    PAGES("decode groups 1 4 4 2", SEQUENCES(CONTEXTS(3, 20, 150)), .heads = {11, 4, 128, 4, 3}, UNEVEN),
    PAGES("decode groups 12 20", SEQUENCES(CONTEXT(300)), .heads = {32, 2, 64, 32, 20}),
    PAGES("decode window 1", SEQUENCES(CONTEXTS(3, 1, 32)), HEADS(4, 2, 64), .window = 1),
    PAGES("decode window 7", SEQUENCES(CONTEXTS(40, 1, 1)), HEADS(4, 2, 128), .window = 7, UNEVEN),
    PAGES("decode window 1000", SEQUENCES(CONTEXTS(3, 999, 901)), HEADS(4, 1, 128), .window = 1000, GPU_ONLY),
    PAGES("decode norm", SEQUENCES(CONTEXTS(5, 1, 40)), HEADS(8, 2, 128), .head_norm = true),
    PAGES("decode norm, rope scale", SEQUENCES(CONTEXTS(5, 1, 40)), HEADS(6, 2, 64), .head_norm = true,
          .rope_scale = 1.14f, UNEVEN),
    PAGES("decode far", SEQUENCES(CONTEXTS(2, 131000, 71)), HEADS(4, 1, 128), .window = 50, GPU_ONLY),
    PAGES("decode NaN", SEQUENCES(CONTEXTS(5, 30, 9)), HEADS(4, 2, 64), .nan_sequence = true),
    PAGES("prefill 2 across pages", SEQUENCES(CHUNK(2, 31)), HEADS(2, 2, 128)),
    PAGES("prefill 17", SEQUENCES(CHUNK(17, 5)), HEADS(9, 3, 64), UNEVEN),
    PAGES("prefill 64", PROMPT(64), HEADS(8, 4, 128), UNEVEN),
    PAGES("prefill 65, group 7", SEQUENCES(CHUNK(65, 45)), HEADS(14, 2, 64)),
    PAGES("prefill 300", SEQUENCES(CHUNK(300, 77)), HEADS(8, 4, 128), UNEVEN, GPU_ONLY),
    PAGES("prefill after 3000, group 8", SEQUENCES(CHUNK(9, 3000)), HEADS(8, 1, 128), GPU_ONLY),
    PAGES("prefill group 32", SEQUENCES(CHUNK(21, 50)), HEADS(32, 1, 64)),
    PAGES("prefill 9 prompts", SEQUENCES({11, 0, 9, 13}), HEADS(4, 2, 64)),
    PAGES("prefill window 7", SEQUENCES(CHUNK(200, 3)), HEADS(2, 2, 128), .window = 7, UNEVEN),
    PAGES("prefill window 100", SEQUENCES(CHUNK(150, 333)), HEADS(4, 1, 64), .window = 100),
    PAGES("mixed groups 1 4 4 2", MIXED, .heads = {11, 4, 64, 4, 3}, UNEVEN),
    PAGES("mixed norm, rope scale, window", MIXED, HEADS(6, 2, 128), .head_norm = true, .rope_scale = 1.14f,
          .window = 33),
    PAGES("mixed NaN", SEQUENCES({9, 3, 3, 20}, CONTEXT(40)), HEADS(4, 2, 64), .nan_sequence = true),
    PAGES("head size 8", MIXED, HEADS(5, 1, 8), .head_norm = true),
    PAGES("head size 104", MIXED, HEADS(4, 2, 104), UNEVEN),
    PAGES("head size 256", MIXED, HEADS(2, 1, 256)),
    LONG_CHUNKS("fp8 ", 64, FP8_KV, UNEVEN),
    LONG_CHUNKS("fp8 ", 128, FP8_KV, UNEVEN),
    DRAFTS("fp8 ", FP8_KV, UNEVEN),
    {0},
};
// clang-format on
