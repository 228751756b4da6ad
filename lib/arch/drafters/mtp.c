/* The layer for multi-token prediction in a model's own files. It is like the model's last layer that attends, and
 * shares the model's embedding and head. Of several such layers the first serves for every draft, as in vLLM. */
#include <string.h>

#include "lib/arch/drafters/readers.h"

/* DeepSeek and GLM number it on from the model's layers, and store copies of the embedding and the head in it. */
static const name_prefixes deepseek_prefixes[] = {{"model.", ""}, {0}};
static const char *const deepseek_copies[] = {"*.embed_tokens.*", "*.shared_head.head.*", NULL};
static const module_alias deepseek_modules[] = {
    {"drafter.projection", "layers.@.eh_proj"},
    {"drafter.embedding_norm", "layers.@.enorm"},
    {"drafter.state_norm", "layers.@.hnorm"},
    {"head.norm", "layers.@.shared_head.norm"},
    {0},
};

const drafter_layout mtp_deepseek_layout = {
    .kind = DRAFTER_MTP,
    .prefixes = deepseek_prefixes,
    .layer = "layers.@",
    .modules = deepseek_modules,
    .within = "layers.@.",
    .unread = deepseek_copies,
};

static const name_prefixes qwen_prefixes[] = {{"mtp.", ""}, {0}};
static const char *const qwen_further_layers[] = {"mtp.layers.[1-9]*", NULL};
static const module_alias qwen_modules[] = {
    {"drafter.projection", "fc"},
    {"drafter.embedding_norm", "pre_fc_norm_embedding"},
    {"drafter.state_norm", "pre_fc_norm_hidden"},
    {0},
};

const drafter_layout mtp_qwen_layout = {
    .kind = DRAFTER_MTP,
    .prefixes = qwen_prefixes,
    .layer = "layers.@",
    .modules = qwen_modules,
    .within = "",
    .unread = qwen_further_layers,
};

status mtp_read(model_spec *spec, const model_spec *target) {
    drafter_layout_index layout = family_named(str_of(target->model_type))->mtp_layout;
    int32_t last = target->layer_count - 1, attending = last;
    while (attending >= 0 && target->layers[attending].mixer.kind == BLOCK_DELTA) {
        attending--;
    }
    if (!layout || attending < 0 || (layout == LAYOUT_MTP_DEEPSEEK && !target->mtp_layers)) {
        return status_fail(STATUS_NOT_FOUND, "this %s model has no MTP layer", target->model_type);
    }
    memcpy(spec->model_type, target->model_type, sizeof spec->model_type);
    memcpy(spec->ropes, target->ropes, sizeof spec->ropes);
    spec->layer_count = 1;
    spec->hidden_size = target->hidden_size;
    spec->vocab_size = spec->drafter.head_tokens = target->vocab_size;
    spec->short_context = target->short_context;
    spec->head.norm = target->head.norm;
    spec->layers[0].mixer = target->layers[attending].mixer;
    spec->layers[0].feed_forward = target->layers[last].feed_forward;
    spec->drafter.layout = layout;
    spec->drafter.first_layer = layout == LAYOUT_MTP_DEEPSEEK ? target->layer_count : 0;
    return STATUS_OK;
}
