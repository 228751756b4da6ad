#include "lib/checkpoint/sentence_model.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/json_fields.h"

#define TRANSFORMER_FILE "sentence_bert_config.json"
#define SETTINGS_FILE "config_sentence_transformers.json"
/* With it, sentence-transformers applies the adapter that lies beside the weights. */
#define ADAPTER_FILE "adapter_config.json"

enum { MAX_PROMPT_BYTES = 16 << 10, QUOTED_BYTES = 120 };

/* Older releases save a flag for each mode, and current ones its name. */
static const struct {
    const char *name, *flag;
    pooling_mode mode;
} modes[] = {
    {"lasttoken", "pooling_mode_lasttoken", POOLING_LAST},
    {"mean", "pooling_mode_mean_tokens", POOLING_MEAN},
    {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", POOLING_MEAN_SQRT},
    {"weightedmean", "pooling_mode_weightedmean_tokens", POOLING_WEIGHTED_MEAN},
    {"max", "pooling_mode_max_tokens", POOLING_MAX},
    {"cls", "pooling_mode_cls_token", POOLING_NONE},
};

typedef struct {
    sentence_model *out;
    arena *pool;
    const text_folder *folder;
    bool pools_prompt;
} reader;

/* `root` is an object, or NULL if an optional file is absent. */
typedef status file_reader(reader *self, const json *root);

const char *sentence_model_file_at(int32_t index) {
    static const char *const names[SENTENCE_MODEL_FILES] = {
        "1_Pooling/config.json", "2_Normalize/config.json", TRANSFORMER_FILE, SETTINGS_FILE, ADAPTER_FILE,
        SENTENCE_MODULES_FILE,
    };
    return names[index];
}

const char *sentence_model_mode_name(pooling_mode mode) {
    size_t row = 0;
    while (modes[row].mode != mode) {
        row++;
    }
    return modes[row].name;
}

static bool has_file(const char *folder, const char *name) {
    char *path = str_format("%s/%s", folder, name);
    bool found = access(path, F_OK) == 0;
    free(path);
    return found;
}

bool sentence_model_is_in(const char *folder) {
    return has_file(folder, SENTENCE_MODULES_FILE);
}

/* Errors name files by their place in the folder, since clients are shown them too. */
static status parse_file(const json **out, reader *self, const char *name, json_type type) {
    status error = text_folder_parse(out, self->pool, self->folder, name);
    if (error) {
        const char *prefix = arena_format(self->pool, "%s/", self->folder->path);
        const char *start = error->message, *found = strstr(start, prefix);
        status named = status_fail(error->code, "%.*s%s", found ? (int)(found - start) : 0, start,
                                   found ? found + strlen(prefix) : start);
        status_free(error);
        return named;
    }
    return json_is(*out, type) ? STATUS_OK : status_fail(STATUS_INVALID, "%s must hold %s", name, json_type_name(type));
}

static status read_file(reader *self, const char *name, bool is_required, file_reader *read) {
    const json *root = NULL;
    status error = parse_file(&root, self, name, JSON_OBJECT);
    if (error && (is_required || error->code != STATUS_NOT_FOUND)) {
        return error;
    }
    status_free(error);
    return status_context(read(self, root), "%s", name);
}

static status expect_text(const json *object, const char *key, const char *usual) {
    const json *value = json_get(object, key);
    return !value || json_is_text(value, usual)
               ? STATUS_OK
               : field_refuse(STATUS_UNSUPPORTED, key, value, "only \"%s\" is supported", usual);
}

static status expect_flag(const json *object, const char *key, bool usual, const char *feature) {
    bool value = usual;
    TRY(field_bool(&value, object, key));
    return value == usual
               ? STATUS_OK
               : field_refuse(STATUS_UNSUPPORTED, key, json_get(object, key), "%s is not supported", feature);
}

/* Several published models have a causal model_type, and attend both ways only in the code that comes with them. */
static status read_config(reader *self, const json *root) {
    (void)self;
    const json *code = json_get(json_get(root, "auto_map"), "AutoModel");
    if (code) {
        return field_refuse(STATUS_UNSUPPORTED, "auto_map.AutoModel", code,
                            "a model's own code is not run, and it may use bidirectional attention");
    }
    return expect_flag(root, "use_bidirectional_attention", false, "bidirectional attention");
}

/* Before its version 5, transformers let add_eos_token overrule tokenizer.json for these classes. Models such as
 * e5-mistral were trained so, and their embedding is the row of that token. Version 5 ignores the key, and no longer
 * saves it. */
static bool heeds_add_eos_token(const json *tokenizer_class) {
    static const char *const classes[] = {"LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "GPTNeoXTokenizer"};
    bool found = false;
    for (size_t i = 0; json_is(tokenizer_class, JSON_STRING) && i < COUNT_OF(classes); i++) {
        found |= str_starts_with(tokenizer_class->text, str_of(classes[i]));
    }
    return found;
}

static status read_tokenizer_config(reader *self, const json *root) {
    sentence_model *out = self->out;
    /* A tokenizer without a bound saves a huge one. */
    const json *length = json_get(root, "model_max_length");
    if (json_is_number(length) && json_number(length) >= 1 && json_number(length) <= INT32_MAX) {
        out->max_tokens = (int32_t)json_number(length);
    }
    out->truncates_left = json_is_text(json_get(root, "truncation_side"), "left");
    return heeds_add_eos_token(json_get(root, "tokenizer_class")) ? field_bool(&out->appends_eos, root, "add_eos_token")
                                                                  : STATUS_OK;
}

/* The module passes these objects on to transformers. */
static status check_arguments(const json *root) {
    static const char *const objects[] = {"model_args",     "model_kwargs",     "config_args",      "config_kwargs",
                                          "tokenizer_args", "processor_kwargs", "processing_kwargs"};
    static const char *const harmless[] = {"trust_remote_code",   "dtype",     "torch_dtype",
                                           "attn_implementation", "use_cache", "padding_side"};
    for (size_t i = 0; i < COUNT_OF(objects); i++) {
        const json *arguments = json_get(root, objects[i]);
        if (arguments && arguments->type != JSON_OBJECT) {
            return field_refuse(STATUS_INVALID, objects[i], arguments, "must be an object");
        }
        for (size_t member = 0; arguments && member < arguments->count; member++) {
            str key = arguments->items[member].key;
            bool is_harmless = false;
            for (size_t known = 0; known < COUNT_OF(harmless); known++) {
                is_harmless |= str_is(key, harmless[known]);
            }
            if (!is_harmless) {
                return status_fail(STATUS_UNSUPPORTED, "%s sets %.*s, which is not supported", objects[i],
                                   STR_ARG(str_excerpt(key, QUOTED_BYTES)));
            }
        }
    }
    return STATUS_OK;
}

static status read_transformer(reader *self, const json *root) {
    const json *modalities = json_get(root, "modality_config");
    if (json_get(modalities, "message")) {
        return status_fail(STATUS_UNSUPPORTED, "modality_config has \"message\", but putting an input through the chat "
                                               "template is not supported");
    }
    TRY(expect_text(root, "transformer_task", "feature-extraction"));
    TRY(expect_text(root, "module_output_name", "token_embeddings"));
    TRY(expect_text(json_get(modalities, "text"), "method", "forward"));
    TRY(expect_text(json_get(modalities, "text"), "method_output_name", "last_hidden_state"));
    TRY(expect_flag(root, "do_lower_case", false, "lowering the case of inputs"));
    const json *other = json_get(root, "tokenizer_name_or_path");
    TRY(other ? field_refuse(STATUS_UNSUPPORTED, "tokenizer_name_or_path", other, "only the folder's own is supported")
              : STATUS_OK);
    TRY(check_arguments(root));
    return field_integer(&self->out->max_tokens, root, "max_seq_length", 1, INT32_MAX);
}

/* With no flag set it is the mean. */
static status find_flagged_mode(size_t *found, const json *root) {
    const char *chosen = NULL;
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        bool is_set = false;
        TRY(field_bool(&is_set, root, modes[i].flag));
        if (is_set && chosen) {
            return status_fail(STATUS_UNSUPPORTED, "%s and %s are both true, but joining modes is not supported",
                               chosen, modes[i].flag);
        }
        chosen = is_set ? modes[i].flag : chosen;
        *found = is_set || (!chosen && modes[i].mode == POOLING_MEAN) ? i : *found;
    }
    return STATUS_OK;
}

static status find_named_mode(size_t *found, const json *value) {
    const json *name = value->type == JSON_ARRAY && value->count == 1 ? value->items : value;
    for (*found = 0; *found < COUNT_OF(modes); ++*found) {
        if (json_is_text(name, modes[*found].name)) {
            return STATUS_OK;
        }
    }
    return field_refuse(STATUS_UNSUPPORTED, "pooling_mode", value,
                        "only one of lasttoken, mean, mean_sqrt_len_tokens, weightedmean and max is supported");
}

static status read_pooling(reader *self, const json *root) {
    const json *name = json_get(root, "pooling_mode");
    size_t found = 0;
    TRY(name ? find_named_mode(&found, name) : find_flagged_mode(&found, root));
    self->out->pooling = modes[found].mode;
    if (self->out->pooling == POOLING_NONE) {
        return status_fail(STATUS_UNSUPPORTED, "pooling by the first token (cls) needs bidirectional attention, which "
                                               "is not supported");
    }
    self->pools_prompt = true;
    return field_bool(&self->pools_prompt, root, "include_prompt");
}

static status read_normalize(reader *self, const json *root) {
    self->out->normalizes = true;
    TRY(expect_text(root, "module_input_name", "sentence_embedding"));
    return expect_text(root, "module_output_name", "sentence_embedding");
}

static status read_settings(reader *self, const json *root) {
    sentence_model *out = self->out;
    TRY(expect_text(root, "model_type", "SentenceTransformer"));
    TRY(field_integer(&out->dimensions, root, "truncate_dim", 1, INT32_MAX));
    const json *name = json_get(root, "default_prompt_name");
    if (!name) {
        return STATUS_OK;
    }
    const json *prompt = name->type == JSON_STRING ? json_member(json_get(root, "prompts"), name->text) : NULL;
    if (!prompt || prompt->type != JSON_STRING || prompt->text.len > MAX_PROMPT_BYTES) {
        return field_refuse(STATUS_INVALID, "default_prompt_name", name,
                            "must name one of the prompts, of at most %d bytes", MAX_PROMPT_BYTES);
    }
    out->prompt = prompt->text;
    if (out->prompt.len > 0 && !self->pools_prompt && out->pooling != POOLING_LAST) {
        return field_refuse(STATUS_UNSUPPORTED, "default_prompt_name", name,
                            "leaving a prompt out of the pooling (include_prompt is false) is not supported");
    }
    return STATUS_OK;
}

/* The classes have moved within the package, and kept their names. */
static bool is_class(const json *type, const char *dotted_name) {
    return json_is(type, JSON_STRING) && str_starts_with(type->text, STR("sentence_transformers.")) &&
           str_ends_with(type->text, str_of(dotted_name));
}

/* The Transformer lies in the model's folder itself, and each other module in a folder directly within it. */
static status check_module(const json *module, size_t place) {
    static const char *const classes[] = {".Transformer", ".Pooling", ".Normalize"};
    const json *type = json_get(module, "type"), *path = json_get(module, "path");
    if (!type || !json_is(path, JSON_STRING)) {
        return status_fail(STATUS_INVALID, "must have a type and a path");
    }
    if (place >= COUNT_OF(classes) || !is_class(type, classes[place])) {
        return field_refuse(STATUS_UNSUPPORTED, "type", type,
                            "only a Transformer, then a Pooling, and then a Normalize are supported");
    }
    if (place == 0) {
        return expect_text(module, "path", "");
    }
    bool is_name = path->text.len > 0 && strcspn(path->text.ptr, "/") == path->text.len && *path->text.ptr != '.';
    return is_name ? STATUS_OK : field_refuse(STATUS_INVALID, "path", path, "must name a folder within the model's");
}

static const char *config_of(reader *self, const json *module) {
    return arena_format(self->pool, "%s/config.json", json_get(module, "path")->text.ptr);
}

static status read_modules(reader *self) {
    const json *modules = NULL;
    TRY(parse_file(&modules, self, SENTENCE_MODULES_FILE, JSON_ARRAY));
    for (size_t place = 0; place < modules->count; place++) {
        TRY(status_context(check_module(&modules->items[place], place), SENTENCE_MODULES_FILE ": module %zu", place));
    }
    if (modules->count < 2) {
        return status_fail(STATUS_UNSUPPORTED, SENTENCE_MODULES_FILE " lists no Pooling module");
    }
    TRY(read_file(self, TRANSFORMER_FILE, false, read_transformer));
    TRY(read_file(self, config_of(self, &modules->items[1]), true, read_pooling));
    TRY(modules->count > 2 ? read_file(self, config_of(self, &modules->items[2]), false, read_normalize) : STATUS_OK);
    return read_file(self, SETTINGS_FILE, false, read_settings);
}

/* The modules come last, since their max_seq_length replaces the tokenizer's bound. */
static status read_model(reader *self) {
    if (has_file(self->folder->path, ADAPTER_FILE)) {
        return status_fail(STATUS_UNSUPPORTED,
                           "the model's folder has an " ADAPTER_FILE "; merge that adapter into the "
                           "weights, or serve it as an adapter from a folder of its own");
    }
    TRY(read_file(self, "config.json", true, read_config));
    TRY(read_file(self, "tokenizer_config.json", false, read_tokenizer_config));
    return read_modules(self);
}

static status read_with(sentence_model *out, arena *pool, const text_folder *folder, status (*read)(reader *self)) {
    sentence_model found = {0};
    status error = read(&(reader){.out = &found, .pool = pool, .folder = folder});
    *out = error ? (sentence_model){0} : found;
    return error;
}

status sentence_model_read(sentence_model *out, arena *pool, const char *folder) {
    return read_with(out, pool, &(text_folder){.path = folder}, read_model);
}

status sentence_model_read_modules(sentence_model *out, arena *pool, const text_folder *folder) {
    return read_with(out, pool, folder, read_modules);
}
