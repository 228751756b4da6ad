#include "lib/model/blocks/block.h"

static const block_type *const types[] = {
    [BLOCK_ATTENTION] = &attention_block, [BLOCK_LATENT] = &latent_block,
    [BLOCK_DELTA] = &delta_block,         [BLOCK_MLP] = &mlp_block,
    [BLOCK_EXPERTS] = &experts_block,
};

const block_type *block_type_of(const block_spec *spec) {
    return types[spec->kind];
}

tensor_spec block_declare_norm(const char *role, norm_spec norm, tensor_extent size) {
    if (norm.kind == NORM_NONE) {
        return (tensor_spec){0};
    }
    return (tensor_spec){
        .role = role, .use = TENSOR_NORM, .rows = size, .columns.size = 1, .has_bias = norm.kind == NORM_LAYER};
}

tensor_spec block_declare_gates(const char *role, const model_spec *model, tensor_extent outputs, tensor_cut cut) {
    cut.multiple = BLOCK_GATES_MULTIPLE;
    return (tensor_spec){.role = role,
                         .use = TENSOR_GATES,
                         .rows = outputs,
                         .columns = block_hidden_extent(model),
                         .cut = cut,
                         .adaptable = true};
}

tensor_extent block_hidden_extent(const model_spec *model) {
    return (tensor_extent){model->hidden_size, "hidden size"};
}

norm_params block_norm(norm_spec norm, const weight *gains) {
    return (norm_params){norm.kind, norm.epsilon, gains->matrix.data, gains->bias};
}

activation block_activation_for(activation buffer, const weight *reader) {
    return reader->matrix.format == FORMAT_FP8_ROWS ? buffer : (activation){.values = buffer.values};
}

gemm_op block_gemm_op(const network *net, gemm_op op, const weight *by) {
    op.weight = by->matrix;
    op.bias = by->bias;
    op.adapters = by->adapters;
    op.result_scratch = net->buffers.wide;
    op.weight_scratch = net->buffers.weight_scratch;
    op.block_scratch = by->matrix.format == FORMAT_FP8_BLOCKS ? net->buffers.block_scratch : NULL;
    return op;
}

status block_gemm(const network *net, gemm_op op, const weight *by) {
    op = block_gemm_op(net, op, by);
    return net->interface->gemm(net->device, &op);
}

status block_project_inner(const network *net, gemm_op op, const weight *by) {
    op.in = block_activation_for(net->buffers.inner, by);
    TRY(net->interface->quantize(net->device, &(quantize_op){op.in, by->matrix.columns}));
    return block_gemm(net, op, by);
}

status block_sum_ranks(const network *net, void *rows, int32_t width) {
    return net->part.tp_size > 1 ? net->interface->reduce(net->device, &(reduce_op){.partial = rows, .width = width})
                                 : STATUS_OK;
}
