#include "lib/backend/cuda/runtime/state.h"

status operation_latent(backend *self, const latent_op *op) {
    (void)self, (void)op;
    return status_fail(STATUS_UNSUPPORTED, "latent_op is not built yet");
}

attention_room latent_room_for(const backend_limits *limits, int32_t multiprocessors) {
    return (attention_room){.wave_items = {multiprocessors, multiprocessors, multiprocessors, multiprocessors},
                            .item_floats = limits->latent.heads * (limits->latent.latent_dim + DECODE_PARTIAL_EXTRA),
                            .item_arrivals = limits->latent.heads};
}
