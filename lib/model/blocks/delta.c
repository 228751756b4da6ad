/* Gated DeltaNet: one GEMM makes the queries, keys, values and output gates, the delta operation runs the convolution
 * and the recurrence over each sequence's state, and another GEMM projects the result. Ranks share out the value heads.
 * A key head goes, with its query, to every rank that has one of its value heads.
 *
 * Each value head also takes two numbers from the row: how strongly the row corrects the state (b), and how far the
 * state decays (a). Quantized checkpoints keep those two matrices wide, so they have a small GEMM of their own. */
#include "lib/model/blocks/block.h"

enum {
    QUERY = SLOT_FIRST_OWN,
    KEY,
    VALUE,
    OUTPUT_GATE,
    STRENGTH,
    STEP,
    QUERY_TAPS,
    KEY_TAPS,
    VALUE_TAPS,
    LOG_RATES,
    STEP_BIASES,
    NORM,
    OUTPUT
};

static tensor_cut key_cut(const delta_spec *spec) {
    return (tensor_cut){.rule = CUT_HEADS,
                        .name = "recurrent key heads",
                        .head_dim = spec->key_dim,
                        .group = spec->value_heads / spec->key_heads};
}

/* For a tensor with so many rows or columns to each value head. */
static tensor_cut value_cut(int32_t head_dim) {
    return (tensor_cut){.rule = CUT_HEADS, .name = "recurrent value heads", .head_dim = head_dim, .group = 1};
}

static void declare(tensor_spec *slots, const model_spec *model, const block_spec *block) {
    static const char *const roles[] = {"delta.query", "delta.key", "delta.value", "delta.output_gate"};
    static const char *const tap_roles[] = {"delta.query_taps", "delta.key_taps", "delta.value_taps"};
    const delta_spec *spec = &block->delta;
    tensor_extent hidden = block_hidden_extent(model), heads = {spec->value_heads, "number of value heads"};
    tensor_extent keys = {spec->key_heads * spec->key_dim, "key width"};
    tensor_extent values = {spec->value_heads * spec->value_dim, "value width"};
    for (int slot = QUERY; slot <= OUTPUT_GATE; slot++) {
        slots[slot] = (tensor_spec){.role = roles[slot - QUERY],
                                    .use = TENSOR_LINEAR,
                                    .rows = slot < VALUE ? keys : values,
                                    .columns = hidden,
                                    .cut = slot < VALUE ? key_cut(spec) : value_cut(spec->value_dim),
                                    .adaptable = true,
                                    .stacked = slot != QUERY};
    }
    slots[STRENGTH] = block_declare_gates("delta.strength", model, heads, value_cut(1));
    slots[STEP] = block_declare_gates("delta.step", model, heads, value_cut(1));
    slots[STEP].stacked = true;
    for (int slot = QUERY; slot <= STEP; slot++) {
        slots[slot].turns = spec->fuses_by_key_head ? spec->key_heads : 0;
    }
    for (int i = 0; i <= VALUE - QUERY; i++) {
        slots[QUERY_TAPS + i] = (tensor_spec){.role = tap_roles[i],
                                              .use = TENSOR_FILTERS,
                                              .rows = slots[QUERY + i].rows,
                                              .columns = {spec->taps, "size of the convolution"},
                                              .cut = slots[QUERY + i].cut};
    }
    slots[LOG_RATES] = slots[STEP_BIASES] =
        (tensor_spec){.use = TENSOR_FLOATS, .rows = heads, .columns.size = 1, .cut = value_cut(1)};
    slots[LOG_RATES].role = "delta.log_rates";
    slots[STEP_BIASES].role = "delta.step_biases";
    slots[NORM] =
        block_declare_norm("delta.norm", (norm_spec){.kind = NORM_RMS}, (tensor_extent){spec->value_dim, "head size"});
    slots[NORM].plain_gains = true;
    slots[OUTPUT] = (tensor_spec){.role = "delta.output",
                                  .use = TENSOR_LINEAR,
                                  .rows = hidden,
                                  .columns = values,
                                  .cut = value_cut(spec->value_dim),
                                  .adaptable = true};
    slots[OUTPUT].cut.of_columns = true;
}

