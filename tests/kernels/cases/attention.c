/* The ways in which a model learns of positions, other than by a whole rope; sinks; the norm across heads; the
 * groups of the KV cache; and the layers of Qwen3.5 and Gemma 4. */
#include "tests/kernels/cases/cases.h"

// clang-format off
#define LEARNED(name, batch, ...) \
    {&EMBED, "positions, " name, batch, .variants = 2, .weight_rows = 64, \
     .learned_positions = true, __VA_ARGS__}
/* Once launched as it is, and once from a graph with padding rows. */
#define BOTH_WAYS(name, ...) \
    {&ATTEND, "positions, " name ", mixed", MIXED, __VA_ARGS__}, \
    {&ATTEND, "positions, " name ", decodes", SEQUENCES(CONTEXTS(5, 31, 1), CONTEXT(300)), __VA_ARGS__}

/* Windows start at every place in a page and in 128 keys, in a graph, beside drafts, and for chunks of several tiles. */
#define GROUPS(name, dim, span, ...) \
    {&ATTEND, "groups, " name ", decodes", SEQUENCES(CONTEXTS(19, (span) - 2, 7), CONTEXT(9000)), HEADS(2, 1, dim), \
     .window = (span), __VA_ARGS__}, \
    {&ATTEND, "groups, " name ", mixed", SEQUENCES({9, (span) + 30, 4, 33}, CONTEXT(2000), {3, (span) + 125, 3, 1}), \
     HEADS(4, 2, dim), .window = (span), __VA_ARGS__}, \
    {&ATTEND, "groups, " name ", chunks", SEQUENCES({270, (span) + 127, 4, 43}), HEADS(2, 1, dim), .window = (span), \
     GPU_ONLY, __VA_ARGS__}

#define SHARED_KV .head_norm = true, .sources = ATTEND_STORED
#define SPACED .spaced_blocks = true
#define LAYER(name, batch, ...) {&ATTEND, "layers, " name, batch, __VA_ARGS__}
/* Around pages, the decode kernel's tiles and parts, and the prefill kernels' tiles of rows and of keys. */
#define LAYERS(name, dim, ...) \
    {&ATTEND, "layers, " name ", mixed", SEQUENCES(CONTEXTS(2, 1, 70), CHUNK(13, 25), CHUNK(3, 0)), HEADS(4, 2, dim), \
     __VA_ARGS__}, \
    {&ATTEND, "layers, " name ", decode 35 in a row", SEQUENCES(CONTEXTS(35, 1, 1)), HEADS(8, 1, dim), GPU_ONLY, \
     __VA_ARGS__}, \
    {&ATTEND, "layers, " name ", decode 1500", SEQUENCES(CONTEXT(1500)), HEADS(16, 2, dim), GPU_ONLY, __VA_ARGS__}, \
    {&ATTEND, "layers, " name ", decodes, groups 3 9", SEQUENCES(CONTEXTS(3, 300, 63)), .heads = {12, 2, dim, 16, 13}, \
     .tables = 3, .groups = 2, GPU_ONLY, __VA_ARGS__}, \
    {&ATTEND, "layers, " name ", drafts, window 20", EARLY_DRAFTS, .heads = {5, 2, dim, 8, 5}, .window = 20, GPU_ONLY, \
     __VA_ARGS__}, \
    LONG_CHUNK("layers, " name ", ", 128, 0, 2, 2, dim, 0, __VA_ARGS__), \
    LONG_CHUNK("layers, " name ", ", 333, 77, 4, 2, dim, 0, .tables = 2, __VA_ARGS__), \
    LONG_CHUNK("layers, " name ", ", 300, 245, 3, 1, dim, 100, __VA_ARGS__)

