/* What GPT-2 and the families that took over its config.json have in common. Pure: any thread may call this. */
#pragma once

#include "lib/arch/transformer.h"

enum { GPT_END_OF_TEXT = 50256 };

/* Files that were saved from the model without its head, as GPT-2's own were, have no prefix. */
extern const name_prefixes gpt_prefixes[];
/* The causal mask, which older versions of transformers saved in each layer. */
extern const char *const gpt_mask_suffixes[];

/* Takes the place of transformer_read. The first layer gets a LayerNorm before each block, and an MLP with biases and
 * no gate. Of `defaults`, only the sizes and tied_head are used, and the MLP is four times as wide as the model. These
 * families have no rope that could be scaled, so the operator's override is refused. */
MUST_USE status gpt_read(model_spec *spec, const family_config *config, transformer_shape defaults);
