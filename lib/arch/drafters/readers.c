#include "lib/arch/drafters/readers.h"

#include <stdio.h>

#include "lib/arch/rope.h"
#include "lib/arch/transformer.h"
#include "lib/arch/windows.h"
#include "lib/base/json_fields.h"

enum { QWEN3_HEAD_DIM = 128 };

/* Such a drafter's modules have Llama's names, except where its layout has others. */
static const char NAMING_FAMILY[] = "llama";

const name_prefixes drafter_prefixes[] = {{"", ""}, {"model.", ""}, {0}};
/* t2d is the inverse of d2t, and the others give the target's logits for the loss. */
const char *const drafter_training_tensors[] = {"t2d", "verifier_norm.*", "verifier_lm_head.*", NULL};

const json *drafter_class(const json *root) {
    const json *names = json_get(root, "architectures");
    return json_is(names, JSON_ARRAY) && names->count > 0 && names->items->type == JSON_STRING ? names->items : NULL;
}

const json *drafter_layer_keys(const json *root) {
    return json_get(root, "speculators_model_type") ? json_get(root, "transformer_layer_config") : root;
}

status drafter_expect(const json *keys, const char *key, int32_t of_target, const char *what) {
    int32_t given = of_target;
    TRY(field_integer(&given, keys, key, 1, INT32_MAX));
    return given == of_target
               ? STATUS_OK
               : status_fail(STATUS_INVALID, "%s is %d, but the model's %s is %d", key, given, what, of_target);
}

status drafter_expect_switch(const json *keys, const char *key, bool supported) {
    bool given = supported;
    TRY(field_bool(&given, keys, key));
    return given == supported ? STATUS_OK
                              : field_refuse(STATUS_UNSUPPORTED, key, json_get(keys, key), "only %s is supported",
                                             supported ? "true" : "false");
}

status drafter_take_sizes(model_spec *spec, const json *root, const model_spec *target) {
    snprintf(spec->model_type, sizeof spec->model_type, "%s", NAMING_FAMILY);
    spec->hidden_size = target->hidden_size;
    spec->vocab_size = spec->drafter.head_tokens = target->vocab_size;
    TRY(drafter_expect(root, "hidden_size", target->hidden_size, "hidden size"));
    return drafter_expect(root, "vocab_size", target->vocab_size, "vocabulary size");
}

status drafter_read_head_tokens(model_spec *spec, const json *root, const char *key) {
    int32_t *tokens = &spec->drafter.head_tokens;
    *tokens = spec->vocab_size;
    TRY(field_integer(tokens, root, key, 1, TRANSFORMER_MAX_VOCAB));
    spec->drafter.maps_tokens = *tokens < spec->vocab_size;
    return *tokens <= spec->vocab_size
               ? STATUS_OK
               : status_fail(STATUS_INVALID, "%s is %d, but the model's vocabulary size is only %d", key, *tokens,
                             spec->vocab_size);
}

/* Unlike in a Qwen3 model, layer_types needs no use_sliding_window. Without layer_types, either that or DFlash's
 * use_swa gives all layers the window. */
static status read_windows(model_spec *spec, const json *keys) {
    const json *dflash = json_get(keys, "dflash_config");
    bool in_use = false, by_dflash = false, slides[MODEL_MAX_LAYERS];
    int32_t window = 0;
    TRY(field_bool(&in_use, keys, "use_sliding_window"));
    TRY(field_bool(&by_dflash, dflash, "use_swa"));
    TRY(windows_read_size(&window, keys, 0));
    TRY(field_integer(&window, dflash, "swa_window_size", 1, ROPE_MAX_POSITIONS));
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        slides[layer] = in_use || by_dflash;
    }
    TRY(windows_apply(spec, keys, window, slides));
    bool any_slides = false;
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        any_slides |= transformer_attention(spec, layer)->window > 0;
    }
    return by_dflash && !any_slides ? windows_apply(spec, NULL, window, slides) : STATUS_OK;
}

