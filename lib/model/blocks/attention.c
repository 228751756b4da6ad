/* Attention: one GEMM makes the queries, keys and values, the attention operation reads and extends the KV cache, and a
 * second GEMM projects the result. Ranks share out the query heads. A KV head goes to every rank that has one of its
 * query heads, so a model with few KV heads still runs on many ranks. */
#include "lib/model/blocks/block.h"

enum { QUERY = SLOT_FIRST_OWN, KEY, VALUE, OUTPUT, QUERY_NORM, KEY_NORM, SINKS };

static tensor_cut query_cut(const attention_spec *spec) {
    return (tensor_cut){.rule = CUT_HEADS, .name = "query heads", .head_dim = spec->head_dim, .group = 1};
}

static tensor_cut kv_cut(const attention_spec *spec) {
    return (tensor_cut){
        .rule = CUT_HEADS, .name = "KV heads", .head_dim = spec->head_dim, .group = spec->q_heads / spec->kv_heads};
}

static void declare(tensor_spec *slots, const model_spec *model, const block_spec *block) {
    const attention_spec *spec = &block->attention;
    tensor_extent hidden = block_hidden_extent(model), queries = {spec->q_heads * spec->head_dim, "query width"};
    int32_t kv_width = spec->kv_heads * spec->head_dim;
    row_interleave turned = {spec->head_dim, spec->interleaved_rope ? model->ropes[spec->rope].rotary_dim : 0};
    slots[QUERY] =
        (tensor_spec){.role = "attention.query", .rows = queries, .cut = query_cut(spec), .interleave = turned};
    slots[KEY] = (tensor_spec){
        .role = "attention.key", .rows = {kv_width, "key width"}, .cut = kv_cut(spec), .interleave = turned};
    slots[VALUE] = (tensor_spec){.role = "attention.value", .rows = {kv_width, "value width"}, .cut = kv_cut(spec)};
    for (int slot = QUERY; slot <= VALUE; slot++) {
        slots[slot].use = TENSOR_LINEAR;
        slots[slot].columns = hidden;
        slots[slot].has_bias = spec->qkv_bias;
        slots[slot].adaptable = true;
        slots[slot].stacked = slot != QUERY;
    }
    slots[OUTPUT] = (tensor_spec){.role = "attention.output",
                                  .use = TENSOR_LINEAR,
                                  .rows = hidden,
                                  .columns = queries,
                                  .cut = query_cut(spec),
                                  .has_bias = spec->output_bias,
                                  .adaptable = true};
    slots[OUTPUT].cut.of_columns = true;
    tensor_extent head = {spec->head_dim, "head size"};
    slots[QUERY_NORM] = block_declare_norm("attention.query_norm", spec->head_norm, head);
    slots[KEY_NORM] = block_declare_norm("attention.key_norm", spec->head_norm, head);
    slots[QUERY_NORM].interleave = slots[KEY_NORM].interleave = turned;
    for (int i = 0; spec->norms_across_heads && i < 2; i++) {
        slots[QUERY_NORM + i].rows = slots[QUERY + i].rows;
        slots[QUERY_NORM + i].cut = slots[QUERY + i].cut;
    }
    if (spec->sinks) {
        slots[SINKS] = (tensor_spec){.role = "attention.sinks",
                                     .use = TENSOR_FLOATS,
                                     .rows = {spec->q_heads, "number of query heads"},
                                     .columns.size = 1,
                                     .cut = query_cut(spec)};
        slots[SINKS].cut.head_dim = 1;
    }
}

static status check(const block_spec *block, backend_kind kind, const format_info *format) {
    const attention_spec *spec = &block->attention;
    TRY(backend_check_head_dim(kind, spec->head_dim));
    TRY(spec->score_cap ? backend_check_capped_head_dim(kind, spec->head_dim) : STATUS_OK);
    if (spec->head_dim % format->multiple != 0) {
        return status_fail(STATUS_UNSUPPORTED, "head_dim is %d, but %s weights need a multiple of %d", spec->head_dim,
                           format->name, format->multiple);
    }
    return STATUS_OK;
}

