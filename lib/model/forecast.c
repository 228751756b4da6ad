#include "lib/model/forecast.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "lib/base/map.h"
#include "lib/lora/peft/pattern.h"

/* Rules that have to be tried on each name in turn. Published settings have a few hundred at most. */
enum { MAX_PATTERNS = 1024 };

typedef struct {
    map by_name; /* the last rule that has each plain name; settings may list every module of every expert */
    VEC(const module_rule *) others;
    name_matcher *matcher;
    bool gave_up; /* on the regular expressions, since they take too long */
} rule_index;

static bool has_wildcards(str pattern) {
    return strpbrk(pattern.ptr, "*?[") != NULL;
}

/* Rules lie in one array, so the later is the one with the higher address. Both may be NULL. */
static const module_rule *later_of(const module_rule *one, const module_rule *other) {
    return !one || (other && other > one) ? other : one;
}

/* The last rule that names the parts from `start` up to any of the dots after it, or up to the end. */
static const module_rule *find_named(const rule_index *self, const char *start) {
    const module_rule *found = NULL;
    for (const char *end = start; *end++;) {
        if (*end == '.' || !*end) {
            found = later_of(found, map_get(&self->by_name, (str){start, (size_t)(end - start)}));
        }
    }
    return found;
}

/* Wildcards stand in a whole name, or in that of a module which holds this one. */
static bool matches_wildcards(str pattern, const char *name) {
    char within[sizeof(module_name)];
    snprintf(within, sizeof within, "%.*s.*", STR_ARG(pattern));
    return pattern.len + strlen(".*") < sizeof within && (!fnmatch(pattern.ptr, name, 0) || !fnmatch(within, name, 0));
}

static bool matches_expression(rule_index *self, str pattern, const char *name) {
    bool matches = false;
    status error = self->gave_up ? STATUS_OK : name_matcher_test(&matches, self->matcher, "", pattern, "", name);
    self->gave_up |= error && error->code == STATUS_LIMIT;
    status_free(error);
    return matches;
}

static bool chooses(rule_index *self, const module_rule *rule, const tensor_spec *tensor, const char *name) {
    switch (rule->choice) {
    case MODULES_OF_LAYERS:
        return tensor_is_in_layer(tensor);
    case MODULES_OF_EXPERTS:
        return tensor->experts > 0;
    case MODULES_NAMED:
        return matches_wildcards(rule->pattern, name);
    default:
        return matches_expression(self, rule->pattern, name);
    }
}

static const module_rule *find_rule(rule_index *self, const tensor_spec *tensor, const char *name) {
    const module_rule *found = find_named(self, name);
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        found = later_of(found, find_named(self, dot + 1));
    }
    VEC_EACH (rule, &self->others) {
        found = later_of(found, *rule) == *rule && chooses(self, *rule, tensor, name) ? *rule : found;
    }
    return found;
}

/* It is not known yet which of a tensor's names the files use, so it has all of them. One expert stands for all. */
static const module_rule *rule_of(rule_index *self, const architecture *model, const tensor_spec *tensor) {
    const module_rule *found = NULL;
    stored_name name;
    for (const name_prefixes *prefixes = architecture_prefixes(model); prefixes->body; prefixes++) {
        for (int32_t form = 0; tensor_stored_name(&name, model, prefixes, tensor, form, 0); form++) {
            found = later_of(found, find_rule(self, tensor, name.module.text));
        }
    }
    return found;
}

/* Tools save the scales of integers in the model's own type. */
static tensor_storage storage_of(coding how, dtype weight_type) {
    return (tensor_storage){.format = format_is_quantized(how.format) ? how.format : format_of_type(weight_type),
                            .block_rows = how.block_rows,
                            .block_columns = how.block_columns,
                            .scale_type = weight_type,
                            .scatter = how.is_scattered && how.block_columns,
                            .has_zeros = how.has_zeros};
}

void forecast_storage(architecture *model, const module_rules *rules) {
    rule_index self = {.matcher = name_matcher_create()};
    VEC_EACH (rule, rules) {
        if (rule->choice == MODULES_NAMED && !has_wildcards(rule->pattern)) {
            map_put(&self.by_name, rule->pattern, rule);
        } else if (self.others.count < MAX_PATTERNS) {
            VEC_PUSH(&self.others, rule);
        }
    }
    TENSORS_EACH (tensor, model) {
        bool is_tied = tensor == architecture_head(model) && (model->shares_matrix || model->borrows_head);
        const module_rule *rule =
            rules->count && tensor->use == TENSOR_LINEAR && !is_tied ? rule_of(&self, model, tensor) : NULL;
        tensor->stored = storage_of(rule ? rule->coding : (coding){0}, model->weight_type);
    }
    name_matcher_free(self.matcher);
    VEC_FREE(&self.others);
    map_free(&self.by_name);
}
