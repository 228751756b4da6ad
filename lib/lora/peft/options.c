#include "lib/lora/peft/options.h"

#include <float.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "lib/base/json_fields.h"

enum { DEFAULT_RANK = 8, DEFAULT_ALPHA = 8, QUOTED_BYTES = 120, MAX_VALUES = 1 << 14 };

#define MERGE_ADVICE "; merge the adapter into its base, and serve that"

static const struct {
    const char *key, *feature;
} unsupported[] = {
    {"lora_bias", "a bias on lora_B is"},
    {"alora_invocation_tokens", "activated LoRA is"},
    {"layer_replication", "repeating layers is"},
};

/* Any other key named use_* or *_config switches a variant on. PEFT reads the last four only for the initialisation
 * that init_lora_weights names, which is checked apart. Converting an adapter to plain LoRA sets that to true, and
 * leaves them in the file. */
static const char *const known_switches[] = {"use_rslora",   "use_dora",     "runtime_config", "eva_config",
                                             "corda_config", "loftq_config", "lora_ga_config"};

static const char *const harmless_initialisations[] = {"gaussian", "eva", "orthogonal", "mica"};

/* Python's truth. */
static bool is_set(const json *value) {
    if (!value) {
        return false;
    }
    switch (value->type) {
    case JSON_NULL:
        return false;
    case JSON_BOOL:
        return value->boolean;
    case JSON_STRING:
        return value->text.len > 0;
    case JSON_ARRAY:
    case JSON_OBJECT:
        return value->count > 0;
    default:
        return json_number(value) != 0;
    }
}

static status check_type(const json *root) {
    const json *type = json_get(root, "peft_type");
    if (!type) {
        return status_fail(STATUS_INVALID, "peft_type is missing, so this is not a PEFT configuration");
    }
    return json_is_text(type, "LORA") || json_is_text(type, "TRAINABLE_TOKENS")
               ? STATUS_OK
               : field_refuse(STATUS_UNSUPPORTED, "peft_type", type,
                              "only \"LORA\" and \"TRAINABLE_TOKENS\" are supported");
}

static status check_initialisation(const json *root) {
    const json *method = json_get(root, "init_lora_weights");
    if (!method) {
        return STATUS_OK;
    }
    bool harmless = method->type == JSON_BOOL;
    for (size_t i = 0; i < COUNT_OF(harmless_initialisations); i++) {
        harmless |= method->type == JSON_STRING && strcasecmp(method->text.ptr, harmless_initialisations[i]) == 0;
    }
    return harmless
               ? STATUS_OK
               : field_refuse(STATUS_UNSUPPORTED, "init_lora_weights", method,
                              "only true, false, gaussian, eva, orthogonal and mica leave the base weights as they "
                              "are. PEFT converts a PiSSA, OLoRA, CorDA or LoRA-GA adapter when it is saved with "
                              "path_initial_model_for_weight_conversion");
}

static bool is_variant(str key) {
    for (size_t i = 0; i < COUNT_OF(known_switches); i++) {
        if (str_is(key, known_switches[i])) {
            return false;
        }
    }
    return str_starts_with(key, STR("use_")) || str_ends_with(key, STR("_config"));
}

/* field_refuse for a key that the file chose. */
static status refuse_member(status_code code, const json *member, const char *rule) {
    char *key = str_copy(str_excerpt(member->key, QUOTED_BYTES));
    status error = field_refuse(code, key, member, "%s", rule);
    free(key);
    return error;
}

static status refuse_unsupported(const json *root) {
    for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
        const json *value = json_get(root, unsupported[i].key);
        if (is_set(value)) {
            return field_refuse(STATUS_UNSUPPORTED, unsupported[i].key, value, "%s not supported" MERGE_ADVICE,
                                unsupported[i].feature);
        }
    }
    const json *bias = json_get(root, "bias");
    if (bias && !json_is_text(bias, "none")) {
        return field_refuse(STATUS_UNSUPPORTED, "bias", bias, "only \"none\" is supported" MERGE_ADVICE);
    }
    JSON_EACH (member, root) {
        if (is_variant(member->key) && is_set(member)) {
            return refuse_member(STATUS_UNSUPPORTED, member, "that variant of LoRA is not supported");
        }
    }
    return STATUS_OK;
}

/* One value of `type`, or a list of them. */
static status read_selection(const json **out, const json *root, const char *key, json_type type) {
    const json *value = json_get(root, key);
    if (!value) {
        return STATUS_OK;
    }
    bool ok = value->type == type || value->type == JSON_ARRAY;
    for (size_t i = 0; value->type == JSON_ARRAY && i < value->count; i++) {
        ok &= value->items[i].type == type;
    }
    *out = is_set(value) || value->type == JSON_INTEGER ? value : NULL;
    return ok ? STATUS_OK
              : field_refuse(STATUS_INVALID, key, value, "must be %s or a list of them", json_type_name(type));
}

