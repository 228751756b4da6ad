#include "lib/backend/backend.h"
#include "lib/base/mem.h"

int32_t backend_delta_pieces(backend_kind kind, const delta_layout *heads) {
    (void)kind;
    size_t history = (size_t)(heads->taps - 1) * (2 * heads->key_dim + heads->value_dim) * sizeof(float);
    return heads->value_heads *
           (heads->value_dim / DELTA_PIECE_LINES + (int32_t)DIVIDE_UP(history, delta_piece_bytes(heads)));
}

size_t backend_delta_scratch_bytes(backend_kind kind, const delta_layout *heads, int32_t max_rows,
                                   int32_t max_sequences) {
    (void)kind, (void)heads, (void)max_rows, (void)max_sequences;
    return 0;
}

status backend_check_delta(backend_kind kind, const delta_layout *heads) {
    (void)kind, (void)heads;
    return STATUS_OK;
}
