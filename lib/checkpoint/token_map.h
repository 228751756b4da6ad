/* The tensor that says which of its target's tokens each row of a drafter's reduced head stands for. Any thread may
 * call this. */
#pragma once

#include "lib/arch/spec.h"
#include "lib/checkpoint/safetensors.h"

/* Fills the drafter's head_tokens entries with tokens, each in the vocabulary and unlike the others. With `by_offset`,
 * stored entry i is the token less i. */
MUST_USE status token_map_read(int32_t *tokens, const safetensor *stored, const model_spec *drafter, bool by_offset);
