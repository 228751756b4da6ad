/* One module as it lies in a checkpoint's files, and the readers that undo each scheme's packing. They count the
 * module's own rows, and know nothing of ranks or of the order in which kernels want those rows: slices.h adds that.
 *
 * A module borrows its tensors from the checkpoint's files. Any thread may call these. */
#pragma once

#include "lib/backend/formats.h"
#include "lib/checkpoint/safetensors.h"

/* How zero points lie in their packed words. The first version of GPTQ stores each less one, and its writers differ in
 * what a zero point of 0 then does to its neighbour. */
typedef enum {
    ZEROS_AS_THEY_ARE,
    ZEROS_LESS_ONE,           /* 0 wraps around within its own bits */
    ZEROS_LESS_ONE_BORROWING, /* the ones were subtracted from the whole word, so 0 borrows from the next zero point */
} zero_storage;

typedef struct {
    /* Each but the first may be NULL. */
    const safetensor *weight; /* numbers, or codes */
    const safetensor *bias;
    const safetensor *scales, *zeros; /* one for each block */
    const safetensor *factor;         /* NVFP4's one number for the whole matrix */
    const safetensor *groups;         /* the block of each column, only if that is not simply column / block_columns */

    weight_format format;              /* the one that holds it without loss */
    int32_t block_rows, block_columns; /* the weights that share a scale; 0 for all */
    zero_storage zero_storage;
    /* The tensors of a module that `has_experts` have one more dimension in front, in which this is the place. */
    int32_t expert;
    bool has_experts;
    bool of_one_expert; /* it holds one matrix of one expert, and so is never fused */
    bool transposed;    /* the weight, the scales and the zeros are stored as [columns, rows] */
    bool packs_rows;    /* as in AWQ, a word of the weight holds one column of 8 rows, in the order 0 2 4 6 1 3 5 7 */
    bool divides;       /* by `factor`, or by the scales if it has none; otherwise they multiply */
    bool adds_one;      /* the gains of this norm are one more than what is stored */
} stored_module;

/* The block that a row or a column is in, for one of the sizes above. */
static inline int64_t module_block_of(int64_t index, int32_t block_size) {
    return block_size ? index / block_size : 0;
}

/* How many blocks cover `count` rows or columns. The matrix's edge may cut the last one short. */
static inline int32_t module_block_count(int32_t count, int32_t block_size) {
    return (int32_t)module_block_of(count - 1, block_size) + 1;
}

/* The bytes that module_read makes of this many columns. */
size_t module_row_bytes(const stored_module *self, dtype type, int64_t columns);
/* Fills rows that are `pitch` bytes apart: with numbers of `type`, or of a quantized module with its format's codes.
 * The columns of codes that come packed in words must start and end at multiples of 8. */
MUST_USE status module_read(const stored_module *self, void *to, dtype type, size_t pitch, safetensor_slice part);

/* In these three `blocks` counts blocks and not weights, and `to` has no gaps. The scales that they give multiply, and
 * one that is not finite is an error.
 * Only the formats whose scales are bytes have the second, and only the integer ones the third. */
MUST_USE status module_read_scales(const stored_module *self, float *to, safetensor_slice blocks);
MUST_USE status module_read_scale_bytes(const stored_module *self, uint8_t *to, safetensor_slice blocks);
MUST_USE status module_read_zeros(const stored_module *self, uint8_t *to, safetensor_slice blocks);
/* What multiplies every scale; 1 for a module without a factor. */
MUST_USE status module_read_factor(const stored_module *self, float *out);
/* The block of each of these columns. Fails if one is not among the module's `block_count`. */
MUST_USE status module_read_column_blocks(const stored_module *self, int32_t *to, int32_t first_column, int32_t columns,
                                          int32_t block_count);
