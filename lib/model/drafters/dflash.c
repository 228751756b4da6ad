/* DFlash. Past positions never pass its layers: each layer makes their keys and values from one projection of the
 * target's taps. A block of the newest token and mask tokens then passes all layers once, and gives every draft. The
 * block's own keys and values lie past the sequence's end, where the next step's overwrite them. */
#include "lib/model/drafters/parts.h"

static status follow(const drafter_runner *self, bool proposes) {
    (void)proposes;
    const network *net = &self->follower;
    gemm_op context = {.in.values = net->buffers.residual,
                       .norm = drafter_norm(net, DRAFT_SLOT_STATE_NORM),
                       .normed = net->buffers.normed};
    TRY(drafter_project(net, net->buffers.residual, net->buffers.taps, DRAFT_SLOT_PROJECTION));
    for (int32_t layer = 0; layer < net->model->spec.layer_count; layer++) {
        TRY(forward_store(net, layer, &context));
    }
    return STATUS_OK;
}

static status propose(const drafter_runner *self, int32_t index) {
    const network *net = &self->proposer;
    range layers = drafter_block_layers(self, index);
    int32_t end = layers.first + layers.count;
    TRY(index == 0 ? embedding_run(net, net->buffers.residual) : STATUS_OK);
    TRY(forward_blocks(net, spec_block_index(layers.first), spec_block_index(end), NULL));
    return end == net->model->spec.layer_count ? head_run(net, net->buffers.residual, 0) : STATUS_OK;
}

const drafter_type dflash_drafter = {FOLLOWS_STATES, follow, propose};
