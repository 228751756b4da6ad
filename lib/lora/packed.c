#include "lib/lora/packed.h"

#include <math.h>
#include <sodium.h>
#include <string.h>

#include "lib/base/mem.h"

enum { MAGIC = 0x3241534C /* "LSA2" */, MAGIC_WITH_VOCABULARY = 0x3256534C /* "LSV2" */, TENSOR_ALIGN_BYTES = 16 };

/* The string is a header, a record for each module, and then each module's a, b and gains. With the second magic
 * number, a vocabulary_record and its rows come between the modules' records and their tensors. */
typedef struct {
    uint32_t magic, modules;
} header;

typedef struct {
    int32_t tensor, expert, rank;
    float scale;
    int32_t outputs, inputs;
    int32_t a_type, b_type, dora, shares_a;
} record;

typedef struct {
    int32_t size, shares_values;
    int32_t counts[END_COUNT], types[END_COUNT];
} vocabulary_record;

packed_rows packed_rows_make(const architecture *model, int32_t count, dtype type) {
    packed_tensor words = {.type = DTYPE_F32, .rows = count, .columns = 1};
    return (packed_rows){words, words, {.type = type, .rows = count, .columns = model->spec.hidden_size}};
}

packed_module packed_module_make(const architecture *model, int32_t tensor, int32_t rank, bool dora) {
    const tensor_spec *base = &model->tensors[tensor];
    int32_t outputs = tensor_outputs(base).size, inputs = tensor_inputs(base).size;
    return (packed_module){.tensor = tensor,
                           .rank = rank,
                           .a = {.type = DTYPE_F32, .rows = rank, .columns = inputs},
                           .b = {.type = DTYPE_F32, .rows = outputs, .columns = rank},
                           .gains = {.type = DTYPE_F32, .rows = dora ? outputs : 0, .columns = 1}};
}

size_t packed_part_distance(const architecture *model, const packed_module *module) {
    return (size_t)MAX_OF(model->tensors[module->tensor].experts, 1);
}

static size_t place(packed_tensor *tensor, size_t end) {
    tensor->offset = ROUND_UP(end, TENSOR_ALIGN_BYTES);
    return tensor->offset + (size_t)tensor->rows * tensor->columns * dtype_size(tensor->type);
}

static size_t records_end(size_t modules) {
    return sizeof(header) + modules * sizeof(record);
}

static size_t lay_out_rows(packed_vocabulary *vocabulary, size_t end) {
    packed_rows *embedding = &vocabulary->ends[END_EMBEDDING], *head = &vocabulary->ends[END_HEAD];
    end = place(&embedding->values, place(&embedding->biases, place(&embedding->tokens, end)));
    end = place(&head->biases, end);
    if (vocabulary->shares_values) {
        head->tokens = embedding->tokens;
        head->values = embedding->values;
        return end;
    }
    return place(&head->values, place(&head->tokens, end));
}

static size_t lay_out(packed_modules *modules, packed_vocabulary *vocabulary, const architecture *model) {
    size_t end = records_end(modules->count);
    end = vocabulary->size ? lay_out_rows(vocabulary, end + sizeof(vocabulary_record)) : end;
    VEC_EACH (module, modules) {
        if (module->shares_a) {
            module->a = (module - packed_part_distance(model, module))->a;
        } else {
            end = place(&module->a, end);
        }
        end = place(&module->gains, place(&module->b, end));
    }
    return end;
}

status packed_create(packed_adapter *out, const architecture *model, packed_modules *modules,
                     packed_vocabulary *vocabulary, size_t max_bytes) {
    *out = (packed_adapter){.size = lay_out(modules, vocabulary, model),
                            .modules = (int32_t)modules->count,
                            .vocab_size = vocabulary->size ? vocabulary->size : model->spec.vocab_size};
    size_t limit = max_bytes ? MIN_OF(max_bytes, PACKED_MAX_BYTES) : PACKED_MAX_BYTES;
    if (out->size > limit) {
        return status_fail(STATUS_LIMIT, "its tensors take %zu MiB, and the limit is %zu MiB%s",
                           DIVIDE_UP(out->size, MIB), limit / MIB,
                           limit < PACKED_MAX_BYTES ? "; raise lora.memory_mb" : "");
    }
    out->bytes = calloc(out->size, 1);
    if (!out->bytes) {
        return status_fail(STATUS_LIMIT, "too little memory to hold its %zu MiB", DIVIDE_UP(out->size, MIB));
    }
    header *start = out->bytes;
    *start = (header){vocabulary->size ? MAGIC_WITH_VOCABULARY : MAGIC, (uint32_t)modules->count};
    record *next = (record *)(start + 1);
    VEC_EACH (in, modules) {
        *next++ = (record){in->tensor,    in->expert, in->rank,   in->scale,          in->b.rows,
                           in->a.columns, in->a.type, in->b.type, in->gains.rows > 0, in->shares_a};
        out->max_rank = MAX_OF(out->max_rank, in->rank);
    }
    if (vocabulary->size) {
        const packed_tensor *embedding = &vocabulary->ends[END_EMBEDDING].values,
                            *head = &vocabulary->ends[END_HEAD].values;
        *(vocabulary_record *)next = (vocabulary_record){
            vocabulary->size, vocabulary->shares_values, {embedding->rows, head->rows}, {embedding->type, head->type}};
    }
    return STATUS_OK;
}

