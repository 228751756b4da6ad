/* A small model of any family, with the target's tokenizer. It reads nothing of the target but its tokens, so it can be
 * left out of steps and catch up later, unless it has recurrent layers. */
#include "lib/model/drafters/parts.h"

static status follow(const drafter_runner *self, bool proposes) {
    (void)proposes;
    return forward_layers(&self->follower);
}

static status propose(const drafter_runner *self, int32_t index) {
    const network *net = &self->proposer;
    TRY(index == 0 ? drafter_gather(self) : forward_layers(net));
    return head_run(net, net->buffers.residual, 0);
}

const drafter_type small_model_drafter = {FOLLOWS_TOKENS, follow, propose};
