/* Steps with drafts, all of which have "settle" in their names. On a GPU, those with at most 256 rows in short
 * sequences are padded and replayed from a graph that is captured at first use, and the others are launched as they
 * are. */
#include "tests/kernels/cases/cases.h"

// clang-format off
#define TARGET(operation, name, ...) {&(operation), "settle target, " name, .settling = IN_TARGET, __VA_ARGS__}
#define DRAFTER(operation, name, ...) {&(operation), "settle drafter, " name, .settling = IN_DRAFTER, __VA_ARGS__}
#define BOTH(...) TARGET(__VA_ARGS__), DRAFTER(__VA_ARGS__)
#define STEPS(name, count, vocabulary, length, ...) \
    {&SPECULATE, "settle " name, SEQUENCES({1, 5, count, 3}), .vocab_size = (vocabulary), .steps = (length), \
     .variants = 3, __VA_ARGS__}
#define ROWS(rows, position, count, step) SEQUENCES({rows, position, count, step})
#define SMALL_LATENT .latent = {3, 40, 8, 24, 16}, .columns = 24
#define GLM_LATENT(heads) .latent = {heads, 512, 64, 192, 256}, .columns = 64, GPU_ONLY
#define STORES .only_stores = true
#define BLOCK .sees_block = true

const shape DRAFT_SHAPES[] = {
    STEPS("one stream", 1, 256, 30, .nan_sequence = false),
    STEPS("7 streams", 7, 256, 16, .nan_sequence = false),
    STEPS("7 streams, NaN", 7, 256, 9, .nan_sequence = true),
    STEPS("3 streams, 20032 tokens", 3, 20032, 7, GPU_ONLY),
    STEPS("45 streams", 45, 512, 9, GPU_ONLY),
    STEPS("200 streams", 200, 256, 7, GPU_ONLY),

    BOTH(COPY, "8", ROWS(1, 20, 1, 0), .columns = 8, .variants = 4),
    BOTH(COPY, "264", MIXED, .columns = 264, .variants = 4),
    TARGET(COPY, "4096", ROWS(4, 20, 3, 0), .columns = 4096, .variants = 4, GPU_ONLY),
    TARGET(COPY, "12296", ROWS(1, 20, 3, 0), .columns = 12296, .variants = 4, GPU_ONLY),
    DRAFTER(COPY, "136", ROWS(1, 20, 11, 0), .columns = 136, .variants = 2, ONLY(4)),
    DRAFTER(COPY, "8200", SEQUENCES({3, 20, 3, 0}, CHUNK(30, 0)), .columns = 8200, .variants = 2, ONLY(4)),
    {&JOIN, "settle drafter, cell", DECODES(3), .columns = 136, ONLY(7)},

    BOTH(ATTEND, "one row", SEQUENCES(CONTEXT(66)), HEADS(8, 2, 128)),
    BOTH(ATTEND, "one row, far", SEQUENCES(CONTEXT(2050)), HEADS(32, 8, 128), GPU_ONLY),
    BOTH(ATTEND, "decodes", SEQUENCES(CONTEXTS(11, 1, 16)), HEADS(4, 2, 64), .head_norm = true, .tables = 2),
    BOTH(ATTEND, "3 drafts", ROWS(4, 257, 1, 0), HEADS(32, 8, 128), .variants = 3, GPU_ONLY),
    BOTH(ATTEND, "3 drafts of 16", ROWS(4, 130, 16, 7), HEADS(32, 8, 128), GPU_ONLY),
    BOTH(ATTEND, "early drafts", EARLY_DRAFTS, HEADS(4, 2, 64), .groups = 2),
    BOTH(ATTEND, "early drafts, NaN", EARLY_DRAFTS, HEADS(4, 2, 64), .nan_sequence = true, GPU_ONLY),
    BOTH(ATTEND, "late drafts, fp8", LATE_DRAFTS, HEADS(8, 2, 128), FP8_KV, GPU_ONLY),
    BOTH(ATTEND, "gated drafts", ROWS(4, 29, 3, 33), HEADS(8, 1, 256), QWEN35, GPU_ONLY),
    BOTH(ATTEND, "growing queries, odd rope", EARLY_DRAFTS, HEADS(4, 2, 64), .growth = {0.3f, 8}, .unrotated = 44),
    BOTH(ATTEND, "9 and 16 rows", SEQUENCES({9, 27, 3, 20}, {16, 17, 2, 100}), HEADS(4, 1, 96), GPU_ONLY),
    BOTH(ATTEND, "beside a chunk", SEQUENCES({4, 30, 3, 33}, CHUNK(140, 19), CONTEXT(99)), HEADS(4, 2, 64)),
    BOTH(ATTEND, "more than fit a graph", ROWS(8, 20, 37, 3), HEADS(4, 1, 128), GPU_ONLY),
    TARGET(ATTEND, "window", LATE_DRAFTS, HEADS(4, 1, 64), .window = 130, .groups = 4),
    TARGET(ATTEND, "stored", EARLY_DRAFTS, HEADS(4, 1, 256), .sources = ATTEND_STORED, GPU_ONLY),
    DRAFTER(ATTEND, "window", LATE_DRAFTS, HEADS(4, 1, 64), .window = 130, .in_full_group = true, .groups = 3),
    DRAFTER(ATTEND, "stores, one row", SEQUENCES(CONTEXT(700)), HEADS(8, 2, 128), STORES),
    DRAFTER(ATTEND, "stores, decodes", SEQUENCES(CONTEXTS(5, 9, 130)), HEADS(8, 2, 128), STORES, FP8_KV, GPU_ONLY),
    DRAFTER(ATTEND, "stores, drafts", EARLY_DRAFTS, HEADS(4, 2, 64), STORES, .head_norm = true),
    DRAFTER(ATTEND, "stores without queries", MIXED, .heads = {0, 2, 128, 4, 0}, STORES, .head_norm = true),
    DRAFTER(ATTEND, "block of 16", ROWS(16, 1020, 1, 0), HEADS(8, 2, 128), BLOCK, .head_norm = true, GPU_ONLY),
    DRAFTER(ATTEND, "blocks of 5", ROWS(5, 0, 7, 14), HEADS(4, 2, 64), BLOCK, .head_norm = true),
    DRAFTER(ATTEND, "blocks, window", ROWS(8, 9, 3, 30), HEADS(4, 2, 64), BLOCK, .window = 20, .in_full_group = true),
    DRAFTER(ATTEND, "70 blocks of 16", ROWS(16, 9, 70, 1), HEADS(4, 1, 64), BLOCK, GPU_ONLY),

    BOTH(LATENT, "small", EARLY_DRAFTS, SMALL_LATENT),
    DRAFTER(LATENT, "small, stores", MIXED, SMALL_LATENT, STORES),
    DRAFTER(LATENT, "small, blocks", ROWS(5, 0, 4, 14), SMALL_LATENT, BLOCK),
    BOTH(LATENT, "brief", SEQUENCES(CONTEXT(130)), GLM_LATENT(20)),
    BOTH(LATENT, "nominally brief", SEQUENCES(CONTEXT(770)), GLM_LATENT(1)),
    BOTH(LATENT, "decodes", SEQUENCES(CONTEXTS(5, 31, 33)), GLM_LATENT(3)),
    BOTH(LATENT, "drafts", ROWS(4, 30, 3, 65), GLM_LATENT(20)),
    BOTH(LATENT, "beside chunks", SEQUENCES({4, 30, 2, 65}, CHUNK(130, 3), CHUNK(20, 40)), GLM_LATENT(2)),
    BOTH(LATENT, "more than fit a graph", ROWS(8, 20, 34, 1), GLM_LATENT(1)),
    DRAFTER(LATENT, "stores, one row", SEQUENCES(CONTEXT(130)), GLM_LATENT(2), STORES),
    DRAFTER(LATENT, "stores", MIXED, GLM_LATENT(2), STORES),
    DRAFTER(LATENT, "blocks", ROWS(8, 28, 3, 65), GLM_LATENT(2), BLOCK),

    TARGET(DELTA, "small", ROWS(8, 0, 9, 0), .delta = {5, 3, 2, 1, 16, 24, 4, 8}, .chain = "dl1d"),
    TARGET(DELTA, "one stream", ROWS(4, 0, 1, 0), DELTA_ROOM(3, 2, 4), .chain = "dd1d", .variants = 3, GPU_ONLY),
    TARGET(DELTA, "9 streams", ROWS(8, 0, 9, 0), DELTA_ROOM(8, 1, 2), .chain = "dl1d", GPU_ONLY),
    {0},
};
// clang-format on