void packed_hash(uint8_t out[PACKED_HASH_BYTES], const void *bytes, size_t size) {
    crypto_generichash(out, PACKED_HASH_BYTES, bytes, size, NULL, 0);
}

static bool is_stored_type(int32_t type) {
    return type == DTYPE_F32 || type == DTYPE_BF16 || type == DTYPE_F16;
}

static bool names_next_matrix(const packed_modules *earlier, const architecture *model, const record *in) {
    const packed_module *last = earlier->count ? &earlier->items[earlier->count - 1] : NULL;
    if (in->tensor < 0 || in->tensor >= model->tensor_count || in->expert < 0 ||
        (last && (in->tensor == last->tensor ? in->expert <= last->expert : in->tensor < last->tensor))) {
        return false;
    }
    const tensor_spec *base = &model->tensors[in->tensor];
    return base->adaptable && in->expert < MAX_OF(base->experts, 1);
}

static bool follows_its_part(const packed_modules *earlier, const architecture *model, const packed_module *module) {
    size_t distance = packed_part_distance(model, module);
    if (!model->tensors[module->tensor].first_row || distance > earlier->count) {
        return false;
    }
    const packed_module *before = &earlier->items[earlier->count - distance];
    return before->tensor == module->tensor - 1 && before->expert == module->expert && before->rank == module->rank;
}

static bool add_record(packed_modules *out, const architecture *model, const record *in) {
    if (!names_next_matrix(out, model, in) || in->rank < 1 || in->rank > PACKED_MAX_RANK || !isfinite(in->scale) ||
        !is_stored_type(in->a_type) || !is_stored_type(in->b_type)) {
        return false;
    }
    packed_module module = packed_module_make(model, in->tensor, in->rank, in->dora);
    module.expert = in->expert;
    module.scale = in->scale;
    module.shares_a = in->shares_a;
    module.a.type = (dtype)in->a_type;
    module.b.type = (dtype)in->b_type;
    if (module.shares_a && !follows_its_part(out, model, &module)) {
        return false;
    }
    VEC_PUSH(out, module);
    return module.b.rows == in->outputs && module.a.columns == in->inputs;
}

/* With no offsets yet. False if the record is damaged. */
static bool read_vocabulary(packed_vocabulary *out, const architecture *model, const void *bytes, size_t modules) {
    vocabulary_record in;
    memcpy(&in, (const char *)bytes + records_end(modules), sizeof in);
    *out = (packed_vocabulary){.size = in.size, .shares_values = in.shares_values};
    for (model_end end = 0; end < END_COUNT; end++) {
        if (in.counts[end] < 0 || in.counts[end] > in.size || !is_stored_type(in.types[end])) {
            return false;
        }
        out->ends[end] = packed_rows_make(model, in.counts[end], (dtype)in.types[end]);
    }
    return in.size > 0 && (!in.shares_values || in.counts[END_EMBEDDING] == in.counts[END_HEAD]);
}

/* Kernels write a logit at each of these tokens. */
static bool tokens_rise(const packed_vocabulary *vocabulary, const void *bytes) {
    bool ok = true;
    for (model_end end = 0; end < END_COUNT; end++) {
        const packed_tensor *tokens = &vocabulary->ends[end].tokens;
        for (int32_t i = 0, last = -1, token; i < tokens->rows; i++, last = token) {
            memcpy(&token, (const char *)bytes + tokens->offset + i * sizeof token, sizeof token);
            ok &= token > last && token < vocabulary->size;
        }
    }
    return ok;
}

packed_vocabulary packed_vocabulary_of(const architecture *model, const void *bytes) {
    header start;
    memcpy(&start, bytes, sizeof start);
    packed_vocabulary vocabulary = {0};
    if (start.magic == MAGIC_WITH_VOCABULARY && read_vocabulary(&vocabulary, model, bytes, start.modules)) {
        lay_out_rows(&vocabulary, records_end(start.modules) + sizeof(vocabulary_record));
    }
    return vocabulary;
}

status packed_parse(packed_modules *out, const architecture *model, const void *bytes, size_t size) {
    header start = {0};
    if (size >= sizeof start) {
        memcpy(&start, bytes, sizeof start);
    }
    bool has_vocabulary = start.magic == MAGIC_WITH_VOCABULARY;
    bool ok = (start.magic == MAGIC || has_vocabulary) && size <= PACKED_MAX_BYTES &&
              records_end(start.modules) + (has_vocabulary ? sizeof(vocabulary_record) : 0) <= size;
    packed_vocabulary vocabulary = {0};
    ok = ok && (!has_vocabulary || read_vocabulary(&vocabulary, model, bytes, start.modules));
    out->count = 0;
    for (size_t i = 0; ok && i < start.modules; i++) {
        record in;
        memcpy(&in, (const char *)bytes + sizeof start + i * sizeof in, sizeof in);
        ok = add_record(out, model, &in);
    }
    return ok && lay_out(out, &vocabulary, model) == size && tokens_rise(&vocabulary, bytes)
               ? STATUS_OK
               : status_fail(STATUS_INVALID, "the packed adapter is damaged, or was made for another model");
}
