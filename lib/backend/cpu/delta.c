#include "lib/backend/cpu/state.h"

status cpu_delta(backend *self, const delta_op *op) {
    (void)self, (void)op;
    return status_fail(STATUS_UNSUPPORTED, "delta_op is not built yet");
}
