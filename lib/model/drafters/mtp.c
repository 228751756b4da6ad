/* The layer for multi-token prediction that ships in a checkpoint of DeepSeek, GLM or Qwen. It reads the target's state
 * after the final norm beside the embedding of the next token. For further drafts the same layer runs again, on its
 * own normed output. */
#include "lib/model/drafters/parts.h"

/* The residual holds the last state of `source`, which is the target or this drafter. */
static status enter(const network *net, const network *source) {
    TRY(drafter_norm_residual(net, head_norm(source)));
    TRY(drafter_join_token(net));
    return drafter_project(net, net->buffers.residual, net->buffers.inner.values, DRAFT_SLOT_PROJECTION);
}

static status follow(const drafter_runner *self, bool proposes) {
    TRY(enter(&self->follower, self->target));
    return drafter_follow_layers(&self->follower, NULL, proposes);
}

static status propose(const drafter_runner *self, int32_t index) {
    const network *net = &self->proposer;
    if (index == 0) {
        return drafter_finish_first(self);
    }
    TRY(enter(net, net));
    TRY(forward_blocks(net, BLOCK_INDEX_LAYERS, spec_block_count(&net->model->spec), NULL));
    return head_run(net, net->buffers.residual, 0);
}

const drafter_type mtp_drafter = {FOLLOWS_STATES, follow, propose};
