#include "lib/lora/peft/targets.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "lib/lora/peft/pattern.h"

typedef struct {
    const peft_options *options;
    const architecture *model;
    peft_names *names;
    int32_t max_rank;
    name_matcher *expressions;
    /* The names in those options that are lists. With a module for each expert, both these and the model's run to
     * thousands. */
    map targets, excluded, parameters;
    peft_selection *out;
} selector;

/* A matrix that the options may select, under one of its names. */
typedef struct {
    const tensor_spec *tensor;
    int32_t expert;
    module_source source;
    module_name parameter; /* the name that target_parameters selected, or empty */
} candidate;

/* A lone value counts as a list of one. */
static json as_list(const json *value) {
    return value->type == JSON_ARRAY ? *value : (json){.type = JSON_ARRAY, .items = value, .count = 1};
}

static map set_of(const json *names) {
    map set = {0};
    for (size_t i = 0; json_is(names, JSON_ARRAY) && i < names->count; i++) {
        map_put(&set, names->items[i].text, (void *)names);
    }
    return set;
}

static bool has_ending(str name, str ending) {
    return name.len > ending.len && name.ptr[name.len - ending.len - 1] == '.' && str_ends_with(name, ending);
}

/* Whether the set has the name, or what follows one of its dots. */
static bool lists(const map *set, const char *name) {
    bool found = map_get(set, str_of(name));
    for (const char *dot = strchr(name, '.'); dot && !found; dot = strchr(dot + 1, '.')) {
        found = map_get(set, str_of(dot + 1));
    }
    return found;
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
    *out = lists(&self->excluded, name);
    return STATUS_OK;
}

/* Without layers_pattern, PEFT before 0.20 takes the last number in a name for the layer's, even if it is an expert's.
 */
