#include "lib/lora/layout.h"

#include <string.h>

#include "lib/base/mem.h"

_Static_assert((int)PACKED_MAX_RANK <= ADAPTER_MAX_RANK, "the backends must take every rank that can be packed");

enum { FLUSH_BYTES = 4 << 20, MODULES_PER_UNIT = ADAPTER_UNIT_BYTES / sizeof(adapter_module) };

/* A part of a packed tensor, and the padded matrix that it becomes. */
typedef struct {
    const packed_tensor *from;
    shard_span rows, columns;
    dtype type;
    bool transposed;
} cut;

typedef struct {
    cut a, b, gains;
} module_cuts;

static shard_span whole(int32_t count, int32_t multiple) {
    return (shard_span){{0, count}, ROUND_UP(count, multiple)};
}

static module_cuts cuts_of(const layout_source *source, const packed_module *module) {
    const tensor_spec *base = &source->model->tensors[module->tensor];
    bool embeds = base->use == TENSOR_TABLE;
    shard_span rows = shard_rows(source->part, base), columns = shard_columns(source->part, base);
    shard_span inputs = embeds ? rows : columns, outputs = embeds ? columns : rows;
    shard_span rank = whole(module->rank, ADAPTER_RANK_MULTIPLE);
    dtype type = backend_activation_type(source->kind);
    return (module_cuts){{&module->a, rank, inputs, type, embeds},
                         {&module->b, outputs, rank, type, false},
                         {&module->gains, module->gains.rows ? outputs : whole(0, 1), whole(1, 1), DTYPE_F32, false}};
}

static size_t cut_bytes(const cut *self) {
    return ROUND_UP((size_t)self->rows.room * self->columns.room * dtype_size(self->type), ADAPTER_UNIT_BYTES);
}

static range held_experts(const layout_source *source, const packed_module *module) {
    return shard_experts(source->part, source->model->tensors[module->tensor].experts);
}

static bool is_mine(const layout_source *source, const packed_module *module) {
    range held = held_experts(source, module);
    return shard_holds(source->part, &source->model->tensors[module->tensor]) && module->expert >= held.first &&
           module->expert < held.first + held.count;
}

/* The start of a resident adapter: its own table, and then one for each matrix of experts that it changes here. */
typedef VEC(adapter_module) tables;

/* Appends a table of modules that change nothing, and returns its unit. */
static uint32_t add_table(tables *self, size_t modules) {
    size_t first = self->count, room = ROUND_UP(modules, MODULES_PER_UNIT);
    VEC_RESERVE(self, room);
    memset(self->items + first, 0, room * sizeof *self->items);
    self->count += room;
    return (uint32_t)(first / MODULES_PER_UNIT);
}

static void add_tables(tables *self, const layout_source *source) {
    add_table(self, source->model->adaptable_count);
    VEC_EACH (module, source->modules) {
        const tensor_spec *base = &source->model->tensors[module->tensor];
        if (base->experts && is_mine(source, module) && !self->items[base->adapter_module].experts) {
            uint32_t unit = add_table(self, held_experts(source, module).count);
            self->items[base->adapter_module].experts = unit;
        }
    }
}

static adapter_module *entry_of(const tables *self, const layout_source *source, const packed_module *module) {
    adapter_module *entry = &self->items[source->model->tensors[module->tensor].adapter_module];
    size_t held_expert = module->expert - held_experts(source, module).first;
    return entry->experts ? &self->items[(size_t)entry->experts * MODULES_PER_UNIT + held_expert] : entry;
}

static uint32_t reserve(size_t *end, const cut *tensor) {
    uint32_t unit = (uint32_t)(*end / ADAPTER_UNIT_BYTES);
    *end += cut_bytes(tensor);
    return tensor->rows.room ? unit : 0;
}

/* Returns the resident adapter's bytes. The caller frees `out`. */
static size_t lay_out(tables *out, const layout_source *source) {
    add_tables(out, source);
    size_t end = out->count * sizeof *out->items;
    VEC_EACH (module, source->modules) {
        if (!is_mine(source, module)) {
            continue;
        }
        module_cuts cuts = cuts_of(source, module);
        adapter_module entry = {.rank = cuts.a.rows.room, .scale = module->scale};
        entry.a = module->shares_a ? entry_of(out, source, module - packed_part_distance(source->model, module))->a
                                   : reserve(&end, &cuts.a);
        entry.b = reserve(&end, &cuts.b);
        entry.gains = reserve(&end, &cuts.gains);
        *entry_of(out, source, module) = entry;
    }
    return end;
}

size_t layout_bytes(const layout_source *source) {
    tables unused = {0};
    size_t bytes = lay_out(&unused, source);
    VEC_FREE(&unused);
    return bytes;
}

status layout_units(int32_t *out, const architecture *model, shard_grid grid, backend_kind kind, const void *packed,
                    size_t packed_bytes) {
    packed_modules modules = {0};
    status error = packed_parse(&modules, model, packed, packed_bytes);
    size_t largest = 0;
    for (int32_t rank = 0; rank < grid.tp_size * grid.stages && !error; rank++) {
        shard part;
        error = shard_make(&part, model, grid, rank);
        size_t bytes = error ? 0 : layout_bytes(&(layout_source){packed, &modules, model, &part, kind});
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
    layout_sink *sink;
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

static status write_all(writer *self, const layout_source *source) {
    tables start = {0};
    lay_out(&start, source);
    VEC_APPEND(&self->pending, (const char *)start.items, start.count * sizeof *start.items);
    VEC_FREE(&start);
    VEC_EACH (module, source->modules) {
        if (is_mine(source, module)) {
            module_cuts cuts = cuts_of(source, module);
            TRY(module->shares_a ? STATUS_OK : write_cut(self, &cuts.a));
            TRY(write_cut(self, &cuts.b));
            TRY(write_cut(self, &cuts.gains));
        }
    }
    return flush(self);
}

status layout_write(const layout_source *source, layout_sink *sink, void *context) {
    writer self = {.packed = source->packed, .sink = sink, .context = context};
    status error = write_all(&self, source);
    VEC_FREE(&self.pending);
    return error;
}
