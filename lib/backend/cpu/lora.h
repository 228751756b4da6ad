/* An adapter's module for one matrix, as the CPU's operations apply it. Pure: any thread may call these. */
#pragma once

#include "lib/backend/cpu/kernels.h"

typedef struct {
    int32_t rank; /* 0 if the matrix stays as it is */
    float scale;
    const float *a, *b, *gains;
} lora_module;

/* The second half of a module's work, for some inputs and rows [first_row, first_row + rows) of its `b`. */
typedef struct {
    float *sums; /* [input_count, sums_stride] */
    int32_t sums_stride;
    const float *shrunk; /* [input_count, rank] */
    int32_t input_count, first_row, rows;
} lora_expansion;

/* `adapter` is a sequence's, and may be ADAPTER_NONE. `held_expert` counts from the rank's first, and matters only for
 * a matrix of experts. */
lora_module lora_find(const adapter_site *site, int32_t adapter, int32_t part, int32_t held_expert);
/* sums = gains * (sums + scale * b shrunk) */
void lora_expand(const cpu_kernels *kernels, const lora_module *module, const lora_expansion *job);

/* An adapter_own_rows, with its offsets followed. */
typedef struct {
    int32_t count, end;
    const int32_t *tokens;
    const float *values, *biases;
} lora_own_rows;

/* Of the embedding or the head. Without a vocabulary of its own, a sequence has no rows and no end. */
lora_own_rows lora_find_own_rows(const adapter_site *site, const batch_sequence *sequence);
