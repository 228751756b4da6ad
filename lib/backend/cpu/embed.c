/* The embedding, on the calling thread, since it is little work beside a layer. */
#include <stdlib.h>
#include <string.h>

#include "lib/backend/cpu/lora.h"
#include "lib/backend/cpu/state.h"

static int compare_tokens(const void *one, const void *other) {
    return *(const int32_t *)one - *(const int32_t *)other;
}

static void embed_row(const backend *self, const embed_op *op, const lora_module *module, const lora_own_rows *own,
                      int32_t row, int32_t token) {
    const matrix *table = &op->table;
    size_t columns = table->columns;
    float *out = (float *)op->out + row * columns;
    if (token < op->first_token || token - op->first_token >= table->rows) {
        memset(out, 0, columns * sizeof *out);
        return;
    }
    format_info_of(table->format)->to_float(out, table, token - op->first_token, 0, table->columns);
    if (module->rank) {
        const float *shrunk = module->a + (size_t)(token - op->first_token) * module->rank;
        lora_expand(self->kernels, module,
                    &(lora_expansion){.sums = out, .shrunk = shrunk, .input_count = 1, .rows = table->columns});
    }
    int32_t held = token - op->first_token;
    const int32_t *found = own->count ? bsearch(&held, own->tokens, own->count, sizeof held, compare_tokens) : NULL;
    if (found) {
        memcpy(out, own->values + (found - own->tokens) * columns, columns * sizeof *out);
    }
    for (size_t i = 0; op->scale && i < columns; i++) {
        out[i] *= op->scale;
    }
}

static void add_position(const embed_op *op, int32_t row, int32_t position) {
    size_t columns = op->table.columns;
    float *out = (float *)op->out + row * columns;
    const float *learned = (const float *)op->position_table + position * columns;
    for (size_t i = 0; i < columns; i++) {
        out[i] += learned[i];
    }
}

status cpu_embed(backend *self, const embed_op *op) {
    const batch *step = self->step;
    for (int32_t i = 0; step && i < step->sequence_count; i++) {
        const batch_sequence *sequence = &step->sequences[i];
        lora_module module = lora_find(&op->adapters, sequence->adapter, 0, 0);
        lora_own_rows own = lora_find_own_rows(&op->adapters, sequence);
        for (int32_t row = sequence->first_row; row < sequence->first_row + sequence->rows; row++) {
            int32_t token = step->tokens[row];
            embed_row(self, op, &module, &own, row,
                      token == BATCH_LAST_SAMPLE ? op->last_tokens[sequence->slot] : token);
            if (op->position_table) {
                add_position(op, row, sequence->position + row - sequence->first_row);
            }
        }
    }
    return STATUS_OK;
}
