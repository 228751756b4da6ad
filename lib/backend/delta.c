/* What each backend needs for a gated DeltaNet layer. */
#include "lib/backend/backend.h"
#include "lib/backend/delta_work.h"
#include "lib/base/mem.h"

/* On the CPU, each value head has S, the inputs of its query, key and value in the last taps - 1 rows, and those of
 * each tentative row with its two gates. */
int32_t backend_delta_pieces(backend_kind kind, const delta_layout *heads) {
    if (kind == BACKEND_CUDA) {
        return heads->value_heads * delta_head_pieces(heads->tentative_rows);
    }
    size_t channels = 2 * heads->key_dim + heads->value_dim;
    size_t inputs = (heads->taps - 1) * channels + heads->tentative_rows * (channels + 2);
    size_t input_pieces = DIVIDE_UP(inputs * sizeof(float), delta_piece_bytes(heads));
    return heads->value_heads * (heads->value_dim / DELTA_PIECE_LINES + (int32_t)input_pieces);
}

size_t backend_delta_scratch_bytes(backend_kind kind, const delta_layout *heads, int32_t max_rows) {
    return kind == BACKEND_CUDA ? delta_scratch_layout_of(heads, max_rows).bytes : 0;
}

status backend_check_delta(backend_kind kind, const delta_layout *heads) {
    if (kind == BACKEND_CUDA &&
        (heads->key_dim != DELTA_HEAD_DIM || heads->value_dim != DELTA_HEAD_DIM || heads->taps != DELTA_TAPS)) {
        return status_fail(STATUS_UNSUPPORTED,
                           "linear attention with keys of %d, values of %d and a convolution of %d taps is not "
                           "supported: the CUDA backend takes keys and values of %d, and %d taps",
                           heads->key_dim, heads->value_dim, heads->taps, DELTA_HEAD_DIM, DELTA_TAPS);
    }
    if (heads->key_dim % DELTA_PIECE_LINES || heads->value_dim % DELTA_PIECE_LINES) {
        return status_fail(STATUS_UNSUPPORTED,
                           "linear attention with keys of %d and values of %d is not supported: the CPU backend takes "
                           "multiples of %d",
                           heads->key_dim, heads->value_dim, DELTA_PIECE_LINES);
    }
    return STATUS_OK;
}
