/* Gated DeltaNet. A GPU takes runs of up to 16 rows one row at a time, and longer ones in chunks of 32. The variants
 * choose what the first sequence starts from and saves. An H100 shares a head among four blocks while the runs of its
 * kind have up to 33 heads in all. From 67 on, decodes in place write the state only in every third step. */
#include "tests/kernels/cases/cases.h"

// clang-format off
#define EVERY_PLAN .variants = 8
#define GROUPS_1_3_1 .delta = {5, 3, 3, 2, 128, 128, .taps = 4}
#define SMALL(key_size, value_size, span) .delta = {5, 3, 2, 1, key_size, value_size, .taps = (span)}
#define RUNS_OF(rows, count) {rows, 0, count, 0}
#define ALL_KINDS SEQUENCES(RUNS_OF(70, 2), RUNS_OF(1, 3), RUNS_OF(17, 2), RUNS_OF(9, 2))
#define SMALL_WITH_ROOM(tentative, key_size, value_size, taps) \
    .delta = {5, 3, 2, 1, key_size, value_size, taps, tentative}
#define ALL_DRAFTS SEQUENCES(RUNS_OF(8, 3), RUNS_OF(1, 2), RUNS_OF(3, 3), RUNS_OF(18, 1))

const shape DELTA_SHAPES[] = {
    {&DELTA, "16 x 24", ALL_KINDS, SMALL(16, 24, 4)},
    {&DELTA, "8 x 8, 1 tap", ALL_KINDS, SMALL(8, 8, 1)},
    {&DELTA, "32 x 16, 2 taps", SEQUENCES(RUNS_OF(3, 8)), SMALL(32, 16, 2)},
    {&DELTA, "8 x 40, 7 taps", SEQUENCES(RUNS_OF(11, 8)), SMALL(8, 40, 7)},
    {&DELTA, "16 x 16, NaN", ALL_KINDS, SMALL(16, 16, 4), .nan_sequence = true},
    {&DELTA, "16 x 16, sudden decay", PROMPT(90), SMALL(16, 16, 4), .recurrence = SUDDEN_DECAY},
    {&DELTA, "16 x 16, repeated keys", PROMPT(90), SMALL(16, 16, 4), .recurrence = REPEATED_KEYS},
    {&DELTA, "tentative 8, 16 x 24", SEQUENCES(RUNS_OF(8, 9)), SMALL_WITH_ROOM(8, 16, 24, 4), .chain = "dl1dl"},
    {&DELTA, "tentative 3, 1 tap", ALL_DRAFTS, SMALL_WITH_ROOM(3, 8, 8, 1), .chain = "ldrgd"},
    {&DELTA, "tentative 7, 7 taps, NaN", ALL_DRAFTS, SMALL_WITH_ROOM(7, 8, 16, 7), .chain = "dldgd",
     .nan_sequence = true},
    {&DELTA, "tentative 1", DECODES(4), SMALL_WITH_ROOM(1, 16, 16, 4), .chain = "gg1gg"},

    {&DELTA, "decode 1", DECODES(1), DELTA_HEADS(1, 2)},
    {&DELTA, "decode 1, every plan", DECODES(1), DELTA_HEADS(1, 1), EVERY_PLAN, GPU_ONLY},
    {&DELTA, "decode 3, 16 and 32 heads", DECODES(3), DELTA_HEADS(16, 32), GPU_ONLY},
    {&DELTA, "decode 11, groups 1 3 1", DECODES(11), GROUPS_1_3_1, GPU_ONLY},
    {&DELTA, "decode 8, 48 heads", DECODES(8), DELTA_HEADS(2, 6), GPU_ONLY},
    {&DELTA, "decode 50", DECODES(50), DELTA_HEADS(1, 2), GPU_ONLY},
    {&DELTA, "decode after 1 more", DECODES(8), DELTA_HEADS(3, 9), .earlier_decodes = 1, GPU_ONLY},
    {&DELTA, "decode after 2 more", DECODES(8), DELTA_HEADS(3, 9), .earlier_decodes = 2, GPU_ONLY},
    {&DELTA, "decode after 4 more, NaN", DECODES(11), DELTA_HEADS(1, 5), .earlier_decodes = 4, .nan_sequence = true,
     GPU_ONLY},
    {&DELTA, "decode NaN", DECODES(9), DELTA_HEADS(1, 2), .nan_sequence = true, GPU_ONLY},
    {&DELTA, "drafts of 2 and 3", SEQUENCES(RUNS_OF(2, 8), RUNS_OF(3, 8)), DELTA_HEADS(1, 2), GPU_ONLY},
    {&DELTA, "drafts of 16, groups 1 3 1", SEQUENCES(RUNS_OF(16, 8), RUNS_OF(1, 2)), GROUPS_1_3_1, GPU_ONLY},
    {&DELTA, "drafts of 7, 70 heads", SEQUENCES(RUNS_OF(7, 10)), DELTA_HEADS(1, 7), GPU_ONLY},
    {&DELTA, "drafts of 15, 48 heads", SEQUENCES(RUNS_OF(15, 8)), DELTA_HEADS(2, 6), GPU_ONLY},
    {&DELTA, "tentative 8, every count", SEQUENCES(RUNS_OF(8, 9)), DELTA_ROOM(8, 1, 2), .chain = "dll", .variants = 3,
     GPU_ONLY},
    {&DELTA, "tentative 8, then decodes", SEQUENCES(RUNS_OF(8, 9)), DELTA_ROOM(8, 1, 3), .chain = "l1dg1", GPU_ONLY},
    {&DELTA, "tentative 8, 72 heads", SEQUENCES(RUNS_OF(8, 9)), DELTA_ROOM(8, 2, 8), .chain = "dl11d", GPU_ONLY},
    {&DELTA, "tentative 4 after deferred rows", SEQUENCES(RUNS_OF(4, 11)), DELTA_ROOM(4, 1, 7), .chain = "11l1g",
     GPU_ONLY},
    {&DELTA, "tentative 3, 16 and 48 heads", PROMPT(4), DELTA_ROOM(3, 16, 48), .chain = "ddd1d", GPU_ONLY},
    {&DELTA, "tentative 8, alone", PROMPT(8), DELTA_ROOM(8, 1, 2), .chain = "dl", .variants = 9, GPU_ONLY},
    {&DELTA, "tentative 1, 72 heads", DECODES(9), DELTA_ROOM(1, 2, 8), .chain = "11gg1", GPU_ONLY},
    {&DELTA, "tentative 1, 4 heads", DECODES(2), DELTA_ROOM(1, 1, 2), .chain = "gg1gg", GPU_ONLY},
    {&DELTA, "tentative 7, mixed, reused", ALL_DRAFTS, .delta = {5, 3, 3, 2, 128, 128, 4, 7}, .chain = "dlrld",
     GPU_ONLY},
    {&DELTA, "tentative 5 of 16 rows", SEQUENCES(RUNS_OF(16, 6)), DELTA_ROOM(5, 1, 2), .chain = "dd", GPU_ONLY},
    {&DELTA, "tentative 8, NaN", ALL_DRAFTS, DELTA_ROOM(8, 1, 2), .chain = "ld1gl", .nan_sequence = true,
     .variants = 2, GPU_ONLY},
    {&DELTA, "prefill 17", SEQUENCES(RUNS_OF(17, 8)), DELTA_HEADS(1, 2), GPU_ONLY},
    {&DELTA, "prefill 32 and 33", SEQUENCES(RUNS_OF(32, 8), RUNS_OF(33, 8)), DELTA_HEADS(1, 1), GPU_ONLY},
    {&DELTA, "prefill 131", PROMPT(131), DELTA_HEADS(2, 4), EVERY_PLAN, GPU_ONLY},
    {&DELTA, "prefill 100, group 6", PROMPT(100), DELTA_HEADS(1, 6), ONLY(1), GPU_ONLY},
    {&DELTA, "prefill 100, inside one group", PROMPT(100), .delta = {1, 1, 3, 1, 128, 128, .taps = 4}, ONLY(4),
     GPU_ONLY},
    {&DELTA, "prefill 70, 16 and 48 heads", PROMPT(70), DELTA_HEADS(16, 48), ONLY(1), GPU_ONLY},
    {&DELTA, "prefill 3000", PROMPT(3000), DELTA_HEADS(1, 3), ONLY(1), GPU_ONLY},
    {&DELTA, "mixed, groups 1 3 1", ALL_KINDS, GROUPS_1_3_1, .variants = 2, GPU_ONLY},
    {&DELTA, "mixed after 2 decodes", ALL_KINDS, DELTA_HEADS(2, 6), .variants = 2, .earlier_decodes = 2, GPU_ONLY},
    {&DELTA, "mixed, 1 row after 2 decodes", SEQUENCES(RUNS_OF(1, 2), RUNS_OF(20, 6)), DELTA_HEADS(3, 9),
     .earlier_decodes = 2, GPU_ONLY},
    {&DELTA, "mixed NaN", ALL_KINDS, DELTA_HEADS(1, 2), .variants = 4, .nan_sequence = true, GPU_ONLY},
    {&DELTA, "repeated keys", PROMPT(600), DELTA_HEADS(2, 4), ONLY(1), .recurrence = REPEATED_KEYS, GPU_ONLY},
    {&DELTA, "sudden decay", PROMPT(300), DELTA_HEADS(2, 4), ONLY(1), .recurrence = SUDDEN_DECAY, GPU_ONLY},
    {&DELTA, "huge values", ALL_KINDS, DELTA_HEADS(1, 2), .recurrence = HUGE_VALUES, GPU_ONLY},
    {&DELTA, "tiny values", ALL_KINDS, DELTA_HEADS(1, 2), .recurrence = TINY_VALUES, GPU_ONLY},
    {0},
};
// clang-format on
