/* Finds one module's tensors among those of a checkpoint, and proves that they have the types and shapes that belong
 * together. The schemes' files are written with these. A claim belongs to the thread that opens the checkpoint. */
#pragma once

#include "lib/base/map.h"
#include "lib/checkpoint/module.h"
#include "lib/checkpoint/schemes/scheme.h"

typedef struct {
    map *unclaimed;     /* of stored tensors, by name */
    const char *folder; /* for messages */
    const scheme *scheme;
    const char *name;      /* of the module */
    bool is_parameter;     /* the name is the weight's own, and those of its other tensors go on from it with "_" */
    bool has_bias;         /* which the caller takes */
    int32_t rows, columns; /* of one matrix; a vector has 0 columns */
    int32_t taps;          /* of a convolution, whose weight is [rows, 1, taps] and counts as a vector; otherwise 0 */
    int32_t experts;       /* the size of the dimension that its tensors have in front; 0 if they have none */
} module_claim;

/* Whether the files hold a weight under the module's name, in any form that the scheme has. */
bool scheme_has_module(const module_claim *claim);
/* Takes the module's weight and, if that is quantized, all that belongs to it. The caller has said in `out` whether an
 * unquantized weight would be `transposed`, and has zeroed the rest. `hint` ends the error if there is no weight. */
MUST_USE status scheme_claim(stored_module *out, const module_claim *claim, const char *hint);

/* `part` is a tensor's name after that of its module, such as "weight_scale". These give NULL if there is none. */
const safetensor *claim_peek(const module_claim *self, const char *part);
const safetensor *claim_find(const module_claim *self, const char *part);
/* The error for a tensor that is not there, which `hint` ends. */
MUST_USE __attribute__((returns_nonnull)) status claim_missing(const module_claim *self, const char *part,
                                                               const char *hint);
/* As claim_find, but absence is that error. */
MUST_USE status claim_take(const safetensor **out, const module_claim *self, const char *part, const char *hint);

/* Each allows for the dimension of the experts. `columns` is 0 for a vector. */
bool claim_has_shape(const module_claim *self, const safetensor *tensor, int64_t rows, int64_t columns);
MUST_USE status claim_expect_shape(const module_claim *self, const safetensor *tensor, int64_t rows, int64_t columns);
MUST_USE status claim_expect(const module_claim *self, const safetensor *tensor, const char *type_name, int64_t rows,
                             int64_t columns);
/* Whether it is one number for each expert, or one in all. */
bool claim_is_single(const module_claim *self, const safetensor *tensor);
/* Of `out->weight`, which has one element for each weight. */
MUST_USE status claim_expect_unpacked(const stored_module *out, const module_claim *self);
/* Fails unless `multiple` divides `size`, which is the count of the module's `what`. */
MUST_USE status claim_expect_multiple(const stored_module *out, int32_t size, const char *what, int32_t multiple);

/* The integer format whose codes a tensor of words holds: the one that the scheme states, or by its shape if both are.
 */
weight_format claim_packed_format(const module_claim *self, const safetensor *words, bool transposed);

/* Each of the following fills in `out` for a kind of module that several schemes have. It has its weight already. */

/* An e4m3 weight, with scales for the tensor, for each row, or for blocks of a size that the scheme states. */
MUST_USE status claim_fp8(stored_module *out, const module_claim *self);
/* Integer codes in `out->format`, with scales for blocks of a size that the scheme states. It takes the scales from
 * `part`, and says whether the scheme has zeros for such a module. */
MUST_USE status claim_integer_scales(stored_module *out, bool *has_zeros, const module_claim *self, const char *part);
/* `out->groups`, from `part` if that is there. It must be, if the scheme says that the columns are scattered. */
MUST_USE status claim_groups(stored_module *out, const module_claim *self, const char *part);
/* Two e2m1 codes in each byte, in `out->format`. It takes the scales from `part`. */
MUST_USE status claim_e2m1_scales(stored_module *out, const module_claim *self, const char *part);
/* The same for NVFP4, which has a factor too. */
MUST_USE status claim_nvfp4(stored_module *out, const module_claim *self, const char *factor_part);