static head_layout heads_of(const attention_spec *spec, const shard *part) {
    tensor_cut by_query = query_cut(spec), by_kv = kv_cut(spec);
    int32_t size = spec->head_dim;
    range queries = shard_cut(part, &by_query, spec->q_heads * size).held;
    range keys = shard_cut(part, &by_kv, spec->kv_heads * size).held;
    return (head_layout){queries.count / size, keys.count / size, size, by_kv.group,
                         queries.first / size % by_kv.group};
}

static block_needs needs(const block_spec *block, const shard *part) {
    head_layout heads = heads_of(&block->attention, part);
    /* The norm across heads borrows the output's room for its sums: two floats a row, of up to two columns each. */
    int32_t squares_columns = block->attention.norms_across_heads ? 4 * (1 + part->tp_size) : 0;
    return (block_needs){.wide_columns = (heads.q_heads + 2 * heads.kv_heads) * heads.head_dim,
                         .inner_columns = MAX_OF(heads.q_heads * heads.head_dim, squares_columns),
                         .heads = heads,
                         .window = block->attention.window};
}

static status norm_across_heads(const block_call *call) {
    const network *net = call->net;
    const attention_spec *spec = &call->spec->attention;
    wide_norm_op op = {.qkv = net->buffers.wide,
                       .heads = heads_of(spec, &net->part),
                       .query_width = spec->q_heads * spec->head_dim,
                       .key_width = spec->kv_heads * spec->head_dim,
                       .q_gains = call->weights[QUERY_NORM].matrix.data,
                       .k_gains = call->weights[KEY_NORM].matrix.data,
                       .epsilon = spec->head_norm.epsilon,
                       .squares = net->buffers.inner.values};
    return net->interface->wide_norm(net->device, &op);
}

/* A layer without a rope turns whole heads by frequencies of zero, which changes nothing and needs no other kernel. */
static status attend(const block_call *call) {
    const network *net = call->net;
    const attention_spec *spec = &call->spec->attention;
    const rope_spec *rope = &net->model->spec.ropes[spec->rope];
    const kv_place *place = &net->kv_layout.places[call->layer];
    attend_op op = {.out = net->buffers.inner.values,
                    .qkv = net->buffers.wide,
                    .kv = net->kv + kv_layer_offset(&net->kv_layout, call->layer, net->kv_blocks),
                    .kv_is_fp8 = net->kv_is_fp8,
                    .cache_group = place->group,
                    .table = place->table,
                    .heads = heads_of(spec, &net->part),
                    .q_norm = spec->norms_across_heads ? NULL : call->weights[QUERY_NORM].matrix.data,
                    .k_norm = spec->norms_across_heads ? NULL : call->weights[KEY_NORM].matrix.data,
                    .norm_epsilon = spec->head_norm.epsilon,
                    .unrotated = spec->rope == ROPE_NONE ? 0 : spec->head_dim - rope->rotary_dim,
                    .rope_frequencies = net->buffers.ropes[spec->rope].frequencies,
                    .short_frequencies = net->buffers.ropes[spec->rope].short_frequencies,
                    .rope_scale = spec->rope == ROPE_NONE ? 1 : rope->scale,
                    .score_scale = spec->score_scale,
                    .window = spec->window,
                    .score_cap = spec->score_cap,
                    .growth = {spec->growth, spec->growth_period},
                    .sinks = call->weights[SINKS].matrix.data};
    return net->interface->attend(net->device, &op);
}

static status run(const block_call *call) {
    const network *net = call->net;
    gemm_op qkv = call->first, output = call->last;
    qkv.out.values = net->buffers.wide;
    qkv.epilogue = GEMM_STORE;
    TRY(block_gemm(net, qkv, &call->weights[QUERY]));
    TRY(call->spec->attention.norms_across_heads ? norm_across_heads(call) : STATUS_OK);
    TRY(attend(call));
    output.in = block_activation_for(net->buffers.inner, &call->weights[OUTPUT]);
    TRY(net->interface->quantize(net->device, &(quantize_op){output.in, call->weights[OUTPUT].matrix.columns}));
    return block_gemm(net, output, &call->weights[OUTPUT]);
}

const block_type attention_block = {declare, check, needs, run, NULL};
