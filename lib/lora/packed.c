#include "lib/lora/packed.h"

#include <math.h>
#include <sodium.h>
#include <string.h>

#include "lib/base/mem.h"

enum { MAGIC = 0x3241534C /* "LSA2" */, TENSOR_ALIGN_BYTES = 16 };

/* The string is a header, a record for each module, and then each module's a, b and gains. */
typedef struct {
    uint32_t magic, modules;
} header;

typedef struct {
    int32_t tensor, expert, rank;
    float scale;
    int32_t outputs, inputs;
    int32_t a_type, b_type, dora, shares_a;
} record;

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

static size_t lay_out(packed_modules *modules, const architecture *model) {
    size_t end = sizeof(header) + modules->count * sizeof(record);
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

status packed_create(packed_adapter *out, const architecture *model, packed_modules *modules, size_t max_bytes) {
    *out = (packed_adapter){.size = lay_out(modules, model), .modules = (int32_t)modules->count};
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
    *start = (header){MAGIC, (uint32_t)modules->count};
    record *next = (record *)(start + 1);
    VEC_EACH (in, modules) {
        *next++ = (record){in->tensor,    in->expert, in->rank,   in->scale,          in->b.rows,
                           in->a.columns, in->a.type, in->b.type, in->gains.rows > 0, in->shares_a};
        out->max_rank = MAX_OF(out->max_rank, in->rank);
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

status packed_parse(packed_modules *out, const architecture *model, const void *bytes, size_t size) {
    header start = {0};
    if (size >= sizeof start) {
        memcpy(&start, bytes, sizeof start);
    }
    bool ok =
        start.magic == MAGIC && size <= PACKED_MAX_BYTES && start.modules <= (size - sizeof start) / sizeof(record);
    out->count = 0;
    for (size_t i = 0; ok && i < start.modules; i++) {
        record in;
        memcpy(&in, (const char *)bytes + sizeof start + i * sizeof in, sizeof in);
        ok = add_record(out, model, &in);
    }
    return ok && lay_out(out, model) == size
               ? STATUS_OK
               : status_fail(STATUS_INVALID, "the packed adapter is damaged, or was made for another model");
}
