#include "lib/arch/mixture.h"

#include "lib/arch/transformer.h"
#include "lib/backend/experts.h"
#include "lib/base/json_fields.h"

enum { MAX_MTP_LAYERS = 16 };

/* Published files have the family's own key, but transformers saves num_local_experts for some. */
static status read_count(int32_t *count, const json *text, const char *key) {
    int32_t own = 0, local = 0;
    TRY(field_integer(&own, text, key, 1, EXPERTS_MAX_COUNT));
    TRY(field_integer(&local, text, "num_local_experts", 1, EXPERTS_MAX_COUNT));
    if (own && local && own != local) {
        return status_fail(STATUS_INVALID, "%s is %d, but num_local_experts, which means the same, is %d", key, own,
                           local);
    }
    *count = own ? own : local ? local : *count;
    return STATUS_OK;
}

status mixture_read(experts_spec *experts, model_spec *spec, const json *text, const char *count_key) {
    routing_rule *rule = &experts->routing;
    TRY(read_count(&rule->count, text, count_key));
    TRY(field_integer(&rule->chosen, text, "num_experts_per_tok", 1, EXPERTS_MAX_CHOSEN));
    if (rule->chosen > rule->count) {
        return status_fail(STATUS_INVALID, "num_experts_per_tok is %d, but the number of experts is %d", rule->chosen,
                           rule->count);
    }
    rule->groups = rule->chosen_groups = 1;
    rule->scale = 1;
    activation_function function = transformer_mlp(spec, 0)->activation;
    if (function != ACTIVATION_SILU && function != ACTIVATION_GELU_TANH) {
        return field_refuse(STATUS_UNSUPPORTED, "hidden_act", json_get(text, "hidden_act"),
                            "only silu and gelu_pytorch_tanh are supported for experts");
    }
    experts->gate = function == ACTIVATION_GELU_TANH ? GATE_GELU_TANH : experts->gate;
    return STATUS_OK;
}

status mixture_read_groups(experts_spec *experts, const json *text) {
    routing_rule *rule = &experts->routing;
    TRY(field_integer(&rule->groups, text, "n_group", 1, EXPERTS_MAX_GROUPS));
    TRY(field_integer(&rule->chosen_groups, text, "topk_group", 1, EXPERTS_MAX_GROUPS));
    if (rule->chosen_groups > rule->groups) {
        return status_fail(STATUS_INVALID, "topk_group is %d, but n_group is only %d", rule->chosen_groups,
                           rule->groups);
    }
    if (rule->count % rule->groups != 0 || rule->count / rule->groups < 2) {
        return status_fail(STATUS_INVALID, "n_group is %d, but must divide the %d experts into groups of two or more",
                           rule->groups, rule->count);
    }
    int32_t candidates = rule->count / rule->groups * rule->chosen_groups;
    if (rule->chosen > candidates) {
        return status_fail(STATUS_INVALID,
                           "num_experts_per_tok is %d, but n_group and topk_group leave only %d experts", rule->chosen,
                           candidates);
    }
    return STATUS_OK;
}

status mixture_refuse_shared(const json *text, const char *key) {
    int32_t width = 0;
    TRY(field_integer(&width, text, key, 0, INT32_MAX));
    return width ? status_fail(STATUS_UNSUPPORTED, "%s is %d, but such a shared expert is not supported", key, width)
                 : STATUS_OK;
}

status mixture_require_switch(const json *text, const char *key) {
    bool is_on = true;
    TRY(field_bool(&is_on, text, key));
    return is_on ? STATUS_OK : status_fail(STATUS_UNSUPPORTED, "%s is false, but only true is supported", key);
}

status mixture_read_mtp_layers(model_spec *spec, const json *text, const char *key) {
    return field_integer(&spec->mtp_layers, text, key, 0, MAX_MTP_LAYERS);
}

status mixture_read_deepseek(experts_spec *experts, model_spec *spec, const json *text, deepseek_defaults defaults) {
    TRY(mixture_read(experts, spec, text, "n_routed_experts"));
    TRY(field_bool(&experts->routing.normalizes, text, "norm_topk_prob"));
    TRY(transformer_read_positive(&defaults.scale, text, "routed_scaling_factor"));
    experts->routing.scale = (float)defaults.scale;
    TRY(field_integer(&experts->width, text, "moe_intermediate_size", 1, TRANSFORMER_MAX_WIDTH));
    TRY(field_integer(&defaults.shared_experts, text, "n_shared_experts", 0, TRANSFORMER_MAX_WIDTH / experts->width));
    if (defaults.shared_experts) {
        experts->shared = *transformer_mlp(spec, 0);
        experts->shared.width = defaults.shared_experts * experts->width;
    }
    return STATUS_OK;
}

status mixture_read_deepseek_mtp(model_spec *spec, const json *text) {
    spec->mtp_layers = 1;
    TRY(mixture_read_mtp_layers(spec, text, "num_mtp_layers"));
    return mixture_read_mtp_layers(spec, text, "num_nextn_predict_layers");
}

void mixture_place(model_spec *spec, int32_t layer, const experts_spec *experts) {
    block_spec *block = &spec->layers[layer].feed_forward;
    block->kind = BLOCK_EXPERTS;
    block->experts = *experts;
}

status mixture_place_after_dense(model_spec *spec, const json *text, const experts_spec *experts,
                                 int32_t dense_layers) {
    TRY(field_integer(&dense_layers, text, "first_k_dense_replace", 0, INT32_MAX));
    for (int32_t layer = dense_layers; layer < spec->layer_count; layer++) {
        mixture_place(spec, layer, experts);
    }
    return STATUS_OK;
}

status mixture_read_everywhere(model_spec *spec, const json *text, experts_spec experts) {
    TRY(mixture_read(&experts, spec, text, "num_experts"));
    experts.width = transformer_mlp(spec, 0)->width;
    experts.routing.normalizes = true;
    mixture_place(spec, 0, &experts);
    return STATUS_OK;
}
