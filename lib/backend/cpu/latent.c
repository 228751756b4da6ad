#include "lib/backend/cpu/state.h"

status cpu_latent(backend *self, const latent_op *op) {
    (void)self, (void)op;
    return status_fail(STATUS_UNSUPPORTED, "latent_op is not built yet");
}
