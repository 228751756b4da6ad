#include "lib/model/forward.h"

#include "lib/lora/layout.h"

static adapter_site site_of(const network *net, int32_t layer, const projection *by) {
    adapter_site site = {.pool = net->adapters, .first_module = image_module_index(by->first_role, layer)};
    int32_t end = 0;
    for (tensor_role role = by->first_role; role <= by->last_role; role++) {
        end = role == by->last_role ? by->weight.rows : end + shard_span_of(&net->part, role).room;
        site.part_ends[site.parts++] = end;
    }
    return site;
}

static status embed(const network *net) {
    projection table = {net->weights.embedding, NULL, TENSOR_EMBEDDING, TENSOR_EMBEDDING};
    embed_op op = {.out = net->buffers.residual,
                   .table = table.weight,
                   .first_token = net->rank * net->part.vocab_width,
                   .scale = net->config.embedding_scale,
                   .last_tokens = net->buffers.last_tokens,
                   .adapters = site_of(net, 0, &table)};
    TRY(net->interface->embed(net->device, &op));
    reduce_op sum = {.partial = net->buffers.residual, .width = net->config.hidden_size};
    return net->world_size > 1 ? net->interface->reduce(net->device, &sum) : STATUS_OK;
}

static status relay(const network *net, bool receives) {
    return net->interface->relay(net->device, &(relay_op){net->buffers.residual, net->config.hidden_size, receives});
}

/* Without a norm, the reduce before has applied it. */
static status project_from_residual(const network *net, int32_t layer, void *out, const void *norm,
                                    const projection *by, project_epilogue epilogue) {
    bool is_fp8 = by->weight.type == DTYPE_F8;
    bool feeds_fp8 = epilogue == PROJECT_GATED && net->weights.layers[layer].down.weight.type == DTYPE_F8;
    project_op op = {.out = out,
                     .in = norm ? net->buffers.residual : net->buffers.normed,
                     .weight = by->weight,
                     .norm = norm,
                     .bias = by->bias,
                     .norm_epsilon = net->config.norm_epsilon,
                     .epilogue = epilogue,
                     .adapters = site_of(net, layer, by),
                     .rounds_input = is_fp8,
                     .only_feeds_next = is_fp8 && feeds_fp8,
                     .gates_by_gelu = net->config.gates_by_gelu,
                     .logit_cap = net->config.logit_cap,
                     .normed_scratch = norm ? net->buffers.normed : NULL,
                     .product_scratch = net->buffers.product};
    return net->interface->project(net->device, &op);
}

/* With nothing to sum or normalise, the product's own epilogue adds to the residual. Otherwise the reduce does, and
 * applies the norm of the product that comes next, if one is given. */
static status project_into_residual(const network *net, int32_t layer, const void *in, const projection *by,
                                    const void *output_norm, const void *next_norm, const projection *next) {
    bool alone = net->world_size == 1 && !output_norm;
    project_op op = {.out = alone ? net->buffers.residual : net->buffers.partial,
                     .in = in,
                     .weight = by->weight,
                     .bias = by->bias,
                     .epilogue = alone ? PROJECT_ADD : PROJECT_STORE,
                     .adapters = site_of(net, layer, by),
                     .rounds_input = by->weight.type == DTYPE_F8,
                     .product_scratch = net->buffers.product};
    TRY(net->interface->project(net->device, &op));
    reduce_op sum = {.residual = net->buffers.residual,
                     .partial = net->buffers.partial,
                     .width = net->config.hidden_size,
                     .norm = next_norm,
                     .norm_epsilon = net->config.norm_epsilon,
                     .normed = next_norm ? net->buffers.normed : NULL,
                     .feeds_rounded = next_norm && next->weight.type == DTYPE_F8,
                     .sum_norm = output_norm};
    return alone ? STATUS_OK : net->interface->reduce(net->device, &sum);
}

static status attend(const network *net, int32_t layer) {
    const model_config *config = &net->config;
    int32_t window = config->windows[net->part.layers.first + layer];
    attend_op op = {.out = net->buffers.attended,
                    .qkv = net->buffers.qkv,
                    .kv = net->kv + layer * net->layer_kv_bytes,
                    .kv_is_fp8 = net->kv_is_fp8,
                    .heads = net->part.heads,
                    .q_norm = net->weights.layers[layer].q_norm,
                    .k_norm = net->weights.layers[layer].k_norm,
                    .norm_epsilon = config->norm_epsilon,
                    .unrotated = config->head_dim - config->rotary_dim,
                    .rope_frequencies = window ? net->buffers.window_frequencies : net->buffers.rope_frequencies,
                    .short_frequencies = net->buffers.short_frequencies,
                    .rope_scale = window ? config->window_rope.scale : config->rope.scale,
                    .score_scale = config->score_scale,
                    .window = window,
                    .score_cap = config->score_cap};
    return net->interface->attend(net->device, &op);
}

/* A stage's last reduce makes no norm, so that it leaves the whole residual for the relay or the head. */
static status run_layer(const network *net, int32_t index) {
    const layer_weights *layer = &net->weights.layers[index];
    const layer_weights *next = index + 1 < net->part.layers.count ? layer + 1 : NULL;
    const buffers *in = &net->buffers;
    bool reduce_norms = net->world_size > 1 && !net->config.output_norms; /* otherwise each product has its own */
    const void *attention_norm = !reduce_norms || index == 0 ? layer->attention_norm : NULL;
    TRY(project_from_residual(net, index, in->qkv, attention_norm, &layer->qkv, PROJECT_STORE));
    TRY(attend(net, index));
    TRY(project_into_residual(net, index, in->attended, &layer->o, layer->attention_output_norm,
                              reduce_norms ? layer->mlp_norm : NULL, &layer->gate_up));
    TRY(project_from_residual(net, index, in->activated, reduce_norms ? NULL : layer->mlp_norm, &layer->gate_up,
                              PROJECT_GATED));
    return project_into_residual(net, index, in->activated, &layer->down, layer->mlp_output_norm,
                                 reduce_norms && next ? next->attention_norm : NULL, next ? &next->qkv : NULL);
}

sample_op forward_sample_op(const network *net) {
    const buffers *in = &net->buffers;
    return (sample_op){.logits = in->logits,
                       .gathered = in->gathered,
                       .shard_width = net->part.vocab_width,
                       .vocab_size = net->config.vocab_size,
                       .last_tokens = in->last_tokens,
                       .marks = in->marks,
                       .biases = in->biases,
                       .masks = in->masks};
}

static status sample(const network *net) {
    projection head = {net->weights.head, NULL, TENSOR_HEAD, TENSOR_HEAD};
    TRY(project_from_residual(net, 0, net->buffers.logits, net->weights.final_norm, &head, PROJECT_LOGITS));
    sample_op op = forward_sample_op(net);
    return net->interface->sample(net->device, &op);
}

status forward_pass(void *context) {
    const network *net = context;
    TRY(net->part.embeds ? embed(net) : relay(net, true));
    for (int32_t layer = 0; layer < net->part.layers.count; layer++) {
        TRY(run_layer(net, layer));
        net->progress->ticks++;
    }
    return net->part.samples ? sample(net) : relay(net, false);
}
