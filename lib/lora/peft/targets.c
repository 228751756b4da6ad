#include "lib/lora/peft/targets.h"

#include <math.h>
#include <strings.h>

#include "lib/lora/peft/pattern.h"

typedef struct {
    const peft_options *options;
    const architecture *model;
    const name_prefixes *prefixes;
    int32_t max_rank;
    name_matcher *expressions;
} selector;

/* A lone value counts as a list of one. */
static json as_list(const json *value) {
    return value->type == JSON_ARRAY ? *value : (json){.type = JSON_ARRAY, .items = value, .count = 1};
}

static bool lists_whole(const json *names, str name) {
    JSON_EACH (item, names) {
        if (str_equal(name, item->text)) {
            return true;
        }
    }
    return false;
}

static bool has_ending(str name, str ending) {
    return name.len > ending.len && name.ptr[name.len - ending.len - 1] == '.' && str_ends_with(name, ending);
}

static bool lists_ending(const json *names, str name) {
    JSON_EACH (item, names) {
        if (has_ending(name, item->text)) {
            return true;
        }
    }
    return false;
}

static bool is_default_target(const model_family *family, str name) {
    static const char *const usual[] = {"q_proj", "v_proj", NULL};
    bool found = false;
    for (const char *const *ending = family->lora_targets ? family->lora_targets : usual; *ending; ending++) {
        found |= has_ending(name, str_of(*ending));
    }
    return found;
}

/* As Python's re.fullmatch. Flags such as (?i) stay in force inside the group. */
static status matches_whole(bool *out, selector *self, const json *expression, const char *name) {
    return status_context(name_matcher_test(out, self->expressions, "(?:", expression->text, ")\\z", name), "%.*s",
                          STR_ARG(expression->key));
}

static status is_excluded(bool *out, selector *self, const char *name) {
    const json *excluded = self->options->excluded;
    if (json_is(excluded, JSON_STRING)) {
        return matches_whole(out, self, excluded, name);
    }
    *out = excluded && (lists_whole(excluded, str_of(name)) || lists_ending(excluded, str_of(name)));
    return STATUS_OK;
}

static status is_in_chosen_layer(bool *out, selector *self, const tensor_spec *tensor, const char *name) {
    const peft_options *options = self->options;
    *out = false;
    json layers = as_list(options->layers);
    JSON_EACH (index, &layers) {
        *out |= tensor_is_in_layer(tensor) && index->integer == spec_layer_of(tensor->block);
    }
    if (!*out || !options->layer_names) {
        return STATUS_OK;
    }
    *out = false;
    json names = as_list(options->layer_names);
    for (size_t i = 0; i < names.count && !*out; i++) {
        TRY(status_context(
            name_matcher_test(out, self->expressions, ".*?\\.", names.items[i].text, "\\.(\\d+)\\.", name),
            "layers_pattern"));
    }
    return STATUS_OK;
}

static status is_target(bool *out, selector *self, const tensor_spec *tensor) {
    const json *targets = self->options->targets;
    module_name name = tensor_module_name(self->model, self->prefixes, tensor);
    bool excluded = false;
    TRY(is_excluded(&excluded, self, name.text));
    if (excluded) {
        *out = false;
        return STATUS_OK;
    }
    if (json_is(targets, JSON_STRING)) {
        *out = tensor_is_in_layer(tensor);
        return strcasecmp(targets->text.ptr, "all-linear") == 0 ? STATUS_OK
                                                                : matches_whole(out, self, targets, name.text);
    }
    /* A module that is named in full ignores the choice of layers. */
    if (targets && lists_whole(targets, str_of(name.text))) {
        *out = true;
        return STATUS_OK;
    }
    *out =
        targets ? lists_ending(targets, str_of(name.text)) : is_default_target(self->model->family, str_of(name.text));
    return *out && self->options->layers ? is_in_chosen_layer(out, self, tensor, name.text) : STATUS_OK;
}

