/* What only Phi and Gemma need. Every name starts with "family". */
#include "tests/kernels/cases/cases.h"

// clang-format off
#define GELU(batch, rows, width, ...) \
    {&GEMM, "family gelu " #rows "x" #width " " #batch, batch, .weight_rows = (rows), .columns = (width), \
     .function = ACTIVATION_GELU_TANH, __VA_ARGS__}
#define CAPPED(batch, rows, width, ...) \
    {&GEMM, "family cap " #rows "x" #width " " #batch, batch, .weight_rows = (rows), .columns = (width), \
     .cap = 1.5f, __VA_ARGS__}
#define GATED ONLY(2)
#define LOGITS ONLY(3)
#define SUM_NORM ONLY(3)
#define UNEVEN .uneven_heads = true

/* Around pages, decode tiles of 16 tokens, split contexts, and prefill tiles of 128 rows and 32 or 64 keys. */
#define ATTENTION(name, dim, ...) \
    {&ATTEND, "family " name ", mixed", MIXED, HEADS(4, 2, dim), __VA_ARGS__}, \
    {&ATTEND, "family " name ", decode 1", SEQUENCES(CONTEXT(1)), HEADS(2, 2, dim), __VA_ARGS__}, \
    {&ATTEND, "family " name ", decode 35 in a row", SEQUENCES(CONTEXTS(35, 1, 1)), HEADS(3, 1, dim), GPU_ONLY, \
     __VA_ARGS__}, \
    {&ATTEND, "family " name ", decode 1500, group 9", SEQUENCES(CONTEXT(1500)), HEADS(9, 1, dim), GPU_ONLY, \
     __VA_ARGS__}, \
    {&ATTEND, "family " name ", drafts, window 20, groups 3 2", EARLY_DRAFTS, .heads = {5, 2, dim, 7, 4}, \
     .window = 20, GPU_ONLY, __VA_ARGS__}, \
    {&ATTEND, "family " name ", NaN", SEQUENCES({9, 3, 3, 20}, CONTEXT(40)), HEADS(2, 1, dim), .nan_sequence = true, \
     GPU_ONLY, __VA_ARGS__}, \
    LONG_CHUNK("family " name ", ", 128, 0, 2, 2, dim, 0, __VA_ARGS__), \
    LONG_CHUNK("family " name ", ", 203, 77, 2, 1, dim, 0, __VA_ARGS__), \
    LONG_CHUNK("family " name ", ", 300, 45, 3, 1, dim, 100, __VA_ARGS__)

const shape FAMILY_SHAPES[] = {
    {&EMBED, "family scale", MIXED, .variants = 2, .weight_rows = 64, .columns = 2304, .scale = 33.94f},
    {&EMBED, "family scale, lora", DECODES(11), .variants = 2, .weight_rows = 64, .columns = 72, .scale = 8.49f,
     BASE_AND(2)},

    GELU(DECODES(1), 200, 576, EVERY),
    GELU(DECODES(5), 200, 72, GATED),
    GELU(DECODES(13), 24, 2304, ONLY(6)),
    GELU(MIXED, 2056, 64, GATED),
    GELU(DECODES(20), 24, 72, GATED, .nan_sequence = true),
    GELU(DECODES(1), 96, 576, GATED, ONE_ADAPTER),
    GELU(DECODES(11), 96, 72, ONLY(6), BASE_AND(2)),
    GELU(MIXED, 96, 72, GATED, BASE_AND(2)),
    GELU(PROMPT(301), 96, 72, GATED, ONE_ADAPTER),
    NAMED_GEMM("family gelu fp8", DECODES(1), 208, 576, .function = ACTIVATION_GELU_TANH, GATED, FP8),
    NAMED_GEMM("family gelu fp8", DECODES(33), 208, 576, .function = ACTIVATION_GELU_TANH, GATED, FP8),
    NAMED_GEMM("family gelu fp8 lora", DECODES(17), 112, 80, .function = ACTIVATION_GELU_TANH, GATED, FP8, BASE_AND(2)),
    CAPPED(DECODES(1), 2056, 72, PLAIN),
    CAPPED(DECODES(5), 200, 72, LOGITS),
    CAPPED(DECODES(33), 1032, 72, LOGITS),
    CAPPED(MIXED, 200, 72, LOGITS, BASE_AND(2)),
    CAPPED(PROMPT(5), 200, 72, ONLY(13)),
    CAPPED(DECODES(5), 24, 72, LOGITS, .nan_sequence = true),
    NAMED_GEMM("family cap of 30", DECODES(3), 200, 72, .cap = 30, LOGITS),

    {&CHAIN, "family gelu fp8 48x1024", DECODES(33), .weight_rows = 48, .columns = 1024, .function = ACTIVATION_GELU_TANH, FP8},
    {&CHAIN, "family gelu fp8 32x208", DECODES(3), .weight_rows = 32, .columns = 208, .function = ACTIVATION_GELU_TANH, FP8},

    ATTENTION("size 96", 96, .rope_scale = 1.19f),
    ATTENTION("size 96 fp8", 96, FP8_KV, UNEVEN),
    ATTENTION("size 256, norm", 256, .head_norm = true),
    ATTENTION("size 256, cap", 256, .cap = 2),
    ATTENTION("size 256 fp8, cap", 256, .cap = 2, FP8_KV, UNEVEN),
    ATTENTION("size 128, cap", 128, .cap = 2),
    ATTENTION("size 128 fp8, cap", 128, .cap = 2, FP8_KV, UNEVEN),
    ATTENTION("96 of 128 turn", 128, .unrotated = 32, .rope_scale = 1.19f),
    {&ATTEND, "family 96 of 128 turn, fp8", MIXED, HEADS(6, 2, 128), .unrotated = 32, .rope_scale = 1.19f, FP8_KV},
    {&ATTEND, "family 38 of 96 turn", MIXED, HEADS(4, 2, 96), .unrotated = 58},
    {&ATTEND, "family size 96, norm", MIXED, HEADS(4, 2, 96), .head_norm = true},
    {&ATTEND, "family size 256 fp8, norm", MIXED, HEADS(4, 1, 256), .head_norm = true, FP8_KV, GPU_ONLY},
    {&ATTEND, "family size 256, cap of 50", MIXED, HEADS(2, 1, 256), .cap = 50},

    {&REDUCE, "family 1 row", DECODES(1), SUM_NORM, .columns = 8},
    {&REDUCE, "family 11 decodes", DECODES(11), SUM_NORM, .columns = 1152},
    {&REDUCE, "family mixed", MIXED, SUM_NORM, .columns = 5376},
    {&REDUCE, "family NaN", DECODES(5), SUM_NORM, .columns = 576, .nan_sequence = true},
    {0},
};
// clang-format on
