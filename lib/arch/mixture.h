/* Readers of the keys that families with experts share. A family first describes a dense model with transformer.h. It
 * then reads one experts_spec, and puts that in the place of the MLP of each layer that has experts. Pure: any thread
 * may call these. */
#pragma once

#include "lib/arch/family.h"

/* Each of these has the family's defaults in `experts`. This one reads how many experts there are, under either
 * `count_key` or num_local_experts, and how many a row chooses. The gate follows the first layer's MLP, and there is
 * one group and no scale. */
MUST_USE status mixture_read(experts_spec *experts, model_spec *spec, const json *text, const char *count_key);
/* After mixture_read: n_group and topk_group. */
MUST_USE status mixture_read_groups(experts_spec *experts, const json *text);
/* Refuses a `key` that is not 0, since it gives the width of a kind of shared expert that the family does not have. */
MUST_USE status mixture_refuse_shared(const json *text, const char *key);
/* Refuses a `key` that is false, where transformers ignores it and computes as if it were true. */
MUST_USE status mixture_require_switch(const json *text, const char *key);
/* How many MTP layers the checkpoint may hold. */
MUST_USE status mixture_read_mtp_layers(model_spec *spec, const json *text, const char *key);

typedef struct {
    int32_t shared_experts;
    double scale;
} deepseek_defaults;

/* Does mixture_read, and reads the other keys that DeepSeek introduced, but for the groups. Several shared experts are
 * one MLP that is so many times as wide. */
MUST_USE status mixture_read_deepseek(experts_spec *experts, model_spec *spec, const json *text,
                                      deepseek_defaults defaults);
/* The count of MTP layers under either of DeepSeek-V3's keys, which is one by default. */
MUST_USE status mixture_read_deepseek_mtp(model_spec *spec, const json *text);

void mixture_place(model_spec *spec, int32_t layer, const experts_spec *experts);
/* In every layer from first_k_dense_replace on, whose default is `dense_layers`. */
MUST_USE status mixture_place_after_dense(model_spec *spec, const json *text, const experts_spec *experts,
                                          int32_t dense_layers);
/* For a family all of whose layers have experts, as wide as intermediate_size says, with normalized weights. It changes
 * the first layer, so it comes before transformer_repeat_layer. */
MUST_USE status mixture_read_everywhere(model_spec *spec, const json *text, experts_spec experts);