/* With a tie, adapting the embedding or the head adapts both. */
static status is_adapted(bool *out, selector *self, const tensor_spec *tensor) {
    TRY(is_target(out, self, tensor));
    const tensor_spec *embedding = architecture_embedding(self->model), *head = architecture_head(self->model);
    bool tied = self->options->ties_head && (tensor == embedding || tensor == head);
    return !*out && tied ? is_target(out, self, tensor == head ? embedding : head) : STATUS_OK;
}

/* The first entry that matches replaces `*value`. A repeated key keeps its first place and its last value. */
static status look_up(double *value, selector *self, const json *pattern, const char *name) {
    bool matches = false;
    for (size_t i = 0; pattern && i < pattern->count && !matches; i++) {
        str key = pattern->items[i].key;
        TRY(status_context(name_matcher_test(&matches, self->expressions, "(.*\\.)?(", key, ")$", name), "%.*s",
                           STR_ARG(pattern->key)));
        *value = matches ? json_number(json_member(pattern, key)) : *value;
    }
    return STATUS_OK;
}

static status add_module(packed_modules *out, selector *self, const tensor_spec *tensor) {
    const peft_options *options = self->options;
    module_name name = tensor_module_name(self->model, self->prefixes, tensor);
    if (!tensor->adaptable) {
        return status_fail(STATUS_UNSUPPORTED, "target_modules selects %s, on which an adapter is not supported",
                           name.text);
    }
    double rank = options->rank, alpha = options->alpha;
    TRY(look_up(&rank, self, options->rank_pattern, name.text));
    TRY(look_up(&alpha, self, options->alpha_pattern, name.text));
    if (rank > self->max_rank) {
        return status_fail(STATUS_LIMIT, "the rank of %s is %.0f, but lora.max_rank is %d", name.text, rank,
                           self->max_rank);
    }
    packed_module module =
        packed_module_make(self->model, architecture_index(self->model, tensor), (int32_t)rank, options->dora);
    module.scale = (float)(alpha / (options->rslora ? sqrt(rank) : rank));
    VEC_PUSH(out, module);
    return STATUS_OK;
}

static status select_modules(packed_modules *out, selector *self) {
    TENSORS_EACH (tensor, self->model) {
        bool adapted = false;
        TRY(tensor->use == TENSOR_NORM ? STATUS_OK : is_adapted(&adapted, self, tensor));
        TRY(adapted ? add_module(out, self, tensor) : STATUS_OK);
    }
    return STATUS_OK;
}

/* Whether target_modules has this last part of a name, or as a regular expression matches it alone. */
static status names_module(bool *out, selector *self, const char *module) {
    const json *targets = self->options->targets;
    if (json_is(targets, JSON_STRING)) {
        return matches_whole(out, self, targets, module);
    }
    *out = false;
    for (size_t i = 0; targets && i < targets->count; i++) {
        *out |= str_is(targets->items[i].text, module) || has_ending(targets->items[i].text, str_of(module));
    }
    return STATUS_OK;
}

/* PEFT ties only if target_modules has one of these two names, so not for GPT-2's `wte`. But when it does tie, it saves
 * the embedding's name in place of the head's, and then only the head's factors in the file show the tie. */
status peft_settle_tie(peft_options *options, const architecture *model, bool stores_head) {
    static const char *const names[] = {"embed_tokens", "lm_head"};
    bool is_asked = options->ties_head && model->spec.head.tied;
    selector self = {.options = options, .expressions = name_matcher_create()};
    status error = STATUS_OK;
    options->ties_head = is_asked && stores_head;
    for (size_t i = 0; i < COUNT_OF(names) && is_asked && !options->ties_head && !error; i++) {
        error = names_module(&options->ties_head, &self, names[i]);
    }
    name_matcher_free(self.expressions);
    return error;
}

status peft_targets(packed_modules *out, const peft_options *options, const architecture *model,
                    const name_prefixes *prefixes, int32_t max_rank) {
    selector self = {options, model, prefixes, MIN_OF(max_rank, PACKED_MAX_RANK), name_matcher_create()};
    status error = select_modules(out, &self);
    name_matcher_free(self.expressions);
    return error;
}
