#include "lib/backend/cuda/runtime/state.h"

status operation_join(backend *self, const join_op *op) {
    (void)self, (void)op;
    return status_fail(STATUS_UNSUPPORTED, "join_op is not built yet");
}
