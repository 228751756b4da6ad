#include "lib/lora/peft/tensors.h"

#include <inttypes.h>
#include <stdio.h>

#include "lib/lora/peft.h"
#include "lib/lora/peft/stacked.h"

enum { QUOTED_BYTES = 200 };

typedef struct {
    peft_names *names;
    const architecture *model;
    int32_t added_tokens;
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

/* Modules that come from the same tensors are neighbours, unless other tensors lie between a fused module's parts. */
static void take_all(finder *self, peft_selection *selection) {
    for (size_t i = 0; i < selection->modules.count; i++) {
        module_source *source = &selection->sources.items[i];
        const packed_module *module = &selection->modules.items[i];
        int32_t distance = self->model->tensors[module->tensor].part_distance;
        if (module->shares_a || (source->form == FACTORS_STACKED && module->expert)) {
            *source = source[-1];
        } else if (distance > 1) {
            size_t previous = i - 1; /* the parts have one name, so all are selected or none */
            while (selection->modules.items[previous].tensor != module->tensor - distance) {
                previous--;
            }
            *source = selection->sources.items[previous];
        } else {
            take_tensors(self, source, module);
        }
    }
}

static status check_shapes(const module_source *source, packed_module *module, const tensor_spec *base,
                           tensor_extent vocabulary, bool transposes_stacks) {
    tensor_extent rank = {module->rank, NULL}, inputs = tensor_inputs(base), outputs = tensor_outputs(base);
    if (base->cut.rule == CUT_VOCABULARY) {
        *(base->use == TENSOR_TABLE ? &inputs : &outputs) = vocabulary;
    } else if (base->module_rows > base->rows.size && source->form != FACTORS_OF_ONE_EXPERT) {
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

/* Claims the module's weight or bias under each of the wrappers, and gives the first that is there. */
static const safetensor *take_wrapped(finder *self, const module_name *module, const char *const *wrappers,
                                      const char *parameter) {
    const safetensor *first = NULL;
    for (; *wrappers; wrappers++) {
        char suffix[64];
        snprintf(suffix, sizeof suffix, "%s%s", *wrappers, parameter);
        const safetensor *found = peft_names_claim(self->names, module, suffix);
        first = first ? first : found;
    }
    return first;
}

static void take_end(end_tensors *out, finder *self, const peft_options *options, model_end end) {
    static const char *const WHOLE[] = {"", "modules_to_save.", "base_layer.", "token_adapter.base_layer.", NULL};
    static const char *const UNTRAINED[] = {"original_module.", NULL};
    const tensor_spec *base = model_end_tensor(self->model, end);
    module_name name = tensor_module_name(self->model, self->names->prefixes, base);
    bool is_head = end == END_HEAD;
    out->matrix = take_wrapped(self, &name, WHOLE, "weight");
    out->bias = base->has_bias ? take_wrapped(self, &name, WHOLE, "bias") : NULL;
    if (options->saves[end]) {
        out->untrained = take_wrapped(self, &name, UNTRAINED, "weight");
        take_wrapped(self, &name, UNTRAINED, "bias");
    }
    if (options->saves[end] && !out->matrix && !(is_head && options->ties_saved)) {
        take_required(self, &name, "weight");
    }
    const char *delta = options->only_tokens ? "trainable_tokens_delta" : "token_adapter.trainable_tokens_delta";
    const json *ids = options->trained_tokens[end];
    if (ids && (!ids->count || (is_head && options->ties_tokens))) {
        peft_names_claim(self->names, &name, delta);
    } else if (ids) {
        out->trained = take_required(self, &name, delta);
    }
}

/* A whole matrix shows it. With trained tokens PEFT may save none, and then only the head's factors do, or the ids. */
static int64_t find_vocab_size(const peft_tensors *found, const peft_selection *selection, const peft_options *options,
                               const architecture *model) {
    int64_t size = model->spec.vocab_size;
    for (model_end end = 0; end < END_COUNT; end++) {
        if (found->ends[end].matrix) {
            return safetensor_rows(found->ends[end].matrix);
        }
        for (size_t i = 0; options->trained_tokens[end] && i < options->trained_tokens[end]->count; i++) {
            size = MAX_OF(size, options->trained_tokens[end]->items[i].integer + 1);
        }
    }
    for (size_t i = 0; options->token_indices && i < selection->modules.count; i++) {
        const safetensor *b = selection->sources.items[i].b;
        if (b && &model->tensors[selection->modules.items[i].tensor] == architecture_head(model)) {
            return safetensor_rows(b);
        }
    }
    return size;
}

static tensor_extent vocabulary_extent(const architecture *model, int32_t size) {
    return (tensor_extent){size, size == model->spec.vocab_size ? "vocabulary size" : "resized vocabulary"};
}

static status check_end(const end_tensors *found, const json *tokens, tensor_extent rows, tensor_extent columns) {
    TRY(expect_matrix(found->matrix, rows, columns));
    TRY(expect_matrix(found->untrained, rows, columns));
    TRY(found->bias ? safetensor_expect(found->bias, rows.size, 0) : STATUS_OK);
    for (size_t i = 0; tokens && i < tokens->count; i++) {
        if (tokens->items[i].integer >= rows.size) {
            return status_fail(STATUS_INVALID,
                               PEFT_CONFIG_FILE " has the trained token %" PRId64 ", but the vocabulary ends at %d",
                               tokens->items[i].integer, rows.size - 1);
        }
    }
    return tokens ? expect_matrix(found->trained, (tensor_extent){(int32_t)tokens->count, "number of trained tokens"},
                                  columns)
                  : STATUS_OK;
}

static status find_ends(peft_tensors *out, finder *self, const peft_selection *selection, const peft_options *options) {
    const tensor_spec *table = architecture_embedding(self->model);
    for (model_end end = 0; end < END_COUNT; end++) {
        take_end(&out->ends[end], self, options, end);
    }
    int64_t size = find_vocab_size(out, selection, options, self->model);
    if (size > (int64_t)table->rows.size + self->added_tokens) {
        return status_fail(STATUS_LIMIT,
                           "its vocabulary has %" PRId64 " tokens, which is %" PRId64
                           " more than the model's, but lora.max_added_tokens is %d",
                           size, size - table->rows.size, self->added_tokens);
    }
    out->vocab_size = (int32_t)MAX_OF(size, 1);
    for (model_end end = 0; end < END_COUNT; end++) {
        TRY(check_end(&out->ends[end], options->trained_tokens[end], vocabulary_extent(self->model, out->vocab_size),
                      table->columns));
    }
    return STATUS_OK;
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
    TRY(find_ends(out, self, selection, options));
    for (size_t i = 0; i < selection->modules.count; i++) {
        packed_module *module = &selection->modules.items[i];
        TRY(check_shapes(&selection->sources.items[i], module, &self->model->tensors[module->tensor],
                         vocabulary_extent(self->model, out->vocab_size), out->transposes_stacks));
    }
    TRY(refuse_strays(self));
    if (self->first_missing) {
        return status_fail(STATUS_INVALID,
                           PEFT_WEIGHTS_FILE " lacks the tensor %s, which " PEFT_CONFIG_FILE " calls for",
                           self->first_missing);
    }
    bool trains = selection->modules.count;
    for (model_end end = 0; end < END_COUNT; end++) {
        trains |= options->saves[end] || options->trained_tokens[end];
    }
    return trains ? STATUS_OK
                  : status_fail(STATUS_INVALID, "%s selects no matrix of the model",
                                options->parameters ? "target_parameters" : "target_modules");
}

status peft_tensors_find(peft_tensors *out, peft_selection *selection, peft_names *names, const peft_options *options,
                         const architecture *model, int32_t added_tokens) {
    finder self = {.names = names, .model = model, .added_tokens = added_tokens};
    status error = find_all(out, &self, selection, options);
    free(self.first_missing);
    return error;
}
