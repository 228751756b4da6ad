#include "lib/lora/layout.h"

#include <string.h>

#include "lib/base/mem.h"

_Static_assert((int)PACKED_MAX_RANK <= ADAPTER_MAX_RANK, "the backends must take every rank that can be packed");

enum {
    OUTER_MODULES = TENSOR_HEAD + 1,
    LAYER_MODULES = TENSOR_DOWN - TENSOR_Q + 1,
    FLUSH_BYTES = 4 << 20,
};

/* A window of a packed tensor, and the padded matrix that it becomes. */
typedef struct {
    const packed_tensor *from;
    shard_span rows, columns;
    dtype type;
    bool transposed;
} cut;

typedef struct {
    cut a, b, gains;
} module_cuts;

int32_t image_module_index(tensor_role role, int32_t layer) {
    return role_is_in_layers(role) ? OUTER_MODULES + layer * LAYER_MODULES + (int32_t)role - TENSOR_Q : (int32_t)role;
}

static shard_span whole(int32_t count, int32_t multiple) {
    return (shard_span){{0, count}, ROUND_UP(count, multiple)};
}

static module_cuts cuts_of(const image_source *source, const packed_module *module) {
    bool embeds = module->role == TENSOR_EMBEDDING;
    bool cuts_inputs = embeds || module->role == TENSOR_O || module->role == TENSOR_DOWN;
    shard_span mine = shard_span_of(source->part, module->role), rank = whole(module->rank, ADAPTER_RANK_MULTIPLE);
    shard_span inputs = cuts_inputs ? mine : whole(module->a.columns, 1);
    shard_span outputs = cuts_inputs ? whole(module->b.rows, 1) : mine;
    dtype type = backend_activation_type(source->kind);
    return (module_cuts){{&module->a, rank, inputs, type, embeds},
                         {&module->b, outputs, rank, type, false},
                         {&module->gains, module->gains.rows ? outputs : whole(0, 1), whole(1, 1), DTYPE_F32, false}};
}

static size_t cut_bytes(const cut *self) {
    return ROUND_UP((size_t)self->rows.room * self->columns.room * dtype_size(self->type), ADAPTER_UNIT_BYTES);
}

static bool is_mine(const shard *part, const packed_module *module) {
    int32_t layer = module->layer - part->layers.first;
    if (role_is_in_layers(module->role)) {
        return layer >= 0 && layer < part->layers.count;
    }
    return module->role == TENSOR_EMBEDDING ? part->embeds : part->samples;
}

static size_t table_bytes(const shard *part) {
    return ROUND_UP(image_module_index(TENSOR_Q, part->layers.count) * sizeof(adapter_module), ADAPTER_UNIT_BYTES);
}

static uint32_t reserve(size_t *end, const cut *tensor) {
    uint32_t unit = (uint32_t)(*end / ADAPTER_UNIT_BYTES);
    *end += cut_bytes(tensor);
    return tensor->rows.room ? unit : 0;
}

/* Returns the image's bytes. `table` is NULL to measure only. */
static size_t lay_out(adapter_module *table, const image_source *source) {
    size_t end = table_bytes(source->part);
    VEC_EACH (module, source->modules) {
        if (!is_mine(source->part, module)) {
            continue;
        }
        module_cuts cuts = cuts_of(source, module);
        adapter_module entry = {.rank = cuts.a.rows.room, .scale = module->scale};
        entry.a = reserve(&end, &cuts.a);
        entry.b = reserve(&end, &cuts.b);
        entry.gains = reserve(&end, &cuts.gains);
        if (table) {
            table[image_module_index(module->role, module->layer - source->part->layers.first)] = entry;
        }
    }
    return end;
}

size_t image_bytes(const image_source *source) {
    return lay_out(NULL, source);
}

status image_units(int32_t *out, const model_config *config, shard_grid grid, backend_kind kind, const void *packed,
                   size_t packed_bytes) {
    packed_modules modules = {0};
    status error = packed_parse(&modules, config, packed, packed_bytes);
    size_t largest = 0;
    for (int32_t rank = 0; rank < grid.stage_ranks * grid.stages && !error; rank++) {
        shard part;
        error = shard_make(&part, config, grid, rank);
        size_t bytes = error ? 0 : image_bytes(&(image_source){packed, &modules, &part, kind});
        largest = MAX_OF(largest, bytes);
    }
    VEC_FREE(&modules);
    *out = (int32_t)(largest / ADAPTER_UNIT_BYTES);
    return error;
}

/* Gathers tensors until they are worth a call to the sink. */
typedef struct {
    const char *packed;
    VEC(char) pending;
    size_t offset; /* of the pending bytes */
    image_sink *sink;
    void *context;
} writer;

static void *append_zeros(writer *self, size_t bytes) {
    VEC_RESERVE(&self->pending, bytes);
    self->pending.count += bytes;
    return memset(self->pending.items + self->pending.count - bytes, 0, bytes);
}

static status flush(writer *self) {
    size_t bytes = self->pending.count;
    self->pending.count = 0;
    self->offset += bytes;
    return bytes ? self->sink(self->context, self->offset - bytes, self->pending.items, bytes) : STATUS_OK;
}

static status write_cut(writer *self, const cut *tensor) {
    const packed_tensor *from = tensor->from;
    size_t to_size = dtype_size(tensor->type), from_size = dtype_size(from->type);
    size_t rows = tensor->rows.held.count, columns = tensor->columns.held.count;
    size_t first = (size_t)tensor->rows.held.first * from->columns + tensor->columns.held.first;
    char *to = append_zeros(self, cut_bytes(tensor));
    if (!tensor->transposed && (int32_t)columns == from->columns && from->columns == tensor->columns.room) {
        columns *= rows;
        rows = columns > 0;
    }
    char *line = tensor->transposed ? mem_alloc(columns, to_size) : NULL;
    for (size_t y = 0; y < rows; y++) {
        dtype_convert(line ? line : to + y * tensor->columns.room * to_size, tensor->type,
                      self->packed + from->offset + (first + y * from->columns) * from_size, from->type, columns);
        for (size_t x = 0; line && x < columns; x++) {
            memcpy(to + (x * tensor->rows.room + y) * to_size, line + x * to_size, to_size);
        }
    }
    free(line);
    return self->pending.count >= FLUSH_BYTES ? flush(self) : STATUS_OK;
}

static status write_all(writer *self, const image_source *source) {
    lay_out(append_zeros(self, table_bytes(source->part)), source);
    VEC_EACH (module, source->modules) {
        if (is_mine(source->part, module)) {
            module_cuts cuts = cuts_of(source, module);
            TRY(write_cut(self, &cuts.a));
            TRY(write_cut(self, &cuts.b));
            TRY(write_cut(self, &cuts.gains));
        }
    }
    return flush(self);
}

status image_write(const image_source *source, image_sink *sink, void *context) {
    writer self = {.packed = source->packed, .sink = sink, .context = context};
    status error = write_all(&self, source);
    VEC_FREE(&self.pending);
    return error;
}