static status read_usual_drafts(drafter_spec *spec, const json *root) {
    const json *methods = json_get(json_get(root, "speculators_config"), "proposal_methods");
    const json *first = json_is(methods, JSON_ARRAY) && methods->count > 0 ? methods->items : NULL;
    return field_integer(&spec->usual_drafts, first, "speculative_tokens", 1, INT32_MAX);
}

status drafter_read_layers(model_spec *spec, const json *root, const model_spec *target, bool has_head_norms) {
    const json *keys = drafter_layer_keys(root);
    if (!json_is(keys, JSON_OBJECT)) {
        return status_fail(STATUS_INVALID, "transformer_layer_config is missing, or no object");
    }
    if (json_get(keys, "kv_lora_rank")) {
        return status_fail(STATUS_UNSUPPORTED, "it has kv_lora_rank, but such a drafter is supported only with "
                                               "Llama's or Qwen3's layers, and not with latent attention");
    }
    transformer_shape defaults = {
        .layers = 1,
        .hidden_size = target->hidden_size,
        .mlp_size = 11008,
        .vocab_size = target->vocab_size,
        .max_context = 2048,
        .q_heads = 32,
        .head_dim = json_is_text(json_get(keys, "model_type"), "qwen3") ? QWEN3_HEAD_DIM : 0,
        .norm_epsilon = 1e-6,
    };
    family_config config = {keys, keys, NULL};
    snprintf(spec->model_type, sizeof spec->model_type, "%s", NAMING_FAMILY);
    TRY(json_get(root, "target_hidden_size")
            ? drafter_expect(root, "target_hidden_size", target->hidden_size, "hidden size")
            : drafter_expect(keys, "hidden_size", target->hidden_size, "hidden size"));
    TRY(drafter_expect(keys, "vocab_size", target->vocab_size, "vocabulary size"));
    TRY(transformer_read(spec, &config, defaults));
    TRY(transformer_read_attention_bias(spec, keys));
    TRY(field_bool(&transformer_mlp(spec, 0)->bias, keys, "mlp_bias"));
    bool pairs_halves = true;
    TRY(field_bool(&pairs_halves, keys, "is_neox_style"));
    transformer_attention(spec, 0)->interleaved_rope = !pairs_halves;
    transformer_attention(spec, 0)->head_norm = has_head_norms ? spec->head.norm : (norm_spec){0};
    transformer_repeat_layer(spec);
    spec->head.tied = false; /* the key is copied from the target, whose head is borrowed in either case */
    TRY(read_windows(spec, keys));
    TRY(rope_read(spec, &config, (rope_defaults){.theta = 1e4, .rotary_share = 1, .has_mrope = true}));
    TRY(drafter_read_head_tokens(spec, root, "draft_vocab_size"));
    return read_usual_drafts(&spec->drafter, root);
}

status drafter_read_taps(model_spec *spec, const json *list, tap_counting counting, const model_spec *target) {
    if (list->type != JSON_ARRAY || list->count == 0 || list->count > DRAFTER_MAX_TAPS) {
        return field_refuse(STATUS_INVALID, list->key.ptr, list, "must list 1 to %d layers", DRAFTER_MAX_TAPS);
    }
    int32_t shift = counting == TAPS_LEAVE;
    JSON_EACH (layer, list) {
        if (layer->type != JSON_INTEGER || layer->integer < 0 || layer->integer > target->layer_count - shift) {
            return field_refuse(STATUS_INVALID, list->key.ptr, list,
                                "the model has %d layers, so each must be from 0 to %d", target->layer_count,
                                target->layer_count - shift);
        }
        spec->drafter.taps[spec->drafter.tap_count++] = (int32_t)layer->integer + shift;
    }
    return STATUS_OK;
}

status drafter_usual_taps(model_spec *spec, const char *key, const model_spec *target) {
    int32_t layers = target->layer_count;
    if (layers < 3) {
        return status_fail(STATUS_INVALID, "it has no %s, so it taps layers 2, L/2 and L-3, but the model has only %d",
                           key, layers);
    }
    const int32_t taps[] = {2, layers / 2, layers - 3};
    for (size_t i = 0; i < COUNT_OF(taps); i++) {
        spec->drafter.taps[spec->drafter.tap_count++] = taps[i];
    }
    return STATUS_OK;
}
