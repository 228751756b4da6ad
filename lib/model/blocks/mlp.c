/* The MLP: one GEMM widens the input and applies the activation function, and a second narrows it again. With a gate,
 * the first GEMM computes the gate's rows and then those of `up`. Ranks share out the width. */
#include "lib/model/blocks/block.h"

/* An ungated MLP has `up` alone, and in the first of these slots, since that is the matrix that reads its input. */
enum { WIDEN = SLOT_FIRST_OWN, WIDEN_SECOND, DOWN };

static const tensor_cut width_cut = {.rule = CUT_TILES, .name = "MLP rows"};

static void declare(tensor_spec *slots, const model_spec *model, const block_spec *block) {
    const mlp_spec *spec = &block->mlp;
    tensor_extent hidden = block_hidden_extent(model), width = {spec->width, "MLP size"};
    tensor_spec up = {.role = "mlp.up",
                      .use = TENSOR_LINEAR,
                      .rows = width,
                      .columns = hidden,
                      .cut = width_cut,
                      .has_bias = spec->bias,
                      .adaptable = true};
    slots[WIDEN] = slots[DOWN] = up;
    if (spec->gated) {
        slots[WIDEN].role = "mlp.gate";
        slots[WIDEN_SECOND] = up;
        slots[WIDEN_SECOND].stacked = true;
    }
    slots[DOWN].role = "mlp.down";
    slots[DOWN].rows = hidden;
    slots[DOWN].columns = width;
    slots[DOWN].cut.of_columns = true;
}

static block_needs needs(const block_spec *block, const shard *part) {
    int32_t width = shard_cut(part, &width_cut, block->mlp.width).room;
    return (block_needs){.wide_columns = block->mlp.gated ? 2 * width : width, .inner_columns = width};
}

static status run(const block_call *call) {
    gemm_op widen = call->first, down = call->last;
    widen.out = block_activation_for(call->net->buffers.inner, &call->weights[DOWN]);
    widen.out.codes_suffice = true; /* `down` is its only reader */
    widen.epilogue = call->spec->mlp.gated ? GEMM_GATED : GEMM_ACTIVATED;
    widen.function = call->spec->mlp.activation;
    TRY(block_gemm(call->net, widen, &call->weights[WIDEN]));
    down.in = widen.out;
    return block_gemm(call->net, down, &call->weights[DOWN]);
}

const block_type mlp_block = {declare, NULL, needs, run};
