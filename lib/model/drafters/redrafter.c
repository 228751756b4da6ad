/* ReDrafter, as a chain. A small RNN sums up the tokens since the target's last state, and one head reads both. From
 * pass to pass the residual holds the RNN's state, and the first half of each row of `inner` the target's. */
#include "lib/model/drafters/parts.h"

static status add_token(const drafter_runner *self) {
    const network *net = &self->proposer;
    const buffers *in = &net->buffers;
    int32_t width = net->model->spec.hidden_size;
    join_op sum = {.out = in->residual,
                   .in = in->residual,
                   .other = in->partial,
                   .width = width,
                   .other_stride = width,
                   .join = JOIN_ADD};
    TRY(embedding_run(net, in->partial));
    if (self->spec->has_rnn) {
        TRY(drafter_project(net, in->normed.values, in->residual, DRAFT_SLOT_RNN_STATE));
        TRY(drafter_project(net, in->wide, in->partial, DRAFT_SLOT_RNN_INPUT));
        sum.in = in->normed.values;
        sum.other = in->wide;
        sum.join = JOIN_ADD_SILU;
    }
    return net->interface->join(net->device, &sum);
}

static status propose(const drafter_runner *self, int32_t index) {
    const network *net = &self->proposer;
    int32_t width = net->model->spec.hidden_size;
    void *state = net->buffers.residual, *both = net->buffers.inner.values;
    if (index == 0) {
        copy_op zeros = {.out = state, .width = width, .out_stride = width};
        TRY(drafter_gather_target(self, both, 2 * width));
        TRY(net->interface->copy(net->device, &zeros));
    }
    copy_op second_half = {.out = network_column(net, both, width),
                           .in = state,
                           .width = width,
                           .out_stride = 2 * width,
                           .in_stride = width};
    TRY(add_token(self));
    TRY(net->interface->copy(net->device, &second_half));
    if (self->spec->width == 2 * width) {
        return drafter_residual_head(self, both, 0);
    }
    TRY(drafter_project(net, net->buffers.partial, both, DRAFT_SLOT_PROJECTION));
    return drafter_residual_head(self, net->buffers.partial, 0);
}

const drafter_type redrafter_drafter = {FOLLOWS_NOTHING, NULL, propose};
