/* Medusa, as a chain. Each head guesses one draft from the target's last state, and sees none of the tokens between. */
#include "lib/model/drafters/parts.h"

static status propose(const drafter_runner *self, int32_t index) {
    void *state = self->proposer.buffers.residual;
    TRY(index == 0 ? drafter_gather_target(self, state, self->spec->target_size) : STATUS_OK);
    return drafter_residual_head(self, state, index);
}

const drafter_type medusa_drafter = {FOLLOWS_NOTHING, NULL, propose};