static status read_pattern(const json **out, const json *root, const char *key, bool of_ranks) {
    const json *pattern = json_get(root, key);
    if (!pattern) {
        return STATUS_OK;
    }
    if (pattern->type != JSON_OBJECT) {
        return field_refuse(STATUS_INVALID, key, pattern, "must be an object");
    }
    JSON_EACH (entry, pattern) {
        bool ok = of_ranks ? entry->type == JSON_INTEGER && entry->integer >= 1 && entry->integer <= INT32_MAX
                           : json_is_number(entry) && json_number(entry) >= 0 && json_number(entry) <= FLT_MAX;
        if (!ok) {
            const char *rule = of_ranks ? "must be a positive integer" : "must be a finite number that is not negative";
            return status_context(refuse_member(STATUS_INVALID, entry, rule), "%s", key);
        }
    }
    *out = pattern;
    return STATUS_OK;
}

static status read_names(const json **out, const json *root, const char *key) {
    const json *value = json_get(root, key);
    if (json_is(value, JSON_STRING)) {
        return field_refuse(STATUS_INVALID, key, value, "must be a list of names");
    }
    return read_selection(out, root, key, JSON_STRING);
}

static bool is_list_of_ids(const json *list) {
    bool ok = list->type == JSON_ARRAY;
    for (size_t i = 0; ok && i < list->count; i++) {
        ok = list->items[i].type == JSON_INTEGER && list->items[i].integer >= 0 && list->items[i].integer < INT32_MAX;
    }
    return ok;
}

static status read_token_indices(peft_options *out, const json *root) {
    const char *key = out->only_tokens ? "token_indices" : "trainable_token_indices";
    const json *value = out->token_indices = json_get(root, key);
    bool by_module = value && value->type == JSON_OBJECT && !out->only_tokens,
         ok = !value || by_module || is_list_of_ids(value);
    for (size_t i = 0; by_module && i < value->count; i++) {
        ok &= is_list_of_ids(&value->items[i]);
    }
    return ok ? STATUS_OK
              : field_refuse(STATUS_INVALID, key, value, "must be a list of token ids%s",
                             out->only_tokens ? "" : ", or an object with such a list for each module");
}

/* Such as "0.19.1", or "0.18.2.dev0@" and a commit. */
static void read_release(peft_options *out, const json *version) {
    const char *next = json_is(version, JSON_STRING) ? version->text.ptr : "";
    int32_t parts[3];
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        size_t digits = strspn(next, "0123456789");
        if (digits < 1 || digits > 3) {
            return;
        }
        parts[i] = (int32_t)strtol(next, NULL, 10);
        next += digits + (next[digits] == '.');
    }
    out->release = PEFT_RELEASE(parts[0], parts[1], parts[2]);
    out->is_development = strncmp(next, "dev", strlen("dev")) == 0;
}

/* Of the file's values, only token ids may be many: each of the others may be tried against every module. Parsing has
 * bounded the depth. */
/* NOLINTNEXTLINE(misc-no-recursion) */
static size_t count_values(const json *value) {
    size_t count = 1;
    for (size_t i = 0; (value->type == JSON_ARRAY || value->type == JSON_OBJECT) && i < value->count; i++) {
        count += count_values(&value->items[i]);
    }
    return count;
}

static status check_size(const peft_options *options, const json *root) {
    const json *indices = options->token_indices;
    size_t ids = indices && indices->type == JSON_ARRAY ? indices->count : 0;
    for (size_t i = 0; indices && indices->type == JSON_OBJECT && i < indices->count; i++) {
        ids += indices->items[i].count;
    }
    return count_values(root) - ids <= MAX_VALUES
               ? STATUS_OK
               : status_fail(STATUS_LIMIT, "it has more than %d values, besides the ids of trained tokens", MAX_VALUES);
}

status peft_options_read(peft_options *out, const json *root) {
    const json *base = json_get(root, "base_model_name_or_path");
    *out = (peft_options){
        .trained_on = json_is(base, JSON_STRING) ? base->text : STR(""), .rank = DEFAULT_RANK, .alpha = DEFAULT_ALPHA};
    read_release(out, json_get(root, "peft_version"));
    TRY(check_type(root));
    TRY(check_initialisation(root));
    TRY(refuse_unsupported(root));
    TRY(field_integer(&out->rank, root, "r", 1, INT32_MAX));
    TRY(field_number(&out->alpha, root, "lora_alpha"));
    TRY(field_bool(&out->rslora, root, "use_rslora"));
    TRY(field_bool(&out->dora, root, "use_dora"));
    TRY(field_bool(&out->ties_head, root, "ensure_weight_tying"));
    TRY(read_selection(&out->targets, root, "target_modules", JSON_STRING));
    TRY(read_names(&out->parameters, root, "target_parameters"));
    TRY(read_names(&out->saved_modules, root, "modules_to_save"));
    out->only_tokens = json_is_text(json_get(root, "peft_type"), "TRAINABLE_TOKENS");
    TRY(read_token_indices(out, root));
    TRY(check_size(out, root));
    TRY(read_selection(&out->excluded, root, "exclude_modules", JSON_STRING));
    TRY(read_selection(&out->layers, root, "layers_to_transform", JSON_INTEGER));
    TRY(read_selection(&out->layer_names, root, "layers_pattern", JSON_STRING));
    TRY(read_pattern(&out->rank_pattern, root, "rank_pattern", true));
    return read_pattern(&out->alpha_pattern, root, "alpha_pattern", false);
}
