#include "lib/lora/peft/tensors.h"

#include <inttypes.h>
#include <string.h>

#include "lib/base/map.h"
#include "lib/lora/peft.h"

#define PREFIX "base_model.model."

enum { QUOTED_BYTES = 200 };

typedef struct {
    map unclaimed; /* of tensors, by name */
    arena pool;
    const char *first_missing;
    const architecture *model;
    const name_prefixes *prefixes;
} finder;

const char *peft_tensor_name(const safetensor *tensor) {
    return tensor->name.ptr + strlen(PREFIX);
}

/* Empty for a name without the prefix. */
static str name_in_model(const safetensor *tensor) {
    return str_starts_with(tensor->name, STR(PREFIX))
               ? (str){peft_tensor_name(tensor), tensor->name.len - strlen(PREFIX)}
               : STR("");
}

const name_prefixes *peft_prefixes(const safetensors *file, const architecture *model) {
    const name_prefixes *prefixes = NULL;
    for (size_t i = 0; i < file->count && !prefixes; i++) {
        prefixes = tensor_name_prefixes(model, name_in_model(&file->tensors[i]));
    }
    return prefixes ? prefixes : family_prefixes(model->family);
}

bool peft_stores_head(const safetensors *file, const architecture *model) {
    module_name head = tensor_module_name(model, peft_prefixes(file, model), architecture_head(model));
    char *factor = str_format("%s.lora_A.weight", head.text);
    bool found = false;
    for (size_t i = 0; i < file->count; i++) {
        found |= str_is(name_in_model(&file->tensors[i]), factor);
    }
    free(factor);
    return found;
}

static const safetensor *take(finder *self, const module_name *module, const char *suffix) {
    return map_remove(&self->unclaimed, str_of(arena_format(&self->pool, PREFIX "%s.%s", module->text, suffix)));
}

static const safetensor *take_required(finder *self, const module_name *module, const char *suffix) {
    const safetensor *tensor = take(self, module, suffix);
    if (!tensor && !self->first_missing) {
        self->first_missing = arena_format(&self->pool, "%s.%s", module->text, suffix);
    }
    return tensor;
}

/* An extent without a name is the rank. */
static status expect_extent(const safetensor *tensor, int32_t dimension, tensor_extent wanted) {
    if (tensor->dimensions != 2 || tensor->shape[dimension] == wanted.size) {
        return STATUS_OK;
    }
    return status_fail(STATUS_INVALID, "%s has %" PRId64 " %s, but %s%s is %d", peft_tensor_name(tensor),
                       tensor->shape[dimension], dimension ? "columns" : "rows", wanted.name ? "the model's " : "",
                       wanted.name ? wanted.name : "its rank in " PEFT_CONFIG_FILE, wanted.size);
}

/* Accepts NULL: a tensor that is missing is reported last, since a stray one or a shape says more about the cause. */
static status expect_matrix(const safetensor *tensor, tensor_extent rows, tensor_extent columns) {
    if (!tensor) {
        return STATUS_OK;
    }
    TRY(tensor->readable ? expect_extent(tensor, 1, columns) : STATUS_OK);
    TRY(tensor->readable ? expect_extent(tensor, 0, rows) : STATUS_OK);
    return safetensor_expect(tensor, rows.size, columns.size);
}

static status find_module(module_tensors *out, finder *self, const packed_module *module) {
    const tensor_spec *base = &self->model->tensors[module->tensor];
    module_name name = tensor_module_name(self->model, self->prefixes, base);
    bool embeds = base->use == TENSOR_TABLE;
    tensor_extent rank = {module->rank, NULL}, outputs = tensor_outputs(base);
    if (base->module_rows > base->rows.size) {
        outputs = (tensor_extent){base->module_rows, "fused width"};
    }
    out->a = take_required(self, &name, embeds ? "lora_embedding_A" : "lora_A.weight");
    out->b = take_required(self, &name, embeds ? "lora_embedding_B" : "lora_B.weight");
    TRY(expect_matrix(out->a, rank, tensor_inputs(base)));
    TRY(expect_matrix(out->b, outputs, rank));
    if (module->gains.rows) {
        out->magnitudes = take(self, &name, "lora_magnitude_vector.weight");
        out->magnitudes = out->magnitudes ? out->magnitudes : take_required(self, &name, "lora_magnitude_vector");
    }
    return out->magnitudes ? safetensor_expect(out->magnitudes, outputs.size, 0) : STATUS_OK;
}