const shape ATTENTION_SHAPES[] = {
    LEARNED("1 row", DECODES(1), .columns = 8),
    LEARNED("11 decodes", SEQUENCES(CONTEXTS(11, 1, 7)), .columns = 2056),
    LEARNED("mixed", MIXED, .columns = 768),
    LEARNED("scale, lora", MIXED, .columns = 72, .scale = 1.7f, BASE_AND(2)),

    BOTH_WAYS("growth", HEADS(4, 2, 128), .growth = {0.1f, 32}),
    BOTH_WAYS("growth, 32 of 64 turn, fp8", HEADS(3, 1, 64), .growth = {0.1f, 33}, .unrotated = 32, FP8_KV),
    {&ATTEND, "positions, growth, drafts, 40 heads", EARLY_DRAFTS, HEADS(40, 2, 128), .growth = {0.2f, 16}, GPU_ONLY},
    BOTH_WAYS("no rope, group 1", HEADS(3, 3, 64), .no_rope = true),
    BOTH_WAYS("64 of 128 turn, group 16", HEADS(16, 1, 128), .unrotated = 64),
    BOTH_WAYS("64 of 256 turn, group 1", HEADS(2, 2, 256), .unrotated = 192),
    {&ATTEND, "positions, 64 of 256 turn, drafts, fp8", EARLY_DRAFTS, HEADS(2, 2, 256), .unrotated = 192, FP8_KV,
     GPU_ONLY},
    LONG_CHUNK("positions, 64 of 128 turn, group 16, ", 203, 77, 32, 2, 128, 0, .unrotated = 64),

    BOTH_WAYS("norm, 64 of 128 turn", HEADS(24, 2, 128), .unrotated = 64, .head_norm = true),
    BOTH_WAYS("norm, 64 of 256 turn, fp8", HEADS(2, 1, 256), .unrotated = 192, .head_norm = true, FP8_KV, GPU_ONLY),

    {&ATTEND, "sinks, mixed", MIXED, .heads = {5, 2, 64, 7, 4}, .sinks = true},
    {&ATTEND, "sinks, decodes", SEQUENCES(CONTEXTS(5, 1, 9), CONTEXT(1500)), HEADS(18, 2, 64), .sinks = true},
    {&ATTEND, "sinks, one decode, fp8", SEQUENCES(CONTEXT(700)), HEADS(8, 1, 64), .sinks = true, FP8_KV, GPU_ONLY},
    LONG_CHUNK("sinks, ", 300, 0, 8, 1, 64, 128, .sinks = true),
    LONG_CHUNK("sinks, size 96, ", 203, 77, 4, 2, 96, 0, .sinks = true),

    {&WIDE_NORM, "1 row", DECODES(1), HEADS(48, 8, 128)},
    {&WIDE_NORM, "mixed, a shared KV head", MIXED, .heads = {5, 2, 64, 7, 4}},
    {&WIDE_NORM, "NaN", DECODES(5), HEADS(2, 1, 96), .nan_sequence = true},

    GROUPS("window 33, 3 tables", 64, 33, .tables = 3),
    GROUPS("window 100, second group", 128, 100, .tables = 11, .groups = 2),
    GROUPS("window 257, fourth group, fp8", 128, 257, .tables = 2, .groups = 4, FP8_KV),
    GROUPS("window 128, size 256, cap", 256, 128, .tables = 5, .groups = 2, .cap = 2),
    GROUPS("window 47, size 96", 96, 47, .tables = 2, .groups = 3),
    {&ATTEND, "groups, window 1024, one decode", SEQUENCES(CONTEXT(32000)), HEADS(4, 2, 128), .window = 1024,
     .tables = 11, .groups = 2},
    {&ATTEND, "groups, full after windows, decodes", SEQUENCES(CONTEXTS(3, 40, 700)), HEADS(4, 2, 64), .tables = 2,
     .groups = 4},
    {&ATTEND, "groups, full after windows, mixed", MIXED, HEADS(4, 2, 128), .tables = 3, .groups = 3},
    {&ATTEND, "groups, a window in a full group", MIXED, HEADS(4, 2, 64), .window = 20, .in_full_group = true},

    LAYERS("Qwen3.5", 256, QWEN35, SPACED),
    LAYERS("Qwen3.5, fp8", 256, QWEN35, SPACED, FP8_KV),
    LAYERS("Gemma 4", 256, GEMMA4),
    LAYERS("Gemma 4, fp8", 256, GEMMA4, SPACED, FP8_KV),
    LAYERS("Gemma 4, key as value", 512, GEMMA4_FULL, SPACED),
    LAYERS("Gemma 4, key as value, fp8", 512, GEMMA4_FULL, FP8_KV),
    LAYERS("shared KV", 256, SHARED_KV, SPACED),
    LAYERS("shared KV, fp8", 512, SHARED_KV, FP8_KV),
    LAYER("size 512", MIXED, HEADS(2, 1, 512), GEMMA4, GPU_ONLY),
    LAYER("size 512, fp8, uneven", MIXED, HEADS(4, 4, 512), FP8_KV, .uneven_heads = true, GPU_ONLY),
    LAYER("size 512, shared KV", MIXED, HEADS(8, 1, 512), SHARED_KV, GPU_ONLY),
    LAYER("size 512, NaN", SEQUENCES({9, 3, 3, 20}, CONTEXT(40)), HEADS(2, 1, 512), GEMMA4_FULL, .nan_sequence = true),
    LAYER("size 512, 32 of 4", SEQUENCES(CONTEXTS(2, 5000, 77)), HEADS(32, 4, 512), GEMMA4_FULL, GPU_ONLY),
    LAYER("two layouts, full", SEQUENCES(CONTEXTS(3, 3000, 77)), HEADS(16, 2, 512), GEMMA4_FULL, .groups = 2,
          .first_heads = {16, 8, 256, 2, 0}, GPU_ONLY),
    LAYER("two layouts, window", SEQUENCES(CONTEXTS(3, 3000, 77)), HEADS(16, 8, 256), GEMMA4, .window = 1024,
          .groups = 2, .first_heads = {16, 2, 512, 8, 0}, GPU_ONLY),
    LONG_CHUNK("layers, Qwen3.5, ", 1100, 999, 4, 1, 256, 0, QWEN35),
    LONG_CHUNK("layers, Gemma 4, ", 1100, 128, 2, 1, 256, 513, GEMMA4),
    LONG_CHUNK("layers, Gemma 4, ", 700, 45, 4, 1, 512, 0, GEMMA4_FULL),
    /* Hopper splits these chunks' keys among two to four blocks. A short context beside them leaves some none. */
    LONG_CHUNK("split keys, Qwen3.5, ", 348, 4100, 4, 1, 256, 0, QWEN35),
    LONG_CHUNK("split keys, Gemma 4, ", 70, 2100, 2, 1, 512, 0, GEMMA4_FULL),
    LONG_CHUNK("split keys, sinks, ", 130, 3075, 2, 1, 64, 0, .sinks = true),
    LONG_CHUNK("split keys, ", 200, 5000, 2, 2, 128, 3100, .tables = 2),
    LONG_CHUNK("split keys, FP8, ", 40, 4200, 4, 1, 128, 0, .fp8_kv = true),
    LAYER("split keys, unequal", SEQUENCES(CHUNK(20, 4500), CHUNK(200, 0), CONTEXT(90)), HEADS(4, 2, 128), GPU_ONLY),
    LAYER("unequal contexts, reordered", SEQUENCES(CONTEXTS(9, 100, 75), {3, 1500, 2, 2300}, CONTEXTS(3, 3500, 2000)),
          HEADS(16, 16, 64), GPU_ONLY),
    LAYER("Qwen3.5, NaN", SEQUENCES({9, 3, 3, 20}, CONTEXT(40)), HEADS(2, 1, 256), QWEN35, .nan_sequence = true),
    LAYER("Qwen3.5, 24 of 4", MIXED, HEADS(24, 4, 256), QWEN35, GPU_ONLY),
    LAYER("gated, size 64", MIXED, HEADS(4, 2, 64), .head_norm = true, .unrotated = 48, .gated = true, SPACED),
    LAYER("gated, size 128, fp8", MIXED, HEADS(4, 2, 128), .gated = true, SPACED, FP8_KV, GPU_ONLY),
    LAYER("gated, 40 of 96 turn", MIXED, HEADS(4, 2, 96), .unrotated = 56, .gated = true, GEMMA4, GPU_ONLY),
    LAYER("key as value, size 128, 32 turn", MIXED, HEADS(4, 2, 128), .unrotated = 96, GEMMA4_FULL, GPU_ONLY),
    LAYER("shared KV, size 64", MIXED, HEADS(4, 2, 64), SHARED_KV, .unrotated = 32, .gated = true),
    LAYER("spaced, size 128", MIXED, HEADS(4, 2, 128), SPACED, GPU_ONLY),
    {0},
};
// clang-format on
