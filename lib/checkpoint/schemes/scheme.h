/* What config.json says of a checkpoint's quantization, and the tensors that come with FP8 weights. Pure: any thread
 * may call these. */
#pragma once

#include "lib/base/json.h"
#include "lib/checkpoint/safetensors.h"

#define SUPPORTED_WEIGHTS "only bf16, f16 and f32 weights, and FP8 with a scale per tensor or channel, are supported"

typedef enum {
    QUANTIZATION_NONE,
    QUANTIZATION_NO_WEIGHTS, /* only of what we scale as we go: the KV cache, or inputs */
    QUANTIZATION_FP8,
} quantization_kind;

/* Refuses any other scheme by name. Lists of ignored layers are not read, since each tensor's type tells. */
MUST_USE status quantization_read(quantization_kind *out, const json *root);

/* Whether a tensor holds the calibrated scale of an input or of the KV cache. */
bool quantization_is_calibration(str tensor_name);
/* Fails unless `scales` has one number for the whole of an FP8 matrix, or one for each row. */
MUST_USE status quantization_expect_scales(const safetensor *scales, int64_t rows);
/* Gives each row its own number. Fails if one is not finite. */
MUST_USE status quantization_read_scales(float *to, const safetensor *scales, int32_t first_row, int32_t rows);
