/* DFlash: a few of Qwen3's layers, whatever the target's are. Its authors at z-lab write a flat Qwen3 configuration
 * with dflash_config, whose taps name the layers that the residual leaves. The library speculators nests the layers'
 * configuration, and names those that it enters. */
#include <math.h>

#include "lib/arch/drafters/readers.h"
#include "lib/arch/transformer.h"
#include "lib/base/json_fields.h"

enum { USUAL_BLOCK_ROWS = 8 }; /* speculators' default */

static const module_alias modules[] = {{"drafter.projection", "fc"}, {"drafter.state_norm", "hidden_norm"}, {0}};

const drafter_layout dflash_layout = {
    .kind = DRAFTER_DFLASH,
    .prefixes = drafter_prefixes,
    .layer = "layers.@",
    .modules = modules,
    .unread = drafter_training_tensors,
    .token_map = "d2t",
    .maps_by_offset = true,
};

static status check_variant(const json *keys) {
    static const struct {
        const char *key, *variant;
    } marks[] = {
        {"conv_kernel_size", "DFlash 2"},
        {"selector_rank", "DFlash 2"},
        {"markov_rank", "DSpark"},
        {"attention_value_scale", "a DFlash with scaled values"},
    };
    for (size_t i = 0; i < COUNT_OF(marks); i++) {
        const json *value = json_get(keys, marks[i].key);
        if (value && (!json_is_number(value) || json_number(value) != 0)) {
            return field_refuse(STATUS_UNSUPPORTED, marks[i].key, value, "that makes it %s, which is not supported",
                                marks[i].variant);
        }
    }
    return STATUS_OK;
}

/* A layer with a window is causal within the block too, and any other is not, unless a key says otherwise. */
static status read_causality(model_spec *spec, const json *root, const json *nested) {
    const json *types = json_get(drafter_layer_keys(root), "layer_types");
    bool windows_see_block = false;
    TRY(field_bool(&windows_see_block, root, "sliding_window_non_causal"));
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        bool is_causal = types && json_is_text(&types->items[layer], "sliding_attention") && !windows_see_block;
        TRY(field_bool(&is_causal, nested, "causal"));
        TRY(field_bool(&is_causal, root, "is_causal"));
        transformer_attention(spec, layer)->sees_block = !is_causal;
    }
    return STATUS_OK;
}

static status read_block(drafter_spec *spec, const json *root, const json *nested, int32_t vocab_size) {
    const json *const places[] = {root, nested};
    spec->block_rows = json_get(root, "speculators_model_type") ? USUAL_BLOCK_ROWS : 0;
    spec->mask_token = -1;
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        TRY(check_variant(places[i]));
        TRY(field_integer(&spec->block_rows, places[i], "block_size", 2, DRAFTER_MAX_BLOCK));
        TRY(field_integer(&spec->mask_token, places[i], "mask_token_id", 0, vocab_size - 1));
        TRY(field_bool(&spec->anchor_drafts, places[i], "sample_from_anchor"));
    }
    if (!spec->block_rows || spec->mask_token < 0) {
        return status_fail(STATUS_INVALID, "%s is missing", spec->block_rows ? "mask_token_id" : "block_size");
    }
    /* One pass gives them all, so asking for fewer saves the drafter nothing. */
    spec->most_drafts = spec->block_rows - !spec->anchor_drafts;
    spec->usual_drafts = MIN_OF(spec->usual_drafts ? spec->usual_drafts : INT32_MAX, spec->most_drafts);
    return STATUS_OK;
}

/* z-lab's default is a tap for each of the drafter's layers, spread evenly over the outputs of layers 1 to L-3. Python
 * rounds halves to even, as rint does. */
static status spread_taps(model_spec *spec, const model_spec *target) {
    int32_t count = spec->layer_count, layers = target->layer_count;
    if (count > DRAFTER_MAX_TAPS || (count > 1 && layers < 3)) {
        return status_fail(STATUS_INVALID, "it has no target_layer_ids, and %d taps cannot be spread over %d layers",
                           count, layers);
    }
    for (int32_t i = 0; i < count; i++) {
        int32_t leaves = count == 1 ? layers / 2 : (int32_t)rint(1 + (double)(i * (layers - 4)) / (count - 1));
        spec->drafter.taps[spec->drafter.tap_count++] = leaves + 1;
    }
    return STATUS_OK;
}

static status read_taps(model_spec *spec, const json *root, const json *nested, const model_spec *target) {
    static const char entering_key[] = "aux_hidden_state_layer_ids";
    const json *entering = json_get(root, entering_key), *leaving = json_get(nested, "target_layer_ids");
    TRY(drafter_expect(root, "num_target_layers", target->layer_count, "number of layers"));
    if (entering || leaving) {
        return drafter_read_taps(spec, entering ? entering : leaving, entering ? TAPS_ENTER : TAPS_LEAVE, target);
    }
    return drafter_layer_keys(root) == root ? spread_taps(spec, target)
                                            : drafter_usual_taps(spec, entering_key, target);
}

status dflash_read(model_spec *spec, const json *root, const model_spec *target) {
    const json *nested = json_get(root, "dflash_config");
    TRY(drafter_read_layers(spec, root, target, true));
    TRY(drafter_expect(drafter_layer_keys(root), "hidden_size", target->hidden_size, "hidden size"));
    spec->drafter.layout = LAYOUT_DFLASH;
    /* z-lab calls the target's module, which in Gemma includes the scale. speculators copies only its table. */
    spec->embedding.scale = drafter_layer_keys(root) == root ? target->embedding.scale : 0;
    TRY(read_block(&spec->drafter, root, nested, spec->vocab_size));
    TRY(read_causality(spec, root, nested));
    return read_taps(spec, root, nested, target);
}