static delta_layout heads_of(const delta_spec *spec, const shard *part) {
    tensor_cut by_value = value_cut(1), by_key = key_cut(spec);
    range values = shard_cut(part, &by_value, spec->value_heads).held;
    range keys = shard_cut(part, &by_key, spec->key_heads * spec->key_dim).held;
    return (delta_layout){.value_heads = values.count,
                          .key_heads = keys.count / spec->key_dim,
                          .group = by_key.group,
                          .group_offset = values.first % by_key.group,
                          .key_dim = spec->key_dim,
                          .value_dim = spec->value_dim,
                          .taps = spec->taps};
}

static status check(const block_spec *block, backend_kind kind, const format_info *format) {
    delta_layout heads = heads_of(&block->delta, &(shard){.tp_size = 1});
    TRY(backend_check_delta(kind, &heads));
    if (heads.key_dim % format->multiple != 0 || heads.value_dim % format->multiple != 0) {
        return status_fail(
            STATUS_UNSUPPORTED,
            "linear_key_head_dim is %d and linear_value_head_dim %d, but %s weights need multiples of %d",
            heads.key_dim, heads.value_dim, format->name, format->multiple);
    }
    return STATUS_OK;
}

static block_needs needs(const block_spec *block, const shard *part) {
    delta_layout heads = heads_of(&block->delta, part);
    int32_t values = heads.value_heads * heads.value_dim;
    return (block_needs){.wide_columns = delta_channels(&heads) + values,
                         .inner_columns = values,
                         .gate_columns = 2 * ROUND_UP(heads.value_heads, BLOCK_GATES_MULTIPLE),
                         .delta = heads};
}

static size_t scratch_bytes(const block_spec *block, const shard *part, backend_kind kind, const budget *plan) {
    delta_layout heads = heads_of(&block->delta, part);
    heads.tentative_rows = plan->tentative_rows;
    return backend_delta_scratch_bytes(kind, &heads, plan->limits.max_rows);
}

static status recur(const block_call *call) {
    const network *net = call->net;
    const weight *weights = call->weights;
    int32_t gate_columns = weights[STRENGTH].matrix.rows;
    size_t element_bytes = dtype_size(backend_activation_type(net->interface->kind));
    delta_op op = {.out = net->buffers.inner.values,
                   .qkvz = net->buffers.wide,
                   .b = net->buffers.gates,
                   .a = (const char *)net->buffers.gates + gate_columns / 2 * element_bytes,
                   .gates_stride = gate_columns,
                   .heads = heads_of(&call->spec->delta, &net->part),
                   .q_taps = weights[QUERY_TAPS].matrix.data,
                   .k_taps = weights[KEY_TAPS].matrix.data,
                   .v_taps = weights[VALUE_TAPS].matrix.data,
                   .log_rates = weights[LOG_RATES].matrix.data,
                   .step_biases = weights[STEP_BIASES].matrix.data,
                   .norm_gains = weights[NORM].matrix.data,
                   .norm_epsilon = call->spec->delta.norm_epsilon,
                   .state = network_layer_state(net, call->layer),
                   .scratch = net->buffers.mixer_scratch};
    op.heads.tentative_rows = net->tentative_rows;
    return net->interface->delta(net->device, &op);
}

/* The small GEMM goes first, since on a GPU the large one can then load its weights meanwhile. */
static status run(const block_call *call) {
    const network *net = call->net;
    gemm_op gates = call->first, qkvz = call->first;
    gates.out.values = net->buffers.gates;
    gates.normed = block_activation_for(gates.normed, &call->weights[STRENGTH]);
    qkvz.out.values = net->buffers.wide;
    gates.epilogue = qkvz.epilogue = GEMM_STORE;
    TRY(block_gemm(net, gates, &call->weights[STRENGTH]));
    TRY(block_gemm(net, qkvz, &call->weights[QUERY]));
    TRY(recur(call));
    return block_project_inner(net, call->last, &call->weights[OUTPUT]);
}

const block_type delta_block = {declare, check, needs, run, scratch_bytes};
