/* The shapes are those at which a backend changes its method. A batch of one-row sequences is a decode step, which the
 * CUDA backend pads and replays from a graph; any other it launches as it is. */
#include "tests/kernels/scene.h"

// clang-format off
#define DECODES(count) .sequences = {{1, 0, count, 0}}
#define PROMPT(rows) .sequences = {{rows, 0, 1, 0}}
#define SEQUENCES(...) .sequences = {__VA_ARGS__}
/* One row at the end of a context of this length. */
#define CONTEXT(length) {1, (length) - 1, 1, 0}
#define CONTEXTS(count, first, step) {1, (first) - 1, count, step}
#define CHUNK(rows, position) {rows, position, 1, 0}
#define HEADS(q, kv, dim) .heads = {q, kv, dim, (q) / (kv), 0}

#define PRODUCT(batch, rows, width, ...) \
    {&PROJECT, #rows "x" #width " " #batch, batch, .weight_rows = (rows), .columns = (width), __VA_ARGS__}
#define PLAIN .variants = 4
#define BIASED .variants = 7
#define EVERY .variants = 14
#define ONLY(variant) .first_variant = (variant)

#define MIXED SEQUENCES(CONTEXTS(3, 5, 70), CHUNK(45, 19), CONTEXT(600), CHUNK(3, 0))

const shape CHECKED_SHAPES[] = {
    {&EMBED, "1 row", DECODES(1), .variants = 2, .weight_rows = 8, .columns = 8},
    {&EMBED, "11 decodes", DECODES(11), .variants = 2, .weight_rows = 200, .columns = 576},
    {&EMBED, "mixed", MIXED, .variants = 2, .weight_rows = 64, .columns = 4104},
    {&EMBED, "f16", MIXED, .variants = 2, .weight_rows = 24, .columns = 72, .weights = WEIGHTS_F16},
    {&EMBED, "f32", MIXED, .variants = 2, .weight_rows = 24, .columns = 72, .weights = WEIGHTS_F32},

    PRODUCT(DECODES(1), 8, 8, PLAIN),
    PRODUCT(DECODES(1), 8, 64, EVERY),
    PRODUCT(DECODES(1), 1000, 72, EVERY),
    PRODUCT(DECODES(1), 200, 576, EVERY),
    PRODUCT(DECODES(1), 24, 2048, EVERY),
    PRODUCT(DECODES(1), 1000, 2048, PLAIN),
    PRODUCT(DECODES(1), 24, 4096, EVERY),
    PRODUCT(DECODES(1), 200, 4096, PLAIN),
    PRODUCT(DECODES(1), 24, 5000, BIASED),
    PRODUCT(DECODES(1), 24, 8192, BIASED),
    PRODUCT(DECODES(1), 24, 14336, BIASED),
    PRODUCT(DECODES(1), 8, 18944, BIASED),
    PRODUCT(DECODES(1), 24, 30008, BIASED),
    PRODUCT(DECODES(1), 20008, 64, PLAIN),
    PRODUCT(DECODES(2), 8, 8, PLAIN),
    PRODUCT(DECODES(2), 24, 72, EVERY),
    PRODUCT(DECODES(3), 200, 576, BIASED),
    PRODUCT(DECODES(4), 8, 30008, PLAIN),
    PRODUCT(DECODES(7), 24, 5000, BIASED),
    PRODUCT(DECODES(8), 1000, 64, EVERY),
    PRODUCT(DECODES(9), 24, 2048, BIASED),
    PRODUCT(DECODES(13), 8, 14336, PLAIN),
    PRODUCT(DECODES(16), 24, 4096, BIASED),
    PRODUCT(DECODES(16), 5000, 64, PLAIN),
    PRODUCT(PROMPT(2), 200, 2048, PLAIN),
    PRODUCT(PROMPT(5), 200, 72, EVERY),
    PRODUCT(PROMPT(15), 24, 776, EVERY),
    PRODUCT(DECODES(17), 24, 72, EVERY),
    PRODUCT(DECODES(33), 200, 576, PLAIN),
    PRODUCT(PROMPT(17), 8, 5000, BIASED),
    PRODUCT(MIXED, 200, 64, EVERY),
    PRODUCT(PROMPT(100), 72, 1544, PLAIN),
    PRODUCT(PROMPT(301), 200, 72, BIASED),
    {&PROJECT, "NaN among 5", DECODES(5), PLAIN, .weight_rows = 24, .columns = 72, .nan_sequence = true},
    {&PROJECT, "NaN among 20", DECODES(20), PLAIN, .weight_rows = 24, .columns = 72, .nan_sequence = true},
    {&PROJECT, "f16", MIXED, PLAIN, .weight_rows = 24, .columns = 776, .weights = WEIGHTS_F16},
    {&PROJECT, "f32", MIXED, PLAIN, .weight_rows = 24, .columns = 776, .weights = WEIGHTS_F32},

    {&ATTEND, "decode 1", SEQUENCES(CONTEXT(1)), HEADS(4, 1, 64)},
    {&ATTEND, "decode 2", SEQUENCES(CONTEXT(2)), HEADS(2, 2, 128)},
    {&ATTEND, "decode 31", SEQUENCES(CONTEXT(31)), HEADS(9, 3, 64)},
    {&ATTEND, "decode 32", SEQUENCES(CONTEXT(32)), HEADS(8, 2, 128)},
    {&ATTEND, "decode 33", SEQUENCES(CONTEXT(33)), HEADS(14, 2, 64)},
    {&ATTEND, "decode 129", SEQUENCES(CONTEXT(129)), HEADS(32, 8, 128)},
    {&ATTEND, "decode 1000", SEQUENCES(CONTEXT(1000)), HEADS(16, 2, 64)},
    {&ATTEND, "decode 1000, group 12", SEQUENCES(CONTEXT(1000)), HEADS(24, 2, 128)},
    {&ATTEND, "decode 5000", SEQUENCES(CONTEXT(5000)), HEADS(8, 2, 128)},
    {&ATTEND, "decode 5000, group 32", SEQUENCES(CONTEXT(5000)), HEADS(32, 1, 64)},
    {&ATTEND, "decode long and short", SEQUENCES(CONTEXT(3), CONTEXT(3000), CONTEXT(64)), HEADS(7, 1, 128)},
    {&ATTEND, "decode 13 unequal", SEQUENCES(CONTEXTS(13, 1, 37)), HEADS(6, 2, 128)},
    {&ATTEND, "decode 64 in a row", SEQUENCES(CONTEXTS(64, 1, 1)), HEADS(4, 1, 64)},
    {&ATTEND, "decode 35 unequal, group 1", SEQUENCES(CONTEXTS(35, 2, 9)), HEADS(3, 3, 64)},
    {&ATTEND, "decode groups 1 4 4 2", SEQUENCES(CONTEXTS(3, 20, 150)), .heads = {11, 4, 128, 4, 3}},
    {&ATTEND, "decode inside one group", SEQUENCES(CONTEXTS(3, 20, 150)), .heads = {3, 1, 64, 7, 2}},
    {&ATTEND, "decode groups 12 20", SEQUENCES(CONTEXT(300)), .heads = {32, 2, 64, 32, 20}},
    {&ATTEND, "decode window 1", SEQUENCES(CONTEXTS(3, 1, 32)), HEADS(4, 2, 64), .window = 1},
    {&ATTEND, "decode window 7", SEQUENCES(CONTEXTS(40, 1, 1)), HEADS(4, 2, 128), .window = 7},
    {&ATTEND, "decode window 1000", SEQUENCES(CONTEXTS(3, 999, 901)), HEADS(4, 1, 128), .window = 1000},
    {&ATTEND, "decode norm", SEQUENCES(CONTEXTS(5, 1, 40)), HEADS(8, 2, 128), .head_norm = true},
    {&ATTEND, "decode norm, rope scale", SEQUENCES(CONTEXTS(5, 1, 40)), HEADS(6, 2, 64), .head_norm = true,
     .rope_scale = 1.14f},
    {&ATTEND, "decode 40000", SEQUENCES(CONTEXT(40000)), HEADS(2, 1, 64)},
    {&ATTEND, "decode far", SEQUENCES(CONTEXTS(2, 131000, 71)), HEADS(4, 1, 128), .window = 50},
    {&ATTEND, "decode NaN", SEQUENCES(CONTEXTS(5, 30, 9)), HEADS(4, 2, 64), .nan_sequence = true},
    {&ATTEND, "prefill 2", PROMPT(2), HEADS(4, 1, 64)},
    {&ATTEND, "prefill 2 across pages", SEQUENCES(CHUNK(2, 31)), HEADS(2, 2, 128)},
    {&ATTEND, "prefill 17", SEQUENCES(CHUNK(17, 5)), HEADS(9, 3, 64)},
    {&ATTEND, "prefill 64", PROMPT(64), HEADS(8, 2, 128)},
    {&ATTEND, "prefill 65, group 7", SEQUENCES(CHUNK(65, 45)), HEADS(14, 2, 64)},
    {&ATTEND, "prefill 129, group 1", SEQUENCES(CHUNK(129, 63)), HEADS(2, 2, 128)},
    {&ATTEND, "prefill 300", SEQUENCES(CHUNK(300, 77)), HEADS(4, 1, 128)},
    {&ATTEND, "prefill 300, group 3", PROMPT(300), HEADS(3, 1, 64)},
    {&ATTEND, "prefill after 3000, group 8", SEQUENCES(CHUNK(9, 3000)), HEADS(8, 1, 128)},
    {&ATTEND, "prefill group 12", SEQUENCES(CHUNK(37, 11)), HEADS(24, 2, 128)},
    {&ATTEND, "prefill group 32", SEQUENCES(CHUNK(21, 50)), HEADS(32, 1, 64)},
    {&ATTEND, "prefill 9 prompts", SEQUENCES({11, 0, 9, 13}), HEADS(4, 2, 64)},
    {&ATTEND, "prefill window 1", SEQUENCES(CHUNK(70, 3)), HEADS(4, 2, 64), .window = 1},
    {&ATTEND, "prefill window 7", SEQUENCES(CHUNK(200, 3)), HEADS(2, 2, 128), .window = 7},
    {&ATTEND, "prefill window 100", SEQUENCES(CHUNK(150, 333)), HEADS(4, 1, 64), .window = 100},
    {&ATTEND, "prefill far", SEQUENCES(CHUNK(40, 131000)), HEADS(4, 1, 128), .window = 50},
    {&ATTEND, "mixed", MIXED, HEADS(8, 2, 128)},
    {&ATTEND, "mixed groups 1 4 4 2", MIXED, .heads = {11, 4, 64, 4, 3}},
    {&ATTEND, "mixed groups 3 2", MIXED, .heads = {5, 2, 128, 7, 4}},
    {&ATTEND, "mixed norm, rope scale, window", MIXED, HEADS(6, 2, 128), .head_norm = true, .rope_scale = 1.14f,
     .window = 33},
    {&ATTEND, "mixed norm", MIXED, HEADS(4, 2, 64), .head_norm = true},
    {&ATTEND, "mixed NaN", SEQUENCES({9, 3, 3, 20}, CONTEXT(40)), HEADS(4, 2, 64), .nan_sequence = true},
    {&ATTEND, "head size 8", MIXED, HEADS(5, 1, 8), .head_norm = true},
    {&ATTEND, "head size 104", MIXED, HEADS(4, 2, 104), .head_norm = true},
    {&ATTEND, "head size 256", MIXED, HEADS(2, 1, 256)},

    {&REDUCE, "1 row", DECODES(1), .variants = 2, .columns = 8},
    {&REDUCE, "11 decodes", DECODES(11), .variants = 2, .columns = 576},
    {&REDUCE, "mixed", MIXED, .variants = 2, .columns = 4104},

    {&SAMPLE, "50, alone", DECODES(1), .variants = 17, .vocab_size = 50},
    {&SAMPLE, "7", DECODES(34), .vocab_size = 7},
    {&SAMPLE, "50", DECODES(64), .variants = 3, .vocab_size = 50},
    {&SAMPLE, "1003", DECODES(51), .variants = 3, .vocab_size = 1003},
    {&SAMPLE, "1003, much padding", DECODES(17), .vocab_size = 1003, .shard_width = 8192},
    {&SAMPLE, "4096", DECODES(17), .vocab_size = 4096},
    {&SAMPLE, "128256", DECODES(17), .vocab_size = 128256},
    {&SAMPLE, "151665, alone", DECODES(1), .variants = 4, .vocab_size = 151665},
    {&SAMPLE, "ties in 50", DECODES(34), .vocab_size = 50, .logits = LOGITS_TIED},
    {&SAMPLE, "ties in 32003", DECODES(17), .vocab_size = 32003, .logits = LOGITS_TIED},
    {&SAMPLE, "all equal", DECODES(17), .vocab_size = 5003, .logits = LOGITS_FLAT},
    {&SAMPLE, "history in 50", DECODES(64), .variants = 3, .vocab_size = 50, .history = HISTORY_MIXED},
    {&SAMPLE, "history in 32003", DECODES(17), .vocab_size = 32003, .history = HISTORY_MIXED},
    {&SAMPLE, "all banned", DECODES(17), .vocab_size = 1003, .history = HISTORY_ALL_BANNED},
    {&SAMPLE, "scoring", MIXED, .variants = 2, .vocab_size = 1003, .history = HISTORY_MIXED},
    {&SAMPLE, "not finite", DECODES(13), .variants = 2, .vocab_size = 5003, .logits = LOGITS_NOT_FINITE},
    {&SAMPLE, "not finite, scoring", PROMPT(7), .vocab_size = 1003, .logits = LOGITS_NOT_FINITE},
    {0},
};

/* Llama 3.1 8B. The head is a quarter of its size. */
const shape TIMED_SHAPES[] = {
    PRODUCT(DECODES(1), 6144, 4096, ONLY(0)),
    PRODUCT(DECODES(1), 4096, 4096, ONLY(1)),
    PRODUCT(DECODES(1), 14336, 4096, ONLY(2)),
    PRODUCT(DECODES(1), 4096, 14336, ONLY(1)),
    PRODUCT(DECODES(1), 32064, 4096, ONLY(3)),
    PRODUCT(DECODES(8), 6144, 4096, ONLY(0)),
    PRODUCT(DECODES(16), 14336, 4096, ONLY(2)),
    PRODUCT(DECODES(16), 4096, 14336, ONLY(1)),
    PRODUCT(DECODES(64), 4096, 14336, ONLY(1)),
    PRODUCT(PROMPT(512), 6144, 4096, ONLY(0)),
    {&ATTEND, "decode 1 x 256", SEQUENCES(CONTEXT(256)), HEADS(32, 8, 128)},
    {&ATTEND, "decode 1 x 8192", SEQUENCES(CONTEXT(8192)), HEADS(32, 8, 128)},
    {&ATTEND, "decode 64 x 512", SEQUENCES(CONTEXTS(64, 512, 0)), HEADS(32, 8, 128)},
    {&ATTEND, "prefill 2048", PROMPT(2048), HEADS(32, 8, 128)},
    {&SAMPLE, "1 x 128256", DECODES(1), .variants = 4, .vocab_size = 128256},
    {&SAMPLE, "64 x 128256", DECODES(64), .vocab_size = 128256},
    {0},
};
// clang-format on