static status is_in_chosen_layer(bool *out, selector *self, const candidate *choice) {
    const peft_options *options = self->options;
    const char *name = choice->source.name.text;
    bool may_count_experts = choice->source.form == FACTORS_OF_ONE_EXPERT && !options->layer_names;
    *out = false;
    json layers = as_list(options->layers);
    JSON_EACH (index, &layers) {
        *out |= tensor_is_in_layer(choice->tensor) && index->integer == spec_layer_of(choice->tensor->block);
        *out |= may_count_experts && index->integer == choice->expert;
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

/* By target_modules. */
static status is_target(bool *out, selector *self, const candidate *choice) {
    const json *targets = self->options->targets;
    const char *name = choice->source.name.text;
    bool excluded = false;
    TRY(is_excluded(&excluded, self, name));
    if (excluded) {
        *out = false;
        return STATUS_OK;
    }
    if (json_is(targets, JSON_STRING)) {
        *out = tensor_is_multiplied(choice->tensor) && choice->tensor != architecture_head(self->model);
        return strcasecmp(targets->text.ptr, "all-linear") == 0 ? STATUS_OK : matches_whole(out, self, targets, name);
    }
    /* A module that is named in full ignores the choice of layers. */
    if (map_get(&self->targets, str_of(name))) {
        *out = true;
        return STATUS_OK;
    }
    *out = targets || self->options->parameters ? lists(&self->targets, name)
                                                : is_default_target(self->model->family, str_of(name));
    return *out && self->options->layers ? is_in_chosen_layer(out, self, choice) : STATUS_OK;
}

/* By target_parameters, which heeds neither exclude_modules nor the choice of layers. */
static bool selects_parameter(const selector *self, candidate *choice, bool is_bare) {
    module_name name = choice->source.name;
    size_t length = strlen(name.text);
    snprintf(name.text + length, sizeof name.text - length, "%s", is_bare ? "" : ".weight");
    if (!lists(&self->parameters, name.text)) {
        return false;
    }
    choice->parameter = name;
    return true;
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

static status check_support(const selector *self, const candidate *choice, const char *name) {
    const tensor_spec *tensor = choice->tensor;
    bool is_parameter = *choice->parameter.text;
    /* PEFT takes a parameter for [outputs, inputs], and changes it only for the module that it wraps. */
    bool is_plain = tensor_is_in_layer(tensor) && !self->model->family->transposes_layers;
    if (!tensor->adaptable || (is_parameter && !is_plain)) {
        return status_fail(STATUS_UNSUPPORTED, "%s selects %s, on which an adapter is not supported",
                           is_parameter ? "target_parameters" : "target_modules", name);
    }
    bool has_early_bias = tensor->has_bias && (tensor->experts || tensor->use == TENSOR_ROUTER);
    if (self->options->dora && (is_parameter || has_early_bias)) {
        return status_fail(STATUS_UNSUPPORTED, "use_dora is true, but DoRA is not supported on %s", name);
    }
    return STATUS_OK;
}

/* Stacked factors give a module for each expert. */
static status add_modules(selector *self, const candidate *choice) {
    const peft_options *options = self->options;
    const tensor_spec *tensor = choice->tensor;
    factors_form form = choice->source.form;
    const char *name = *choice->parameter.text ? choice->parameter.text : choice->source.name.text;
    TRY(check_support(self, choice, name));
    double rank = options->rank, alpha = options->alpha;
    TRY(look_up(&rank, self, options->rank_pattern, name));
    TRY(look_up(&alpha, self, options->alpha_pattern, name));
    if (rank > self->max_rank) {
        return status_fail(STATUS_LIMIT, "the rank of %s is %.0f, but lora.max_rank is %d", name, rank, self->max_rank);
    }
    packed_module module =
        packed_module_make(self->model, architecture_index(self->model, tensor), (int32_t)rank, options->dora);
    module.scale = (float)(alpha / (options->rslora ? sqrt(rank) : rank));
    module.shares_a = tensor->part_distance == 1 && form != FACTORS_OF_ONE_EXPERT;
    for (int32_t i = 0; i < (form == FACTORS_STACKED ? tensor->experts : 1); i++) {
        module.expert = choice->expert + i;
        VEC_PUSH(&self->out->modules, module);
        VEC_PUSH(&self->out->sources, choice->source);
    }
    return STATUS_OK;
}

static candidate as_in_memory(const selector *self, const tensor_spec *tensor) {
    return (candidate){tensor, .source.name = tensor_module_name(self->model, self->names->prefixes, tensor)};
}

/* With a tie, adapting the embedding or the head adapts both. One that is saved whole gets no LoRA. */
static status select_module(selector *self, const tensor_spec *tensor) {
    candidate choice = as_in_memory(self, tensor);
    const tensor_spec *embedding = architecture_embedding(self->model), *head = architecture_head(self->model);
    if ((tensor == embedding && self->options->saves[END_EMBEDDING]) ||
        (tensor == head && self->options->saves[END_HEAD])) {
        return STATUS_OK;
    }
    bool adapted = false;
    TRY(is_target(&adapted, self, &choice));
    if (!adapted && self->options->ties_head && (tensor == embedding || tensor == head)) {
        candidate other = as_in_memory(self, tensor == head ? embedding : head);
        TRY(is_target(&adapted, self, &other));
    }
    return adapted || selects_parameter(self, &choice, false) ? add_modules(self, &choice) : STATUS_OK;
}

/* Gives `choice` the name under which the file has factors for it, if there is one. Checkpoints have kept the names
 * that modules had in transformers 4. */
static bool find_in_file(selector *self, candidate *choice) {
    stored_name name;
    for (int32_t form = 0;
         tensor_stored_name(&name, self->model, self->names->prefixes, choice->tensor, form, choice->expert); form++) {
        if ((name.of_one_expert || !choice->tensor->experts) && peft_names_has_factor(self->names, &name.module)) {
            choice->source.name = name.module;
            return true;
        }
    }
    return false;
}

static status select_router(selector *self, const tensor_spec *tensor) {
    candidate choice = as_in_memory(self, tensor);
    bool is_in_file = find_in_file(self, &choice), adapted = selects_parameter(self, &choice, false);
    TRY(is_in_file && !adapted ? is_target(&adapted, self, &choice) : STATUS_OK);
    return adapted ? add_modules(self, &choice) : STATUS_OK;
}

/* The factors are named after the module that has the parameter. */
static bool selects_stack(const selector *self, candidate *out, const tensor_spec *tensor) {
    stored_name name;
    for (int32_t form = 0; tensor_stored_name(&name, self->model, self->names->prefixes, tensor, form, 0); form++) {
        *out = (candidate){tensor, .source = {name.module, FACTORS_STACKED}};
        if (!name.of_one_expert && selects_parameter(self, out, name.is_parameter)) {
            out->source.name = out->parameter;
            *strrchr(out->source.name.text, '.') = '\0';
            return true;
        }
    }
    return false;
}

/* PEFT wraps a module once for each of its parameters that it adapts, in their order, and each wrapper calls what it
 * wraps `base_layer`. So the factors of gate and up move there if `down`, which follows them, is adapted too. */
static void name_wrapped(const selector *self, candidate *choice) {
    const tensor_spec *next = choice->tensor + 1, *end = self->model->tensors + self->model->tensor_count;
    while (next < end && next->first_row) {
        next++;
    }
    candidate outer;
    char *name = choice->source.name.text;
    if (next < end && next->experts && selects_stack(self, &outer, next) && strcmp(outer.source.name.text, name) == 0) {
        snprintf(name + strlen(name), sizeof choice->source.name.text - strlen(name), ".base_layer");
    }
}

static status select_experts(selector *self, const tensor_spec *tensor) {
    candidate choice;
    if (selects_stack(self, &choice, tensor)) {
        name_wrapped(self, &choice);
        return add_modules(self, &choice);
    }
    for (int32_t expert = 0; expert < tensor->experts; expert++) {
        choice = (candidate){tensor, expert, .source.form = FACTORS_OF_ONE_EXPERT};
        bool adapted = false;
        TRY(find_in_file(self, &choice) ? is_target(&adapted, self, &choice) : STATUS_OK);
        TRY(adapted ? add_modules(self, &choice) : STATUS_OK);
    }
    return STATUS_OK;
}

static status select_all(selector *self) {
    TENSORS_EACH (tensor, self->model) {
        if (tensor->experts) {
            TRY(select_experts(self, tensor));
        } else if (tensor->use == TENSOR_ROUTER) {
            TRY(select_router(self, tensor));
        } else if (tensor->use != TENSOR_NORM && tensor->use != TENSOR_FLOATS) {
            TRY(select_module(self, tensor));
        }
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

/* PEFT takes every module whose name ends with the entry, and so also what lies within that module. */
static bool takes_module(str entry, const char *name) {
    size_t length = strlen(name);
    bool found = false;
    for (size_t end = entry.len; end <= length && !found; end++) {
        found = (end == length || name[end] == '.') && memcmp(name + end - entry.len, entry.ptr, entry.len) == 0;
    }
    return found;
}

/* Sets ends[] to the last of the list's names, or of the object's members, that takes each. */
static status find_ends(const json **ends, const json *entries, const architecture *model, const peft_names *names) {
    TENSORS_EACH (tensor, model) {
        module_name name = tensor_module_name(model, names->prefixes, tensor);
        JSON_EACH (entry, entries) {
            if (!takes_module(entries->type == JSON_OBJECT ? entry->key : entry->text, name.text)) {
                continue;
            }
            if (tensor != architecture_embedding(model) && tensor != architecture_head(model)) {
                return status_fail(STATUS_UNSUPPORTED,
                                   "%.*s selects %s, but only the embedding and the head may be trained in that way; "
                                   "merge the adapter into its base, and serve that",
                                   STR_ARG(entries->key), name.text);
            }
            ends[tensor == architecture_head(model) ? END_HEAD : END_EMBEDDING] = entry;
        }
    }
    return STATUS_OK;
}

static status settle_saved(peft_options *options, const architecture *model, const peft_names *names) {
    const json *ends[END_COUNT] = {0};
    TRY(find_ends(ends, options->saved_modules, model, names));
    map saved = {0};
    JSON_EACH (entry, options->saved_modules) {
        const char *dot = memrchr(entry->text.ptr, '.', entry->text.len);
        map_put(&saved, str_slice(entry->text, dot ? dot + 1 - entry->text.ptr : 0, entry->text.len), options);
    }
    /* As in peft_settle_tie, PEFT knows only these two names. */
    options->ties_saved = options->ties_head && model->spec.head.tied &&
                          (map_get(&saved, STR("embed_tokens")) || map_get(&saved, STR("lm_head")));
    map_free(&saved);
    for (model_end end = 0; end < END_COUNT; end++) {
        options->saves[end] = ends[end] || options->ties_saved;
    }
    options->ties_head &= !options->ties_saved;
    return STATUS_OK;
}

static bool are_same_ids(const json *one, const json *other) {
    bool same = one->count == other->count;
    for (size_t i = 0; same && i < one->count; i++) {
        same = one->items[i].integer == other->items[i].integer;
    }
    return same;
}

/* In a tied model the head follows the embedding's trained tokens, whatever ensure_weight_tying says, unless it has
 * others of its own. */
static status settle_tokens(peft_options *options, const architecture *model, peft_names *names) {
    const json **lists = options->trained_tokens;
    if (options->token_indices->type == JSON_OBJECT) {
        TRY(find_ends(lists, options->token_indices, model, names));
    } else {
        module_name head = tensor_module_name(model, names->prefixes, architecture_head(model));
        module_name table = tensor_module_name(model, names->prefixes, architecture_embedding(model));
        bool has_head = options->only_tokens && peft_names_has(names, &head, "trainable_tokens_delta");
        lists[END_HEAD] = has_head ? options->token_indices : NULL;
        lists[END_EMBEDDING] =
            !has_head || peft_names_has(names, &table, "trainable_tokens_delta") ? options->token_indices : NULL;
    }
    options->ties_tokens = model->spec.head.tied && lists[END_EMBEDDING] &&
                           (!lists[END_HEAD] || are_same_ids(lists[END_EMBEDDING], lists[END_HEAD]));
    lists[END_HEAD] = options->ties_tokens ? lists[END_EMBEDDING] : lists[END_HEAD];
    for (model_end end = 0; end < END_COUNT; end++) {
        if (lists[end] && options->saves[end]) {
            return status_fail(STATUS_INVALID,
                               "both modules_to_save and trainable_token_indices apply to %s%s, which PEFT cannot run",
                               family_module(model->family, model_end_tensor(model, end)->role),
                               options->ties_tokens ? " of this tied model" : "");
        }
    }
    return STATUS_OK;
}

status peft_settle_ends(peft_options *options, const architecture *model, peft_names *names) {
    TRY(options->saved_modules ? settle_saved(options, model, names) : STATUS_OK);
    return options->token_indices ? settle_tokens(options, model, names) : STATUS_OK;
}

/* PEFT ties only if target_modules has one of these two names, so not for GPT-2's `wte`. But when it does tie, it saves
 * the embedding's name in place of the head's, and then only the head's factors in the file show the tie. */
status peft_settle_tie(peft_options *options, const architecture *model, peft_names *names) {
    static const char *const tied[] = {"embed_tokens", "lm_head"};
    bool is_asked = options->ties_head && model->spec.head.tied;
    selector self = {.options = options, .expressions = name_matcher_create()};
    status error = STATUS_OK;
    module_name head = tensor_module_name(model, names->prefixes, architecture_head(model));
    options->ties_head = is_asked && peft_names_has_factor(names, &head);
    for (size_t i = 0; i < COUNT_OF(tied) && is_asked && !options->ties_head && !error; i++) {
        error = names_module(&options->ties_head, &self, tied[i]);
    }
    name_matcher_free(self.expressions);
    return error;
}

status peft_targets(peft_selection *out, const peft_options *options, const architecture *model, peft_names *names,
                    int32_t max_rank) {
    selector self = {.options = options,
                     .model = model,
                     .names = names,
                     .max_rank = MIN_OF(max_rank, PACKED_MAX_RANK),
                     .expressions = name_matcher_create(),
                     .targets = set_of(options->targets),
                     .excluded = set_of(options->excluded),
                     .parameters = set_of(options->parameters),
                     .out = out};
    status error = options->only_tokens ? STATUS_OK : select_all(&self);
    map_free(&self.parameters);
    map_free(&self.excluded);
    map_free(&self.targets);
    name_matcher_free(self.expressions);
    return error;
}
