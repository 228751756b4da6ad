#include "lib/checkpoint/token_map.h"

#include <inttypes.h>
#include <stdlib.h>

/* `rows` has a zeroed entry for each token of the vocabulary, and gets the row that has that token, counted from 1. */
static status convert(int32_t *tokens, int32_t *rows, const void *entries, const safetensor *stored,
                      const model_spec *drafter, bool by_offset) {
    bool is_long = safetensor_is(stored, "I64");
    for (int32_t row = 0; row < drafter->drafter.head_tokens; row++) {
        int64_t entry = is_long ? ((const int64_t *)entries)[row] : ((const int32_t *)entries)[row];
        int32_t base = by_offset ? row : 0;
        if (entry < -base || entry >= drafter->vocab_size - base) {
            return status_fail(STATUS_INVALID,
                               "%s: entry %d of %s is %" PRId64 ", which leads outside the model's %d tokens%s",
                               stored->file->path, row, stored->name.ptr, entry, drafter->vocab_size,
                               by_offset ? "; an entry is the token less its own index" : "");
        }
        int32_t token = tokens[row] = (int32_t)entry + base;
        if (rows[token]) {
            return status_fail(STATUS_INVALID, "%s: entries %d and %d of %s both lead to token %d", stored->file->path,
                               rows[token] - 1, row, stored->name.ptr, token);
        }
        rows[token] = row + 1;
    }
    return STATUS_OK;
}

status token_map_read(int32_t *tokens, const safetensor *stored, const model_spec *drafter, bool by_offset) {
    TRY(safetensor_is(stored, "I32") ? STATUS_OK : safetensor_expect_type(stored, "I64"));
    TRY(safetensor_expect_shape(stored, drafter->drafter.head_tokens, 0));
    void *entries = mem_alloc((size_t)stored->bytes, 1);
    int32_t *rows = mem_alloc(drafter->vocab_size, sizeof *rows);
    status error = safetensors_read_bytes(stored->file, entries, (size_t)stored->bytes, stored->offset);
    error = error ? error : convert(tokens, rows, entries, stored, drafter, by_offset);
    free(rows);
    free(entries);
    return error;
}
