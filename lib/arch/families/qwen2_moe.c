/* Qwen2 with experts, also published as Qwen1.5-MoE: Qwen2's attention, a softmax router, and a shared expert with a
 * gate of its own. Some layers may keep a dense MLP. */
#include "lib/arch/qwen.h"
#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/arch/windows.h"
#include "lib/base/json_fields.h"

static const transformer_shape defaults = {
    .layers = 24,
    .hidden_size = 2048,
    .mlp_size = 5632,
    .vocab_size = 151936,
    .max_context = 32768,
    .q_heads = 16,
    .kv_heads = 16,
    .norm_epsilon = 1e-6,
};

static const module_alias modules[] = {QWEN_SHARED_EXPERT_MODULES, {0}};

/* Unlike in the dense Qwen2, every second layer has the window, and only below max_window_layers. */
static status read_windows(model_spec *spec, const json *text) {
    bool in_use = false, slides[MODEL_MAX_LAYERS] = {0};
    int32_t window = 0, end = 28;
    TRY(field_bool(&in_use, text, "use_sliding_window"));
    TRY(field_integer(&end, text, "max_window_layers", 0, INT32_MAX));
    TRY(in_use ? windows_read_size(&window, text, 4096) : STATUS_OK);
    for (int32_t layer = 0; layer < MIN_OF(end, spec->layer_count); layer += 2) {
        slides[layer] = true;
    }
    return windows_apply(spec, text, window, slides);
}

static status read_qwen2_moe(model_spec *spec, const family_config *config) {
    const json *text = config->text;
    experts_spec experts = {.routing = {.count = 60, .chosen = 4}, .width = 1408, .shared.width = 5632};
    TRY(transformer_read(spec, config, defaults));
    transformer_attention(spec, 0)->qkv_bias = true;
    TRY(field_bool(&transformer_attention(spec, 0)->qkv_bias, text, "qkv_bias"));
    transformer_repeat_layer(spec);
    TRY(field_bool(&experts.routing.normalizes, text, "norm_topk_prob"));
    TRY(qwen_read_experts(spec, text, experts));
    TRY(read_windows(spec, text));
    return rope_read(spec, config, (rope_defaults){.theta = 1e4});
}

const model_family qwen2_moe_family = {
    .model_type = "qwen2_moe",
    .architecture = "Qwen2MoeForCausalLM",
    .read = read_qwen2_moe,
    .modules = modules,
};
