#include "lib/checkpoint/schemes/row_scales.h"

#include <inttypes.h>
#include <math.h>

#include "lib/base/mem.h"

status row_scales_expect(const safetensor *scales, int64_t rows) {
    TRY(safetensor_expect_wide(scales));
    int64_t count = safetensor_rows(scales), columns = scales->dimensions < 2 ? 1 : scales->shape[1];
    if (scales->dimensions > 2 || columns != 1 || (count != 1 && count != rows)) {
        return status_fail(STATUS_UNSUPPORTED,
                           "%s: %s has %" PRId64 " x %" PRId64 " scales for %" PRId64 " rows, but " BY_TENSOR_OR_CHANNEL
                           ", not per block",
                           scales->file->path, scales->name.ptr, count, columns, rows);
    }
    return STATUS_OK;
}

status row_scales_read(float *to, const safetensor *scales, int32_t first_row, int32_t rows) {
    bool is_shared = safetensor_rows(scales) == 1;
    safetensor_slice slice = {is_shared ? 0 : first_row, is_shared ? MIN_OF(rows, 1) : rows, 0, 1};
    TRY(safetensor_read(scales, to, DTYPE_F32, 1, slice));
    for (int32_t row = 0; row < rows; row++) {
        to[row] = to[is_shared ? 0 : row];
        if (!isfinite(to[row])) {
            return status_fail(STATUS_INVALID, "%s: %s holds %g", scales->file->path, scales->name.ptr, to[row]);
        }
    }
    return STATUS_OK;
}
