#include "lib/lora/peft/tensors.h"

#include <inttypes.h>

#include "lib/lora/peft.h"
#include "lib/lora/peft/stacked.h"

enum { QUOTED_BYTES = 200 };

typedef struct {
    peft_names *names;
    const architecture *model;
    char *first_missing;
} finder;

static const safetensor *take_required(finder *self, const module_name *module, const char *suffix) {
    const safetensor *tensor = peft_names_claim(self->names, module, suffix);
    if (!tensor && !self->first_missing) {
        self->first_missing = str_format("%s.%s", module->text, suffix);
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

static void take_tensors(finder *self, module_source *source, const packed_module *module) {
    const module_name *name = &source->name;
    bool embeds = self->model->tensors[module->tensor].use == TENSOR_TABLE;
    source->a = take_required(self, name, embeds ? "lora_embedding_A" : "lora_A.weight");
    source->b = take_required(self, name, embeds ? "lora_embedding_B" : "lora_B.weight");
    if (module->gains.rows) {
        const safetensor *found = peft_names_claim(self->names, name, "lora_magnitude_vector.weight");
        source->magnitudes = found ? found : take_required(self, name, "lora_magnitude_vector");
    }
}

/* Modules that come from the same tensors are neighbours. */
static void take_all(finder *self, peft_selection *selection) {
    for (size_t i = 0; i < selection->modules.count; i++) {
        module_source *source = &selection->sources.items[i];
        const packed_module *module = &selection->modules.items[i];
        if (module->shares_a || (source->form == FACTORS_STACKED && module->expert)) {
            *source = source[-1];
        } else {
            take_tensors(self, source, module);
        }
    }
}

static status check_shapes(const module_source *source, packed_module *module, const tensor_spec *base,
                           bool transposes_stacks) {
    tensor_extent rank = {module->rank, NULL}, inputs = tensor_inputs(base), outputs = tensor_outputs(base);
    if (base->module_rows > base->rows.size && source->form != FACTORS_OF_ONE_EXPERT) {
        outputs = (tensor_extent){base->module_rows, "fused width"};
    }
    if (source->form == FACTORS_STACKED) {
        rank = (tensor_extent){module->rank * base->experts, "number of experts times the rank in " PEFT_CONFIG_FILE};
    }
    bool transposed = source->form == FACTORS_STACKED && transposes_stacks;
    TRY(expect_matrix(source->a, rank, transposed ? outputs : inputs));
    TRY(expect_matrix(source->b, transposed ? inputs : outputs, rank));
    if (source->a && source->b) {
        module->a.type = (transposed ? source->b : source->a)->type;
        module->b.type = (transposed ? source->a : source->b)->type;
    }
    return source->magnitudes ? safetensor_expect(source->magnitudes, outputs.size, 0) : STATUS_OK;
}

/* PEFT saves the first name for a module that is adapted, and the second on request or after a resize. */
static const safetensor *take_copy(peft_tensors *out, finder *self, const tensor_spec *base, bool bias) {
    module_name name = tensor_module_name(self->model, self->names->prefixes, base);
    const safetensor *copy = peft_names_claim(self->names, &name, bias ? "base_layer.bias" : "base_layer.weight");
    copy = copy ? copy : peft_names_claim(self->names, &name, bias ? "bias" : "weight");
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

static status refuse_strays(const finder *self) {
    const architecture *model = self->model;
    const safetensor *stray = peft_names_stray(self->names, model);
    if (!stray) {
        return STATUS_OK;
    }
    const tensor_spec *example = model->tensors;
    while (!example->adaptable || !tensor_is_in_layer(example)) {
        example++;
    }
    return status_fail(STATUS_INVALID,
                       "the tensor %.*s is no part of the adapter that " PEFT_CONFIG_FILE
                       " describes for this %s model, whose %d layers have names such as " PEFT_PREFIX "%s",
                       STR_ARG(str_excerpt(stray->name, QUOTED_BYTES)), model->spec.model_type, model->spec.layer_count,
                       tensor_module_name(model, self->names->prefixes, example).text);
}

static status find_all(peft_tensors *out, finder *self, peft_selection *selection, const peft_options *options) {
    take_all(self, selection);
    /* Where the file lacks tensors, that says more than that those which it has could be either way round. */
    status unsure = stacks_are_transposed(&out->transposes_stacks, selection, options, self->model);
    if (unsure && !self->first_missing) {
        return unsure;
    }
    status_free(unsure);
    for (size_t i = 0; i < selection->modules.count; i++) {
        packed_module *module = &selection->modules.items[i];
        TRY(check_shapes(&selection->sources.items[i], module, &self->model->tensors[module->tensor],
                         out->transposes_stacks));
    }
    TRY(find_base_copies(out, self, architecture_embedding(self->model)));
    TRY(find_base_copies(out, self, architecture_head(self->model)));
    TRY(refuse_strays(self));
    if (self->first_missing) {
        return status_fail(STATUS_INVALID,
                           PEFT_WEIGHTS_FILE " lacks the tensor %s, which " PEFT_CONFIG_FILE " calls for",
                           self->first_missing);
    }
    return selection->modules.count ? STATUS_OK
                                    : status_fail(STATUS_INVALID, "%s selects no matrix of the model",
                                                  options->parameters ? "target_parameters" : "target_modules");
}

status peft_tensors_find(peft_tensors *out, peft_selection *selection, peft_names *names, const peft_options *options,
                         const architecture *model) {
    finder self = {.names = names, .model = model};
    status error = find_all(out, &self, selection, options);
    free(self.first_missing);
    return error;
}
