/*     result   = the block's, or with two branches, mlp_norm(the MLP's) + experts_norm(the experts')
 *     residual = residual + norm_after(result)
 *     residual = residual + input_norm(up(activation(down(residual)) * the layer's input))
 *     residual = residual * factor
 *
 * Only a model with per-layer embeddings has the third line. One join does the first two, and the last join of the
 * layer the factor. `down` and `up` are so small that every rank has all of both, which spares a sum over ranks. */
#include "lib/model/blocks/layer_end.h"

enum { MLP_NORM = SLOT_LAYER_END, EXPERTS_NORM, INPUT_DOWN, INPUT_UP, INPUT_NORM, FACTOR };

_Static_assert(FACTOR + 1 == BLOCK_MAX_SLOTS, "these are the last slots");

static bool has_branches(const block_spec *block) {
    return block->kind == BLOCK_EXPERTS && block->experts.norms_branches;
}

void layer_end_declare(tensor_spec *slots, const model_spec *model, const block_spec *block) {
    tensor_extent hidden = block_hidden_extent(model), input = {model->layer_inputs.width, "width of a layer's input"};
    if (has_branches(block)) {
        slots[MLP_NORM] = block_declare_norm("shared_expert.norm_after", block->before, hidden);
        slots[EXPERTS_NORM] = block_declare_norm("experts.norm_after", block->before, hidden);
    }
    if (input.size) {
        slots[INPUT_DOWN] = (tensor_spec){
            .role = "layer_input.down", .use = TENSOR_LINEAR, .rows = input, .columns = hidden, .adaptable = true};
        slots[INPUT_UP] = (tensor_spec){
            .role = "layer_input.up", .use = TENSOR_LINEAR, .rows = hidden, .columns = input, .adaptable = true};
        slots[INPUT_NORM] = block_declare_norm("layer_input.norm", model->layer_inputs.norm, hidden);
    }
    slots[FACTOR] = (tensor_spec){
        .role = "layer.factor", .use = TENSOR_FLOATS, .rows = {1, "number of factors"}, .columns.size = 1};
}

/* The start of a join that adds the buffer `partial` to the residual. */
static join_op add_to_residual(const network *net, norm_params norm, const float *factor) {
    return (join_op){.out = net->buffers.residual,
                     .in = net->buffers.partial,
                     .width = net->model->spec.hidden_size,
                     .factor = factor,
                     .last_norm = norm,
                     .residual = net->buffers.residual};
}

static status add_result(const network *net, const block_spec *block, const weight *weights, const float *factor) {
    join_op op = add_to_residual(net, block_norm(block->after, &weights[SLOT_NORM_AFTER]), factor);
    TRY(block_sum_ranks(net, net->buffers.partial, op.width));
    if (has_branches(block)) {
        TRY(block_sum_ranks(net, net->buffers.branch, op.width));
        op.join = JOIN_ADD;
        op.norm = block_norm(block->before, &weights[MLP_NORM]);
        op.other = net->buffers.branch;
        op.other_stride = op.width;
        op.other_norm = block_norm(block->before, &weights[EXPERTS_NORM]);
    }
    return net->interface->join(net->device, &op);
}

/* `down` reads the residual without a norm. If it takes codes, those of the buffer `normed` are free for that. */
static status add_input(const network *net, int32_t layer, const weight *weights) {
    const model_spec *model = &net->model->spec;
    const layer_inputs_spec *spec = &model->layer_inputs;
    void *inner = net->buffers.inner.values;
    gemm_op down = {.out.values = inner,
                    .in = block_activation_for(net->buffers.normed, &weights[INPUT_DOWN]),
                    .epilogue = GEMM_ACTIVATED,
                    .function = spec->activation};
    down.in.values = net->buffers.residual;
    TRY(net->interface->quantize(net->device, &(quantize_op){down.in, model->hidden_size}));
    TRY(block_gemm(net, down, &weights[INPUT_DOWN]));

    size_t input_bytes = spec->width * dtype_size(backend_activation_type(net->interface->kind));
    join_op product = {.out = inner,
                       .in = inner,
                       .other = (const char *)net->buffers.layer_inputs + layer * input_bytes,
                       .width = spec->width,
                       .other_stride = model->layer_count * spec->width,
                       .join = JOIN_MULTIPLY};
    TRY(net->interface->join(net->device, &product));
    gemm_op up = {.out.values = net->buffers.partial, .epilogue = GEMM_STORE};
    TRY(block_project_inner(net, up, &weights[INPUT_UP]));

    join_op sum = add_to_residual(net, block_norm(spec->norm, &weights[INPUT_NORM]), weights[FACTOR].matrix.data);
    return net->interface->join(net->device, &sum);
}

status layer_end_run(const network *net, int32_t layer) {
    const block_spec *block = &net->model->spec.layers[layer].feed_forward;
    const weight *weights = net->weights.blocks[spec_block_index(layer) + 1].slots;
    if (!net->model->spec.layer_inputs.width) {
        return add_result(net, block, weights, weights[FACTOR].matrix.data);
    }
    TRY(add_result(net, block, weights, NULL));
    return add_input(net, layer, weights);
}
