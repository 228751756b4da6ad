/* Models for the tests of this folder. */
#pragma once

#include "lib/arch/tensors.h"
#include "lib/arch/transformer.h"

/* Llama's layers in this shape, with matrices in bf16. It lasts until the program ends. */
architecture *llama_of(transformer_shape shape);
/* The same, with these experts in all but its first `dense_layers`. */
architecture *llama_with_experts(transformer_shape shape, const experts_spec *experts, int32_t dense_layers);
/* The first tensor of the layer, or of the embedding and head for layer -1, that has this role. */
const tensor_spec *tensor_with_role(const architecture *model, int32_t layer, const char *role);
