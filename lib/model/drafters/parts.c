#include "lib/model/drafters/parts.h"

const weight *drafter_weight(const network *net, int32_t slot) {
    return &net->weights.blocks[BLOCK_INDEX_EMBEDDING].slots[slot];
}

norm_params drafter_norm(const network *net, int32_t slot) {
    return block_norm(net->model->spec.head.norm, drafter_weight(net, slot));
}

status drafter_project(const network *net, void *out, const void *in, int32_t slot) {
    gemm_op op = {.out.values = out, .in.values = (void *)in, .epilogue = GEMM_STORE};
    return block_gemm(net, op, drafter_weight(net, slot));
}

/* `in` has the hidden size of `net`, and no gaps between its rows. */
static status copy_rows(const network *net, void *out, int32_t stride, const void *in, norm_params norm, bool gathers) {
    int32_t width = net->model->spec.hidden_size;
    return net->interface->copy(net->device, &(copy_op){out, in, width, stride, width, norm, gathers});
}

status drafter_norm_residual(const network *net, norm_params norm) {
    return copy_rows(net, net->buffers.residual, net->model->spec.hidden_size, net->buffers.residual, norm, false);
}

status drafter_join_token(const network *net) {
    const buffers *in = &net->buffers;
    int32_t width = net->model->spec.hidden_size;
    void *second_half = network_column(net, in->inner.values, width);
    TRY(embedding_run(net, in->partial));
    TRY(copy_rows(net, in->inner.values, 2 * width, in->partial, drafter_norm(net, DRAFT_SLOT_EMBEDDING_NORM), false));
    return copy_rows(net, second_half, 2 * width, in->residual, drafter_norm(net, DRAFT_SLOT_STATE_NORM), false);
}

status drafter_gather(const drafter_runner *self) {
    const network *net = &self->proposer;
    return copy_rows(net, net->buffers.residual, net->model->spec.hidden_size, self->follower.buffers.residual,
                     (norm_params){0}, true);
}

status drafter_gather_target(const drafter_runner *self, void *out, int32_t stride) {
    return copy_rows(self->target, out, stride, self->target->buffers.residual, head_norm(self->target), true);
}

status drafter_follow_layers(const network *net, const gemm_op *own_input, bool proposes) {
    int32_t last = net->model->spec.layer_count - 1, mixer = spec_block_index(last);
    TRY(forward_blocks(net, BLOCK_INDEX_LAYERS, proposes ? mixer + 1 : mixer, own_input));
    return proposes ? STATUS_OK : forward_store(net, last, last == 0 ? own_input : NULL);
}

status drafter_finish_first(const drafter_runner *self) {
    const network *net = &self->proposer;
    int32_t end = spec_block_count(&net->model->spec);
    TRY(drafter_gather(self));
    TRY(forward_blocks(net, end - 1, end, NULL));
    return head_run(net, net->buffers.residual, 0);
}

status drafter_residual_head(const drafter_runner *self, const void *in, int32_t index) {
    const network *net = &self->proposer;
    const drafter_spec *spec = self->spec;
    for (int32_t block = index * spec->depth; block < (index + 1) * spec->depth; block++) {
        gemm_op branch = {.out.values = net->buffers.normed.values,
                          .in.values = (void *)in,
                          .epilogue = GEMM_ACTIVATED,
                          .function = ACTIVATION_SILU};
        TRY(block_gemm(net, branch, drafter_weight(net, DRAFT_SLOT_RESIDUAL_BLOCKS + block)));
        join_op sum = {.out = net->buffers.partial,
                       .in = in,
                       .other = branch.out.values,
                       .width = spec->width,
                       .other_stride = spec->width,
                       .join = JOIN_ADD};
        TRY(net->interface->join(net->device, &sum));
        in = sum.out;
    }
    return head_run(net, in, spec->shares_output ? 0 : index);
}
