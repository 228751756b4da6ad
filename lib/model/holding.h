/* Decides in which format and shape a rank holds each of its matrices. A checkpoint's quantized matrices stay as they
 * are stored wherever the backend can multiply them so. Pure: any thread may call these. */
#pragma once

#include "lib/arch/shard.h"
#include "lib/backend/backend.h"
#include "proto/settings.h"

/* Declared tensors that lie one under the other in memory, so that they are one matrix. */
typedef struct {
    const tensor_spec *first, *end;
} stack;

/* The one that starts with this tensor of the model. */
stack stack_at(const architecture *model, const tensor_spec *first);

/* `part` points at each of its tensors in turn. */
#define STACK_EACH(part, parts)                                                                                        \
    /* NOLINTNEXTLINE(bugprone-macro-parentheses) */                                                                   \
    for (const tensor_spec *part = (parts).first; (part) != (parts).end; (part)++)

/* What the decision depends on. */
typedef struct {
    const architecture *model;
    const shard *part;
    backend_kind kind;
    bool quantizes; /* as holding_quantizes says */
} holding_context;

typedef struct {
    matrix shape;   /* without its arrays */
    bool has_zeros; /* it has that array */
    bool quantizes; /* the checkpoint has it wide, and it is quantized as it is read */
} holding;

/* Whether some layer is stored in one of the FP8 formats. */
bool holding_stores_fp8(const architecture *model);
/* Whether `model.quantization` asks for FP8, and there are matrices to quantize: those of the layers that are stored
 * wide. A checkpoint in FP8 has none, since its maker has chosen which matrices FP8 would harm. */
bool holding_quantizes(const architecture *model, const engine_settings *settings);
/* The format whose `multiple` the model's sizes must meet in any world. holding_choose judges all others rank by rank.
 */
weight_format holding_layer_format(const architecture *model, backend_kind kind, const engine_settings *settings);

/* Of the rank's share of a stack's weights. Where a cut leaves a shape or blocks that the kernels cannot take, the CPU
 * dequantizes the matrix, and a GPU, whose memory is what the format is for, fails and says why. */
MUST_USE status holding_choose(holding *out, const holding_context *context, stack parts);
holding holding_of_bias(const holding_context *context, stack parts);
