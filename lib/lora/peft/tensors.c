#include "lib/lora/peft/tensors.h"

#include <inttypes.h>
#include <string.h>

#include "lib/base/map.h"
#include "lib/lora/peft.h"

#define PREFIX "base_model.model."

enum { QUOTED_BYTES = 200 };

/* What sets the outputs and the inputs of each matrix. */
static const char *const size_names[ROLE_COUNT][2] = {
    [TENSOR_EMBEDDING] = {"hidden size", "vocabulary size"},
    [TENSOR_HEAD] = {"vocabulary size", "hidden size"},
    [TENSOR_Q] = {"query width", "hidden size"},
    [TENSOR_K] = {"key width", "hidden size"},
    [TENSOR_V] = {"value width", "hidden size"},
    [TENSOR_O] = {"hidden size", "query width"},
    [TENSOR_GATE] = {"MLP size", "hidden size"},
    [TENSOR_UP] = {"MLP size", "hidden size"},
    [TENSOR_DOWN] = {"hidden size", "MLP size"},
};

typedef struct {
    map unclaimed; /* of tensors, by name */
    arena pool;
    const char *first_missing;
    const model_config *config;
    module_naming naming;
} finder;

/* One dimension that a tensor must have. */
typedef struct {
    int32_t size;
    const char *name; /* NULL for the rank */
} extent;

const char *peft_tensor_name(const safetensor *tensor) {
    return tensor->name.ptr + strlen(PREFIX);
}

/* Empty for a name without the prefix. */
static str name_in_model(const safetensor *tensor) {
    return str_starts_with(tensor->name, STR(PREFIX))
               ? (str){peft_tensor_name(tensor), tensor->name.len - strlen(PREFIX)}
               : STR("");
}

module_naming peft_naming(const safetensors *file, const model_config *config) {
    module_naming naming = NAMING_PLAIN;
    for (size_t i = 0; i < file->count && naming == NAMING_PLAIN; i++) {
        naming = naming_of_tensor(config, name_in_model(&file->tensors[i]));
    }
    return naming;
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

static status expect_extent(const safetensor *tensor, int32_t dimension, extent wanted) {
    if (tensor->dimensions != 2 || tensor->shape[dimension] == wanted.size) {
        return STATUS_OK;
    }
    return status_fail(STATUS_INVALID, "%s has %" PRId64 " %s, but %s%s is %d", peft_tensor_name(tensor),
                       tensor->shape[dimension], dimension ? "columns" : "rows", wanted.name ? "the model's " : "",
                       wanted.name ? wanted.name : "its rank in " PEFT_CONFIG_FILE, wanted.size);
}

/* Accepts NULL: a tensor that is missing is reported last, since a stray one or a shape says more about the cause. */
static status expect_matrix(const safetensor *tensor, extent rows, extent columns) {
    if (!tensor) {
        return STATUS_OK;
    }
    TRY(tensor->readable ? expect_extent(tensor, 1, columns) : STATUS_OK);
    TRY(tensor->readable ? expect_extent(tensor, 0, rows) : STATUS_OK);
    return safetensor_expect(tensor, rows.size, columns.size);
}

static status find_module(module_tensors *out, finder *self, const packed_module *module) {
    module_name name = role_module_name(self->config, self->naming, module->role, module->layer);
    bool embeds = module->role == TENSOR_EMBEDDING;
    extent rank = {module->rank, NULL}, outputs = {module->b.rows, size_names[module->role][0]};
    int32_t stored_rows = role_place_of(self->config, module->role).stored_rows;
    if (role_is_in_layers(module->role) && stored_rows > outputs.size) {
        outputs = (extent){stored_rows, "fused width"};
    }
    out->a = take_required(self, &name, embeds ? "lora_embedding_A" : "lora_A.weight");
    out->b = take_required(self, &name, embeds ? "lora_embedding_B" : "lora_B.weight");
    TRY(expect_matrix(out->a, rank, (extent){module->a.columns, size_names[module->role][1]}));
    TRY(expect_matrix(out->b, outputs, rank));
    if (module->gains.rows) {
        out->magnitudes = take(self, &name, "lora_magnitude_vector.weight");
        out->magnitudes = out->magnitudes ? out->magnitudes : take_required(self, &name, "lora_magnitude_vector");
    }
    return out->magnitudes ? safetensor_expect(out->magnitudes, outputs.size, 0) : STATUS_OK;
}

/* PEFT saves the first name for a matrix that is adapted, and the second on request or after a resize. */
static status find_base_copy(peft_tensors *out, finder *self, tensor_role role, const model_config *config) {
    module_name name = role_module_name(config, self->naming, role, 0);
    const safetensor *copy = take(self, &name, "base_layer.weight");
    out->base_copies[role] = copy ? copy : take(self, &name, "weight");
    return expect_matrix(out->base_copies[role], (extent){config->vocab_size, "vocabulary size"},
                         (extent){config->hidden_size, "hidden size"});
}

static status refuse_strays(const finder *self, const safetensors *file, const model_config *config) {
    for (size_t i = 0; i < file->count; i++) {
        str name = file->tensors[i].name;
        if (map_get(&self->unclaimed, name) && !tensor_is_for_images(config, name_in_model(&file->tensors[i]))) {
            return status_fail(STATUS_INVALID,
                               "the tensor %.*s is no part of the adapter that " PEFT_CONFIG_FILE
                               " describes for this %s model, whose %d layers have names such as " PREFIX "%s",
                               STR_ARG(str_excerpt(name, QUOTED_BYTES)), config->family, config->layers,
                               role_module_name(config, self->naming, TENSOR_Q, 0).text);
        }
    }
    return STATUS_OK;
}

static status find_all(peft_tensors *out, finder *self, packed_modules *modules, const safetensors *file,
                       const model_config *config) {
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
        found.first_output = role_place_of(config, module->role).first_row;
        TRY(found.first_output ? STATUS_OK : find_module(&found, self, module));
        if (found.a && found.b) {
            module->a.type = found.a->type;
            module->b.type = found.b->type;
        }
        VEC_PUSH(&out->modules, found);
    }
    TRY(find_base_copy(out, self, TENSOR_EMBEDDING, config));
    TRY(find_base_copy(out, self, TENSOR_HEAD, config));
    TRY(refuse_strays(self, file, config));
    if (self->first_missing) {
        return status_fail(STATUS_INVALID,
                           PEFT_WEIGHTS_FILE " lacks the tensor %s, which " PEFT_CONFIG_FILE " calls for",
                           self->first_missing);
    }
    return modules->count ? STATUS_OK : status_fail(STATUS_INVALID, "target_modules selects no matrix of the model");
}

status peft_tensors_find(peft_tensors *out, packed_modules *modules, const safetensors *file,
                         const model_config *config) {
    finder self = {.config = config, .naming = peft_naming(file, config)};
    status error = find_all(out, &self, modules, file, config);
    map_free(&self.unclaimed);
    arena_free(&self.pool);
    return error;
}
