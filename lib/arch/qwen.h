/* What Qwen's families with experts share. Pure: any thread may call it. */
#pragma once

#include "lib/arch/family.h"

/* The `modules` of a shared expert, whose name lacks the "s" of DeepSeek's. */
#define QWEN_SHARED_EXPERT_MODULES                                                                                     \
    {"shared_expert.gate", "mlp.shared_expert.gate_proj"}, {"shared_expert.up", "mlp.shared_expert.up_proj"}, {        \
        "shared_expert.down", "mlp.shared_expert.down_proj"                                                            \
    }

/* After transformer_repeat_layer: puts experts in the place of the MLP of every layer that decoder_sparse_step and
 * mlp_only_layers leave. `experts` has the family's defaults. If those give a shared expert a width, it has a gate. */
MUST_USE status qwen_read_experts(model_spec *spec, const json *text, experts_spec experts);
