/* Attention: one GEMM makes the queries, keys and values, the attention operation reads and extends the KV cache, and a
 * second GEMM projects the result. Ranks share out the query heads. A KV head goes to every rank that has one of its
 * query heads, so a model with few KV heads still runs on many ranks.
 *
 * The first GEMM stacks whichever of its four matrices the layer has. Some layers have gates on their output, some make
 * their values from their keys, and some have neither keys nor values, since they read those of an earlier layer. */
#include "lib/model/blocks/block.h"

enum { QUERY = SLOT_FIRST_OWN, KEY, VALUE, GATE, OUTPUT, QUERY_NORM, KEY_NORM, SINKS };

static tensor_cut query_cut(const attention_spec *spec) {
    return (tensor_cut){.rule = CUT_HEADS, .name = "query heads", .head_dim = spec->head_dim, .group = 1};
}

static tensor_cut kv_cut(const attention_spec *spec) {
    return (tensor_cut){
        .rule = CUT_HEADS, .name = "KV heads", .head_dim = spec->head_dim, .group = spec->q_heads / spec->kv_heads};
}

static attend_sources sources_of(const attention_spec *spec) {
    return spec->shares_kv ? ATTEND_STORED : spec->key_as_value ? ATTEND_KEY_AS_VALUE : ATTEND_KEY_AND_VALUE;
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
    slots[GATE] = (tensor_spec){.role = "attention.gate", .rows = queries, .cut = query_cut(spec)};
    slots[QUERY].turns = slots[GATE].turns = spec->gated ? spec->q_heads : 0;
    for (int slot = QUERY; slot <= GATE; slot++) {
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
    if (spec->shares_kv) {
        slots[KEY] = slots[KEY_NORM] = (tensor_spec){0};
    }
    if (sources_of(spec) != ATTEND_KEY_AND_VALUE) {
        slots[VALUE] = (tensor_spec){0};
    }
    if (!spec->gated) {
        slots[GATE] = (tensor_spec){0};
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
    const attention_spec *spec = &block->attention;
    head_layout heads = heads_of(spec, part);
    attend_op row = {.heads = heads, .sources = (uint8_t)sources_of(spec), .gated = spec->gated};
    /* The norm across heads borrows the output's room for its sums: two floats a row, of up to two columns each. */
    int32_t squares_columns = spec->norms_across_heads ? 4 * (1 + part->tp_size) : 0;
    return (block_needs){.wide_columns = attend_row_heads(&row) * heads.head_dim,
                         .inner_columns = MAX_OF(heads.q_heads * heads.head_dim, squares_columns),
                         .heads = heads,
                         .window = spec->window,
                         .shares_kv = spec->shares_kv};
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

/* Where a DFlash layer sees its whole block, its window lies before the block. A backend counts from the last row. */
static int32_t window_of(const network *net, const attention_spec *spec) {
    int32_t block_rows = spec->sees_block ? MIN_OF(net->model->spec.drafter.block_rows, BATCH_MAX_MOVING_ROWS) : 0;
    return spec->window ? MIN_OF(spec->window, INT32_MAX - block_rows) + block_rows : 0;
}

/* A layer without a rope turns whole heads by frequencies of zero, which changes nothing and needs no other kernel. */
static attend_op attend_op_of(const block_call *call) {
    const network *net = call->net;
    const attention_spec *spec = &call->spec->attention;
    const rope_spec *rope = &net->model->spec.ropes[spec->rope];
    layer_pages pages = network_layer_pages(net, call->layer);
    return (attend_op){.out = call->only_stores ? NULL : net->buffers.inner.values,
                       .qkv = net->buffers.wide,
                       .kv = pages.kv,
                       .block_stride = pages.block_stride,
                       .kv_is_fp8 = net->kv_is_fp8,
                       .cache_group = pages.group,
                       .table = pages.table,
                       .heads = heads_of(spec, &net->part),
                       .q_norm = spec->norms_across_heads ? NULL : call->weights[QUERY_NORM].matrix.data,
                       .k_norm = spec->norms_across_heads ? NULL : call->weights[KEY_NORM].matrix.data,
                       .norm_epsilon = spec->head_norm.epsilon,
                       .unrotated = spec->rope == ROPE_NONE ? 0 : spec->head_dim - rope->rotary_dim,
                       .rope_frequencies = net->buffers.ropes[spec->rope].frequencies,
                       .short_frequencies = net->buffers.ropes[spec->rope].short_frequencies,
                       .rope_scale = spec->rope == ROPE_NONE ? 1 : rope->scale,
                       .score_scale = spec->score_scale,
                       .window = window_of(net, spec),
                       .score_cap = spec->score_cap,
                       .growth = {spec->growth, spec->growth_period},
                       .sinks = call->weights[SINKS].matrix.data,
                       .sources = (uint8_t)sources_of(spec),
                       .norms_values = spec->norms_values,
                       .gated = spec->gated};
}

/* To only store, the GEMM need not make the queries and gates, which are most of its rows. That takes a matrix that
 * lies in plain rows, and keys that start at an aligned place. */
static void leave_out_queries(weight *stack, attend_op *op, const network *net) {
    matrix *all = &stack->matrix;
    int32_t queries = op->heads.q_heads * op->heads.head_dim;
    size_t skipped = (size_t)queries * all->columns * format_info_of(all->format)->bits / 8;
    void *bias = stack->bias ? network_column(net, stack->bias, queries) : NULL;
    if (format_is_quantized(all->format) || (skipped | (uintptr_t)bias) % BACKEND_ALIGN_BYTES) {
        return;
    }
    op->heads.q_heads = 0;
    op->gated = false;
    all->data = (char *)all->data + skipped;
    all->rows = attend_row_heads(op) * op->heads.head_dim;
    stack->bias = bias;
}

static status run(const block_call *call) {
    const network *net = call->net;
    bool norms_across_heads = call->spec->attention.norms_across_heads;
    attend_op op = attend_op_of(call);
    weight stack = call->weights[QUERY];
    if (call->only_stores && !norms_across_heads) {
        leave_out_queries(&stack, &op, net);
    }
    gemm_op qkv = call->first;
    qkv.out.values = net->buffers.wide;
    qkv.epilogue = GEMM_STORE;
    TRY(block_gemm(net, qkv, &stack));
    TRY(norms_across_heads ? norm_across_heads(call) : STATUS_OK);
    TRY(net->interface->attend(net->device, &op));
    return call->only_stores ? STATUS_OK : block_project_inner(net, call->last, &call->weights[OUTPUT]);
}

const block_type attention_block = {declare, check, needs, run, NULL};
