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

/* The rank's part of an adapter's own rows at one end of the model. They follow the modules' tensors: a unit for the
 * adapter_own_rows, and then the tokens, the biases and the values. */
typedef struct {
    bool is_held;
    bool shares_values; /* they are the embedding's, which the rank has too */
    int32_t first_token;
    cut tokens, biases, values;
    adapter_own_rows entry;
} own_cuts;

typedef struct {
    packed_vocabulary packed;
    own_cuts ends[END_COUNT];
} vocabulary_cuts;

/* How many of the rows are of earlier tokens. */
static int32_t rows_before(const layout_source *source, const packed_rows *rows, int32_t token) {
    const int32_t *tokens = (const int32_t *)((const char *)source->packed + rows->tokens.offset);
    int32_t count = 0;
    while (count < rows->tokens.rows && tokens[count] < token) {
        count++;
    }
    return count;
}

static void lay_out_own_rows(vocabulary_cuts *all, model_end which, tables *start, size_t *end,
                             const layout_source *source) {
    const tensor_spec *base = model_end_tensor(source->model, which);
    if (!all->packed.size || !shard_holds(source->part, base)) {
        return;
    }
    const packed_rows *from = &all->packed.ends[which];
    const own_cuts *embedding = &all->ends[END_EMBEDDING];
    int32_t room = shard_rows(source->part, base).room, first_token = source->part->tp_rank * room;
    int32_t first = rows_before(source, from, first_token);
    int32_t count = rows_before(source, from, first_token + room) - first;
    shard_span rows = {{first, count}, count};
    own_cuts *own = &all->ends[which];
    *own = (own_cuts){
        .is_held = true,
        .shares_values = which == END_HEAD && all->packed.shares_values && embedding->is_held,
        .first_token = first_token,
        .tokens = {&from->tokens, rows, whole(1, 1), DTYPE_F32, false},
        .biases = {&from->biases, rows, whole(1, 1), DTYPE_F32, false},
        .values = {&from->values, rows, whole(from->values.columns, 1), backend_activation_type(source->kind), false},
        .entry = {.count = count, .end = MAX_OF(all->packed.size - first_token, 0)}};
    start->items[base->adapter_module].own_rows = (uint32_t)(*end / ADAPTER_UNIT_BYTES);
    *end += ADAPTER_UNIT_BYTES;
    own->entry.tokens = reserve(end, &own->tokens);
    own->entry.biases = reserve(end, &own->biases);
    own->entry.values = own->shares_values ? embedding->entry.values : reserve(end, &own->values);
}

/* Returns the resident adapter's bytes. The caller frees `out`. */
static size_t lay_out(tables *out, vocabulary_cuts *vocabulary, const layout_source *source) {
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
    *vocabulary = (vocabulary_cuts){.packed = packed_vocabulary_of(source->model, source->packed)};
    for (model_end which = 0; which < END_COUNT; which++) {
        lay_out_own_rows(vocabulary, which, out, &end, source);
    }
    return end;
}

size_t layout_bytes(const layout_source *source) {
    tables unused = {0};
    size_t bytes = lay_out(&unused, &(vocabulary_cuts){0}, source);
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

/* A whole matrix may take gigabytes, so its values go in runs of rows, each of which ends with a unit. */
static status write_own_rows(writer *self, const own_cuts *own) {
    memcpy(append_zeros(self, ADAPTER_UNIT_BYTES), &own->entry, sizeof own->entry);
    const int32_t *from = (const int32_t *)(self->packed + own->tokens.from->offset) + own->tokens.rows.held.first;
    int32_t *tokens = append_zeros(self, cut_bytes(&own->tokens));
    for (int32_t i = 0; i < own->entry.count; i++) {
        tokens[i] = from[i] - own->first_token;
    }
    TRY(write_cut(self, &own->biases));
    for (int32_t done = 0; !own->shares_values && done < own->entry.count; done += ADAPTER_UNIT_BYTES) {
        cut run = own->values;
        int32_t rows = MIN_OF(own->entry.count - done, ADAPTER_UNIT_BYTES);
        run.rows = (shard_span){{run.rows.held.first + done, rows}, rows};
        TRY(write_cut(self, &run));
    }
    return STATUS_OK;
}

static status write_all(writer *self, const layout_source *source) {
    tables start = {0};
    vocabulary_cuts vocabulary;
    lay_out(&start, &vocabulary, source);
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
    for (model_end which = 0; which < END_COUNT; which++) {
        TRY(vocabulary.ends[which].is_held ? write_own_rows(self, &vocabulary.ends[which]) : STATUS_OK);
    }
    return flush(self);
}

status layout_write(const layout_source *source, layout_sink *sink, void *context) {
    writer self = {.packed = source->packed, .sink = sink, .context = context};
    status error = write_all(&self, source);
    VEC_FREE(&self.pending);
    return error;
}
