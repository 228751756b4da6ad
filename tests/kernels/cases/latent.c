/* Latent attention. The CPU's cases have small heads. A GPU's have the published sizes, and lie at the borders of its
 * two forms. `columns` is the rank of the queries, and 0 where they come straight from the input. */
#include "tests/kernels/cases/cases.h"

// clang-format off
#define SMALL(heads) .latent = {heads, 40, 8, 24, 16}
#define GLM(heads) .latent = {heads, 512, 64, 192, 256}, GPU_ONLY
#define DEEPSEEK(heads) .latent = {heads, 512, 64, 128, 128}, GPU_ONLY
#define RANK(size) .columns = (size)
#define CASE(name, batch, heads, ...) {&LATENT, name #heads " " #batch, batch, heads, __VA_ARGS__}
#define ONE(run) SEQUENCES(run)

/* Decodes, a chunk of each form, and drafts. */
#define BOTH_FORMS SEQUENCES(CONTEXTS(2, 9, 150), CHUNK(257, 31), {5, 27, 2, 40}, CHUNK(40, 0))

const shape LATENT_SHAPES[] = {
    CASE("", MIXED, SMALL(3), RANK(24)),
    CASE("halved rope, ", MIXED, SMALL(11), .halved_rope = true, .rope_scale = 1.2f, .tables = 3, .spaced_blocks = true),
    CASE("", ONE(CONTEXT(20000)), SMALL(1), RANK(8)),
    CASE("int4, ", EARLY_DRAFTS, SMALL(2), RANK(64), INT4, BLOCKS_OF(32)),
    CASE("NaN, ", EARLY_DRAFTS, SMALL(2), RANK(24), .nan_sequence = true),
    CASE("lora, ", MIXED, SMALL(3), RANK(24), BASE_AND(4)),
    {&LATENT, "published sizes", SEQUENCES(CONTEXT(37), CHUNK(10, 0)), .latent = {2, 512, 64, 192, 256}, RANK(96)},

    /* One row, for which the write to the cache and the merging are folded in. */
    CASE("", ONE(CONTEXT(1)), GLM(20), RANK(768)),
    CASE("", ONE(CONTEXT(64)), DEEPSEEK(16), .halved_rope = true),
    CASE("", ONE(CONTEXT(129)), GLM(20), RANK(64), .tables = 2, .spaced_blocks = true),
    CASE("", ONE(CONTEXT(257)), GLM(3), RANK(64), .halved_rope = true, .rope_scale = 1.2f),
    CASE("", ONE(CONTEXT(768)), GLM(1), RANK(64)),
    CASE("", ONE(CONTEXT(769)), GLM(1), RANK(64)),
    CASE("", ONE(CONTEXT(150)), DEEPSEEK(33), RANK(64)),
    CASE("", ONE(CONTEXT(1700)), DEEPSEEK(1), RANK(64)),
    CASE("", ONE(CONTEXT(20000)), DEEPSEEK(1), RANK(64)),
    CASE("fp8, ", ONE(CONTEXT(97)), DEEPSEEK(9), RANK(256), BLOCK_FP8),
    CASE("lora, ", ONE(CONTEXT(200)), GLM(3), RANK(64), ONE_ADAPTER),

    /* In graphs with padding rows, for each number of tiles and blocks of heads. */
    CASE("", ONE(CONTEXTS(3, 31, 1)), GLM(20), RANK(768)),
    CASE("", SEQUENCES(CONTEXT(5), CONTEXT(3000), CONTEXT(900)), DEEPSEEK(2), RANK(64)),
    CASE("", ONE(CONTEXTS(5, 1, 67)), GLM(7), .halved_rope = true, .rope_scale = 1.2f),
    CASE("", ONE(CONTEXTS(3, 2, 40)), DEEPSEEK(32), RANK(1536)),
    CASE("", ONE(CONTEXTS(2, 3, 70)), DEEPSEEK(43), RANK(64)),
    CASE("", ONE(CONTEXTS(2, 3, 70)), DEEPSEEK(128), RANK(64)),
    CASE("", ONE(CONTEXTS(100, 1, 3)), DEEPSEEK(1), RANK(64), .tables = 3),
    CASE("", SEQUENCES(CONTEXTS(40, 50, 3), CONTEXT(1500)), DEEPSEEK(2), RANK(64)),
    CASE("NaN, ", ONE(CONTEXTS(5, 60, 9)), DEEPSEEK(3), RANK(64), .nan_sequence = true),
    CASE("lora, ", ONE(CONTEXTS(11, 1, 13)), GLM(2), RANK(64), BASE_AND(5)),

    /* Drafts, and chunks that are too short to expand. */
    CASE("", EARLY_DRAFTS, GLM(5), RANK(64)),
    CASE("", ONE(CHUNK(9, 0)), GLM(20), RANK(64)),
    CASE("", ONE(CHUNK(63, 77)), DEEPSEEK(3), .halved_rope = true),
    CASE("", ONE(CHUNK(13, 30)), DEEPSEEK(43), RANK(64)),
    CASE("split, ", SEQUENCES(CHUNK(20, 1100), CONTEXT(70), CHUNK(9, 3), CHUNK(33, 287)), DEEPSEEK(3), RANK(64)),
    CASE("many short, ", SEQUENCES({41, 0, 8, 5}), DEEPSEEK(1), RANK(64)),
    CASE("lora, ", SEQUENCES({150, 3, 3, 20}), DEEPSEEK(2), RANK(64), .adapters = 3),

    /* The expanded form. */
    CASE("expanded, ", ONE(CHUNK(64, 0)), GLM(1), RANK(64)),
    CASE("expanded, ", ONE(CHUNK(128, 128)), GLM(5), .halved_rope = true, .rope_scale = 1.2f),
    CASE("expanded, ", ONE(CHUNK(700, 45)), DEEPSEEK(2), RANK(64), .tables = 2, .spaced_blocks = true),
    CASE("expanded, ", BOTH_FORMS, GLM(3), RANK(64)),
    CASE("expanded, lora, ", BOTH_FORMS, DEEPSEEK(2), .adapters = 3),
    CASE("expanded, lora, ", SEQUENCES({256, 0, 4, 9}), DEEPSEEK(1), RANK(64), BASE_AND(2)),
    CASE("expanded, NaN, ", SEQUENCES({130, 3, 3, 70}), DEEPSEEK(2), RANK(64), .nan_sequence = true),
    {&LATENT, "expanded, narrow keys", ONE(CHUNK(200, 17)), .latent = {1, 512, 64, 128, 256}, GPU_ONLY},
    {&LATENT, "expanded, narrow values", ONE(CHUNK(200, 17)), .latent = {1, 512, 64, 192, 128}, GPU_ONLY},
    /* A pass takes 4,096 keys here. One border falls inside a tile, and the other context takes three passes. */
    CASE("expanded, two passes, ", SEQUENCES(CHUNK(300, 3900), CHUNK(100, 5)), GLM(2), RANK(64)),
    CASE("expanded, three passes, ", SEQUENCES(CHUNK(100, 0), CHUNK(140, 8300)), DEEPSEEK(1), RANK(64)),
    {0},
};
// clang-format on
