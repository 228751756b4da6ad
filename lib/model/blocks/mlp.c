/* The MLP: one GEMM widens the input and applies the activation function, and a second narrows it again. With a gate,
 * the first GEMM computes the gate's rows and then those of `up`. Ranks share out the width. */
#include "lib/model/blocks/mlp.h"

/* An ungated MLP has `up` alone, and in the first of these slots, since that is the matrix that reads its input. */
enum { WIDEN, WIDEN_SECOND, DOWN };

void mlp_declare(tensor_spec slots[MLP_SLOTS], const model_spec *model, const mlp_spec *spec, const mlp_names *names) {
    tensor_extent hidden = block_hidden_extent(model), width = {spec->width, names->size};
    tensor_spec up = {.role = names->up,
                      .use = TENSOR_LINEAR,
                      .rows = width,
                      .columns = hidden,
                      .cut = {.rule = CUT_TILES, .name = names->share},
                      .has_bias = spec->bias,
                      .adaptable = true};
    slots[WIDEN] = slots[DOWN] = up;
    if (spec->gated) {
        slots[WIDEN].role = names->gate;
        slots[WIDEN_SECOND] = up;
        slots[WIDEN_SECOND].stacked = true;
    }
    slots[DOWN].role = names->down;
    slots[DOWN].rows = hidden;
    slots[DOWN].columns = width;
    slots[DOWN].cut.of_columns = true;
}

block_needs mlp_needs(const mlp_spec *spec, const shard *part) {
    int32_t width = shard_cut(part, &(tensor_cut){.rule = CUT_TILES}, spec->width).room;
    return (block_needs){.wide_columns = spec->gated ? 2 * width : width, .inner_columns = width};
}

static status widen(const network *net, const mlp_spec *spec, const weight weights[MLP_SLOTS], gemm_op first) {
    first.epilogue = spec->gated ? GEMM_GATED : GEMM_ACTIVATED;
    first.function = spec->activation;
    return block_gemm(net, first, &weights[WIDEN]);
}

status mlp_run(const network *net, const mlp_spec *spec, const weight weights[MLP_SLOTS], gemm_op first, gemm_op last) {
    first.out = block_activation_for(net->buffers.inner, &weights[DOWN]);
    first.out.codes_suffice = true; /* `down` is its only reader */
    TRY(widen(net, spec, weights, first));
    last.in = first.out;
    return block_gemm(net, last, &weights[DOWN]);
}

/* `down` is linear, so the gate may as well scale its input, and `down` can then still add to the residual itself. */
status mlp_run_gated(const network *net, const mlp_spec *spec, const weight weights[MLP_SLOTS], gemm_op first,
                     gemm_op last) {
    first.out = (activation){.values = net->buffers.inner.values};
    TRY(widen(net, spec, weights, first));
    join_op gate = {.out = first.out.values,
                    .in = first.out.values,
                    .other = net->buffers.gates,
                    .width = weights[DOWN].matrix.columns,
                    .other_stride = BLOCK_GATES_MULTIPLE,
                    .join = JOIN_GATE};
    TRY(net->interface->join(net->device, &gate));
    return block_project_inner(net, last, &weights[DOWN]);
}

static void declare(tensor_spec *slots, const model_spec *model, const block_spec *block) {
    static const mlp_names names = {"mlp.gate", "mlp.up", "mlp.down", "MLP size", "MLP rows"};
    mlp_declare(slots + SLOT_FIRST_OWN, model, &block->mlp, &names);
}

static block_needs needs(const block_spec *block, const shard *part) {
    return mlp_needs(&block->mlp, part);
}

static status run(const block_call *call) {
    return mlp_run(call->net, &call->spec->mlp, call->weights + SLOT_FIRST_OWN, call->first, call->last);
}

const block_type mlp_block = {declare, NULL, needs, run, NULL};
