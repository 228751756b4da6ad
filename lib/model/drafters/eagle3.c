/* EAGLE-3. Its feature of a position is a projection of the target's residual at a few layers. Its first attention
 * reads that feature beside the embedding of the next token. Past the last position that the target has computed, its
 * own output stands in for the feature. */
#include "lib/model/drafters/parts.h"

static status norm_taps(const drafter_runner *self) {
    const network *net = &self->follower;
    const drafter_spec *spec = self->spec;
    int32_t all = spec->tap_count * spec->target_size,
            width = spec->tap_norm == TAP_NORM_EACH ? spec->target_size : all;
    for (int32_t part = 0; spec->tap_norm != TAP_NORM_NONE && part * width < all; part++) {
        void *columns = network_column(net, net->buffers.taps, part * width);
        copy_op op = {columns, columns, width, all, all, drafter_norm(net, DRAFT_SLOT_TAP_NORMS + part), false};
        TRY(net->interface->copy(net->device, &op));
    }
    return STATUS_OK;
}

/* With the feature in the residual, it makes the first attention's input. */
static status enter(gemm_op *input, const drafter_runner *self, const network *net) {
    const weight *reader = &net->weights.blocks[BLOCK_INDEX_LAYERS].slots[SLOT_FIRST_OWN];
    *input = (gemm_op){.in = block_activation_for(net->buffers.inner, reader)};
    TRY(drafter_join_token(net));
    TRY(net->interface->quantize(net->device, &(quantize_op){input->in, reader->matrix.columns}));
    return self->spec->norms_residual ? drafter_norm_residual(net, drafter_norm(net, DRAFT_SLOT_STATE_NORM))
                                      : STATUS_OK;
}

static status follow(const drafter_runner *self, bool proposes) {
    const network *net = &self->follower;
    gemm_op input;
    TRY(norm_taps(self));
    TRY(drafter_project(net, net->buffers.residual, net->buffers.taps, DRAFT_SLOT_PROJECTION));
    TRY(enter(&input, self, net));
    return drafter_follow_layers(net, &input, proposes);
}

static status propose(const drafter_runner *self, int32_t index) {
    const network *net = &self->proposer;
    if (index == 0) {
        return drafter_finish_first(self);
    }
    gemm_op input;
    TRY(self->spec->feeds_normed ? drafter_norm_residual(net, head_norm(net)) : STATUS_OK);
    TRY(enter(&input, self, net));
    TRY(forward_blocks(net, BLOCK_INDEX_LAYERS, spec_block_count(&net->model->spec), &input));
    return head_run(net, net->buffers.residual, 0);
}

const drafter_type eagle3_drafter = {FOLLOWS_STATES, follow, propose};