/* PEFT saves the first name for a module that is adapted, and the second on request or after a resize. */
static const safetensor *take_copy(peft_tensors *out, finder *self, const tensor_spec *base, bool bias) {
    module_name name = tensor_module_name(self->model, self->prefixes, base);
    const safetensor *copy = take(self, &name, bias ? "base_layer.bias" : "base_layer.weight");
    copy = copy ? copy : take(self, &name, bias ? "bias" : "weight");
    if (copy) {
        VEC_PUSH(&out->base_copies, (base_copy){copy, architecture_index(self->model, base), bias});
    }
    return copy;
}

static status find_base_copies(peft_tensors *out, finder *self, const tensor_spec *base) {
    TRY(expect_matrix(take_copy(out, self, base, false), base->rows, base->columns));
    const safetensor *bias = base->has_bias ? take_copy(out, self, base, true) : NULL;
    return bias ? safetensor_expect(bias, base->rows.size, 0) : STATUS_OK;
}

static status refuse_strays(const finder *self, const safetensors *file) {
    const architecture *model = self->model;
    const tensor_spec *example = model->tensors;
    while (!example->adaptable || !tensor_is_in_layer(example)) {
        example++;
    }
    for (size_t i = 0; i < file->count; i++) {
        str name = file->tensors[i].name;
        if (map_get(&self->unclaimed, name) && !tensor_name_is_foreign(model, name_in_model(&file->tensors[i]))) {
            return status_fail(STATUS_INVALID,
                               "the tensor %.*s is no part of the adapter that " PEFT_CONFIG_FILE
                               " describes for this %s model, whose %d layers have names such as " PREFIX "%s",
                               STR_ARG(str_excerpt(name, QUOTED_BYTES)), model->spec.model_type,
                               model->spec.layer_count, tensor_module_name(model, self->prefixes, example).text);
        }
    }
    return STATUS_OK;
}

static status find_all(peft_tensors *out, finder *self, packed_modules *modules, const safetensors *file) {
    for (size_t i = 0; i < file->count; i++) {
        str name = file->tensors[i].name;
        if (map_get(&self->unclaimed, name)) {
            return status_fail(STATUS_INVALID, "the tensor %.*s is there twice",
                               STR_ARG(str_excerpt(name, QUOTED_BYTES)));
        }
        map_put(&self->unclaimed, name, &file->tensors[i]);
    }
    module_tensors found = {0};
    VEC_EACH (module, modules) {
        /* A later part of a fused matrix has the tensors of the part before it. */
        TRY(self->model->tensors[module->tensor].first_row ? STATUS_OK : find_module(&found, self, module));
        if (found.a && found.b) {
            module->a.type = found.a->type;
            module->b.type = found.b->type;
        }
        VEC_PUSH(&out->modules, found);
    }
    TRY(find_base_copies(out, self, architecture_embedding(self->model)));
    TRY(find_base_copies(out, self, architecture_head(self->model)));
    TRY(refuse_strays(self, file));
    if (self->first_missing) {
        return status_fail(STATUS_INVALID,
                           PEFT_WEIGHTS_FILE " lacks the tensor %s, which " PEFT_CONFIG_FILE " calls for",
                           self->first_missing);
    }
    return modules->count ? STATUS_OK : status_fail(STATUS_INVALID, "target_modules selects no matrix of the model");
}

status peft_tensors_find(peft_tensors *out, packed_modules *modules, const safetensors *file,
                         const architecture *model) {
    finder self = {.model = model, .prefixes = peft_prefixes(file, model)};
    status error = find_all(out, &self, modules, file);
    map_free(&self.unclaimed);
    arena_free(&self.pool);
    return error;
}
