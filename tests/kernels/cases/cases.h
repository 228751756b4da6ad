/* Shorthand for the tables of cases. The shapes are those at which a backend changes its method. A batch of one-row
 * sequences is a decode step, which the CUDA backend pads and replays from a graph; any other it launches as it is. */
#pragma once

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
#define DELTA_ROOM(tentative, keys, values) .delta = {values, keys, (values) / (keys), 0, 128, 128, 4, tentative}
#define DELTA_HEADS(keys, values) DELTA_ROOM(0, keys, values)

#define PLAIN_GEMM(batch, rows, width, ...) \
    {&GEMM, #rows "x" #width " " #batch, batch, .weight_rows = (rows), .columns = (width), __VA_ARGS__}
#define PLAIN .variants = 4
#define BIASED .variants = 7
#define EVERY .variants = 14
#define ONLY(variant) .first_variant = (variant)

#define MIXED SEQUENCES(CONTEXTS(3, 5, 70), CHUNK(45, 19), CONTEXT(600), CHUNK(3, 0))

#define NAMED_GEMM(name, batch, rows, width, ...) \
    {&GEMM, name " " #rows "x" #width " " #batch, batch, .weight_rows = (rows), .columns = (width), __VA_ARGS__}
#define ONE_ADAPTER .adapters = 1
#define BASE_AND(count) .adapters = (count), .base = true
#define FP8 .weights = WEIGHTS_FP8, .quantizes = true
#define FP8_KV .fp8_kv = true
#define GPU_ONLY .gpu_only = true

#define BLOCK_FP8 .weights = WEIGHTS_FP8_BLOCKS
#define INT4 .weights = WEIGHTS_INT4
#define INT8 .weights = WEIGHTS_INT8
#define MXFP4 .weights = WEIGHTS_MXFP4
#define NVFP4 .weights = WEIGHTS_NVFP4
#define BLOCKS_OF(count) .block_columns = (count)
#define ZEROS .zeros = true
#define SCATTERED .scattered = true
#define QUANTIZING .quantizes = true

/* `k` of `n` experts. */
#define SOFTMAX(k, n) .rule = {.count = (n), .chosen = (k), .scale = 1, .normalizes = true}
#define SIGMOID(k, n, kept, runs) \
    .rule = {(n), (k), SCORING_SIGMOID, (runs), (kept), .scale = 2.5f, .normalizes = true}, .choice_bias = true
#define ROUTE_CASE(name, batch, routing, hidden, ...) \
    {&ROUTE, name #routing " " #hidden " " #batch, batch, routing, .columns = (hidden), __VA_ARGS__}
#define EXPERTS_CASE(name, batch, k, n, hidden, inner, ...) \
    {&EXPERTS, name " " #k " of " #n " " #hidden "x" #inner " " #batch, batch, SOFTMAX(k, n), .columns = (hidden), \
     .width = (inner), __VA_ARGS__}

/* The attention of Qwen3.5 and Gemma 4. */
#define QWEN35 .head_norm = true, .unrotated = 192, .gated = true
#define GEMMA4 .head_norm = true, .norms_values = true
#define GEMMA4_FULL GEMMA4, .sources = ATTEND_KEY_AS_VALUE

/* Around tiles of 128 rows and 128 keys. */
#define LONG_CHUNK(name, rows, position, q, kv, dim, span, ...) \
    {&ATTEND, name "chunk " #rows " at " #position ", size " #dim ", window " #span, SEQUENCES(CHUNK(rows, position)), \
     HEADS(q, kv, dim), .window = (span), GPU_ONLY, __VA_ARGS__}
#define LONG_CHUNKS(name, dim, ...) \
    LONG_CHUNK(name, 128, 0, 4, 1, dim, 0, __VA_ARGS__), \
    LONG_CHUNK(name, 128, 128, 2, 2, dim, 0, __VA_ARGS__), \
    LONG_CHUNK(name, 128, 77, 7, 1, dim, 100, __VA_ARGS__), \
    LONG_CHUNK(name, 256, 0, 8, 2, dim, 0, __VA_ARGS__), \
    LONG_CHUNK(name, 256, 128, 3, 1, dim, 128, __VA_ARGS__), \
    LONG_CHUNK(name, 256, 301, 8, 1, dim, 0, __VA_ARGS__), \
    LONG_CHUNK(name, 700, 0, 4, 2, dim, 300, __VA_ARGS__), \
    LONG_CHUNK(name, 700, 128, 7, 1, dim, 0, __VA_ARGS__), \
    LONG_CHUNK(name, 700, 45, 4, 1, dim, 129, __VA_ARGS__), \
    LONG_CHUNK(name, 1100, 0, 8, 2, dim, 0, __VA_ARGS__), \
    LONG_CHUNK(name, 1100, 128, 2, 2, dim, 513, __VA_ARGS__), \
    LONG_CHUNK(name, 1100, 999, 4, 1, dim, 0, __VA_ARGS__), \
    {&ATTEND, name "chunks beside decodes, norm, groups 1 4 2, size " #dim, \
     SEQUENCES(CONTEXTS(2, 9, 300), CHUNK(257, 31), CHUNK(5, 127), CHUNK(383, 0)), .heads = {7, 3, dim, 4, 3}, \
     .head_norm = true, GPU_ONLY, __VA_ARGS__}, \
    {&ATTEND, name "chunks NaN, size " #dim, SEQUENCES({150, 3, 3, 70}), HEADS(4, 2, dim), .nan_sequence = true, \
     GPU_ONLY, __VA_ARGS__}

/* Chunks of 2 to 8 rows beside decodes, across the borders of pages and of 16 tokens. */
#define EARLY_DRAFTS SEQUENCES({2, 0, 4, 15}, CONTEXTS(2, 1, 32), {5, 12, 4, 8}, {8, 9, 3, 11})
#define LATE_DRAFTS SEQUENCES(CHUNK(3, 2047), CONTEXTS(2, 700, 1349), {7, 1018, 2, 496}, {4, 125, 3, 130})
#define DRAFTS(name, ...) \
    {&ATTEND, name "draft alone", SEQUENCES(CHUNK(6, 4093)), HEADS(8, 2, 128), GPU_ONLY, __VA_ARGS__}, \
    {&ATTEND, name "drafts early", EARLY_DRAFTS, HEADS(8, 2, 128), GPU_ONLY, __VA_ARGS__}, \
    {&ATTEND, name "drafts early, norm, groups 3 2", EARLY_DRAFTS, .heads = {5, 2, 64, 7, 4}, .head_norm = true, \
     __VA_ARGS__}, \
    {&ATTEND, name "drafts early, window 3", EARLY_DRAFTS, HEADS(4, 1, 64), .window = 3, __VA_ARGS__}, \
    {&ATTEND, name "drafts late", LATE_DRAFTS, HEADS(8, 2, 128), GPU_ONLY, __VA_ARGS__}, \
    {&ATTEND, name "drafts late, group 12", LATE_DRAFTS, HEADS(12, 1, 64), GPU_ONLY, __VA_ARGS__}, \
    {&ATTEND, name "drafts late, window 130", LATE_DRAFTS, HEADS(7, 1, 128), .window = 130, GPU_ONLY, __VA_ARGS__}, \
    {&ATTEND, name "drafts of 32", SEQUENCES({4, 13, 32, 17}), HEADS(4, 1, 128), GPU_ONLY, __VA_ARGS__}, \
    {&ATTEND, name "drafts NaN", EARLY_DRAFTS, HEADS(4, 2, 64), .nan_sequence = true, GPU_ONLY, __VA_ARGS__}
// clang-format on
