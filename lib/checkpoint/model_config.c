#include "lib/checkpoint/model_config.h"

#include <math.h>
#include <string.h>
#include <strings.h>

#include "lib/checkpoint/fields.h"
#include "lib/checkpoint/quantization.h"
#include "lib/checkpoint/roles.h"
#include "lib/checkpoint/rope.h"

enum {
    MAX_WIDTH = 1 << 20, /* of the hidden state and the MLP */
    MAX_VOCAB = 1 << 22,
    MAX_HEADS = 1024,
    MAX_OVERRIDE_VALUES = 1024,
    MAX_STOP_TOKENS = 1024,
    HIDDEN_MULTIPLE = 8, /* kernels load 16 bytes at a time */
    /* transformers' defaults that the families share. */
    DEFAULT_LAYERS = 32,
    DEFAULT_HIDDEN_SIZE = 4096,
    DEFAULT_HEADS = 32,
    DEFAULT_WINDOW = 4096,
    DEFAULT_FULL_LAYERS = 28,
};

#define DEFAULT_NORM_EPSILON 1e-6

typedef enum {
    WINDOW_NEVER,
    WINDOW_UNLESS_NULL, /* sliding_window, in every layer */
    WINDOW_ON_REQUEST,  /* with use_sliding_window, after the first max_window_layers */
} window_rule;

typedef struct {
    const char *name, *architecture;
    /* transformers' defaults. With 0, kv_heads and head_dim follow from the query heads, and no token stops. */
    int32_t vocab_size, mlp_size, max_context, kv_heads, head_dim, stop_token;
    bool qkv_bias, qk_norm;
    bool reads_attention_bias, reads_mlp_bias;
    window_rule windows;
} family;

static const family families[] = {
    {"llama", "LlamaForCausalLM", .vocab_size = 32000, .mlp_size = 11008, .max_context = 2048, .stop_token = 2,
     .reads_attention_bias = true, .reads_mlp_bias = true},
    {"mistral", "MistralForCausalLM", .vocab_size = 32000, .mlp_size = 14336, .max_context = 131072, .kv_heads = 8,
     .stop_token = 2, .windows = WINDOW_UNLESS_NULL},
    {"qwen2", "Qwen2ForCausalLM", .vocab_size = 151936, .mlp_size = 22016, .max_context = 32768, .kv_heads = 32,
     .qkv_bias = true, .windows = WINDOW_ON_REQUEST},
    {"qwen3", "Qwen3ForCausalLM", .vocab_size = 151936, .mlp_size = 22016, .max_context = 32768, .kv_heads = 32,
     .head_dim = 128, .qk_norm = true, .reads_attention_bias = true, .windows = WINDOW_ON_REQUEST},
};

static bool is_explicit_null(const json *root, const char *key) {
    return json_is(json_member(root, str_of(key)), JSON_NULL);
}

static const family *family_named(const json *model_type) {
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        if (json_is_text(model_type, families[i].name)) {
            return &families[i];
        }
    }
    return NULL;
}

static status refuse_family(const json *model_type) {
    if (!model_type) {
        return status_fail(STATUS_INVALID, "model_type is missing");
    }
    strbuf names = {0};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        strbuf_printf(&names, "%s%s", i ? ", " : "", families[i].name);
    }
    status error =
        field_refuse(STATUS_UNSUPPORTED, "model_type", model_type, "the supported architectures are %s", names.ptr);
    strbuf_free(&names);
    return error;
}

/* Classifiers and reward models share a family's model_type. Early Llama files spell it "LLaMA". */
static status check_architecture(const json *root, const family *kind) {
    const json *names = json_get(root, "architectures");
    if (!json_is(names, JSON_ARRAY) || names->count == 0) {
        return STATUS_OK;
    }
    JSON_EACH (name, names) {
        if (name->type == JSON_STRING && strcasecmp(name->text.ptr, kind->architecture) == 0) {
            return STATUS_OK;
        }
    }
    return field_refuse(STATUS_UNSUPPORTED, "architectures", names, "only %s is supported for model_type %s",
                        kind->architecture, kind->name);
}

static status read_quantization(model_config *config, const json *root) {
    quantization_kind kind;
    TRY(quantization_read(&kind, root));
    config->declares_quantization = kind != QUANTIZATION_NONE;
    for (int32_t layer = 0; kind == QUANTIZATION_FP8 && layer < MODEL_MAX_LAYERS; layer++) {
        config->fp8_roles[layer] = PROJECTION_ROLES;
    }
    return STATUS_OK;
}

static status read_sizes(model_config *config, const json *root, const family *kind) {
    config->layers = DEFAULT_LAYERS;
    config->hidden_size = DEFAULT_HIDDEN_SIZE;
    config->mlp_size = kind->mlp_size;
    config->vocab_size = kind->vocab_size;
    config->max_context = kind->max_context;
    TRY(field_integer(&config->layers, root, "num_hidden_layers", 1, MODEL_MAX_LAYERS));
    TRY(field_integer(&config->hidden_size, root, "hidden_size", 1, MAX_WIDTH));
    TRY(field_integer(&config->mlp_size, root, "intermediate_size", 1, MAX_WIDTH));
    TRY(field_integer(&config->vocab_size, root, "vocab_size", 1, MAX_VOCAB));
    TRY(field_integer(&config->max_context, root, "max_position_embeddings", 1, ROPE_MAX_POSITIONS));
    if (config->hidden_size % HIDDEN_MULTIPLE != 0) {
        return status_fail(STATUS_UNSUPPORTED, "hidden_size is %d, but must be a multiple of %d", config->hidden_size,
                           HIDDEN_MULTIPLE);
    }
    return STATUS_OK;
}

static status read_heads(model_config *config, const json *root, const family *kind) {
    config->q_heads = DEFAULT_HEADS;
    TRY(field_integer(&config->q_heads, root, "num_attention_heads", 1, MAX_HEADS));
    bool own_default = kind->kv_heads && !is_explicit_null(root, "num_key_value_heads");
    config->kv_heads = own_default ? kind->kv_heads : config->q_heads;
    config->head_dim = kind->head_dim ? kind->head_dim : config->hidden_size / config->q_heads;
    TRY(field_integer(&config->kv_heads, root, "num_key_value_heads", 1, MAX_HEADS));
    TRY(field_integer(&config->head_dim, root, "head_dim", 1, MAX_WIDTH));
    if (config->q_heads % config->kv_heads != 0) {
        return status_fail(STATUS_INVALID,
                           "num_attention_heads is %d, but must be a multiple of num_key_value_heads, %d",
                           config->q_heads, config->kv_heads);
    }
    if (config->head_dim == 0 || config->head_dim % 2 != 0 || config->head_dim > MODEL_MAX_HEAD_DIM) {
        return status_fail(STATUS_UNSUPPORTED, "head_dim is %d, but must be an even number from 2 to %d",
                           config->head_dim, MODEL_MAX_HEAD_DIM);
    }
    return STATUS_OK;
}

static status read_layer_options(model_config *config, const json *root, const family *kind) {
    const json *activation = json_get(root, "hidden_act");
    if (activation && !json_is_text(activation, "silu") && !json_is_text(activation, "swish")) {
        return field_refuse(STATUS_UNSUPPORTED, "hidden_act", activation, "only silu is supported");
    }
    double epsilon = DEFAULT_NORM_EPSILON;
    TRY(field_number(&epsilon, root, "rms_norm_eps"));
    TRY(field_bool(&config->tied_head, root, "tie_word_embeddings"));
    config->declares_tied_head = config->tied_head;
    TRY(field_bool(&config->o_bias, kind->reads_attention_bias ? root : NULL, "attention_bias"));
    TRY(field_bool(&config->mlp_bias, kind->reads_mlp_bias ? root : NULL, "mlp_bias"));
    config->norm_epsilon = (float)epsilon;
    config->qkv_bias = kind->qkv_bias || config->o_bias;
    config->qk_norm = kind->qk_norm;
    return STATUS_OK;
}

static status read_layer_types(model_config *config, const json *types, int32_t window) {
    if (types->type != JSON_ARRAY || types->count != (size_t)config->layers) {
        return field_refuse(STATUS_INVALID, "layer_types", types, "must list each of the %d layers", config->layers);
    }
    for (int32_t layer = 0; layer < config->layers; layer++) {
        const json *type = &types->items[layer];
        bool slides = json_is_text(type, "sliding_attention");
        if (!slides && !json_is_text(type, "full_attention")) {
            return field_refuse(STATUS_UNSUPPORTED, "one of layer_types", type,
                                "only full_attention and sliding_attention are supported");
        }
        if (slides && window == 0) {
            return status_fail(STATUS_INVALID, "layer_types has sliding_attention, but no sliding_window is in use");
        }
        config->windows[layer] = slides ? window : 0;
    }
    return STATUS_OK;
}

static status read_windows(model_config *config, const json *root, const family *kind) {
    if (kind->windows == WINDOW_NEVER) {
        return STATUS_OK;
    }
    bool in_use = kind->windows == WINDOW_UNLESS_NULL;
    int32_t window = 0, full_layers = 0;
    if (kind->windows == WINDOW_ON_REQUEST) {
        full_layers = DEFAULT_FULL_LAYERS;
        TRY(field_bool(&in_use, root, "use_sliding_window"));
        TRY(field_integer(&full_layers, root, "max_window_layers", 0, INT32_MAX));
    }
    if (in_use && !is_explicit_null(root, "sliding_window")) {
        window = DEFAULT_WINDOW;
        TRY(field_integer(&window, root, "sliding_window", 1, ROPE_MAX_POSITIONS));
    }
    const json *types = json_get(root, "layer_types");
    if (types) {
        return read_layer_types(config, types, window);
    }
    for (int32_t layer = full_layers; layer < config->layers; layer++) {
        config->windows[layer] = window;
    }
    return STATUS_OK;
}

static dtype declared_type(const json *root) {
    const json *name = json_get(root, "dtype");
    name = name ? name : json_get(root, "torch_dtype");
    return json_is_text(name, "bfloat16") ? DTYPE_BF16 : json_is_text(name, "float16") ? DTYPE_F16 : DTYPE_F32;
}

static status read_architecture(model_config *config, const json *root) {
    const json *model_type = json_get(root, "model_type");
    const family *kind = family_named(model_type);
    if (!kind) {
        return refuse_family(model_type);
    }
    *config = (model_config){.family = kind->name, .weight_type = declared_type(root)};
    TRY(check_architecture(root, kind));
    TRY(read_quantization(config, root));
    TRY(read_sizes(config, root, kind));
    TRY(read_heads(config, root, kind));
    TRY(read_layer_options(config, root, kind));
    return read_windows(config, root, kind);
}

static status parse_override(const json **out, arena *pool, const char *text) {
    if (!text || !*text) {
        return STATUS_OK;
    }
    TRY(status_context(json_parse(out, pool, str_of(text), MAX_OVERRIDE_VALUES), "the rope_scaling override"));
    if (!json_is(*out, JSON_OBJECT)) {
        return field_refuse(STATUS_INVALID, "the rope_scaling override", *out, "must be an object");
    }
    return STATUS_OK;
}

static status load(model_config *config, arena *pool, const char *folder, const char *rope_scaling) {
    const char *path = arena_format(pool, "%s/config.json", folder);
    const json *root = NULL, *override = NULL;
    TRY(json_parse_file(&root, pool, path));
    TRY(parse_override(&override, pool, rope_scaling));
    TRY(status_context(read_architecture(config, root), "%s", path));
    return status_context(rope_configure(config, root, override), "%s%s", path,
                          override ? " with the rope_scaling override" : "");
}

status model_config_load(model_config *out, const char *folder, const char *rope_scaling) {
    arena pool = {0};
    status error = load(out, &pool, folder, rope_scaling);
    arena_free(&pool);
    return error;
}

static void add_stop_token(int32_vec *tokens, const model_config *config, double id) {
    bool wanted = id >= 0 && id < config->vocab_size;
    VEC_EACH (token, tokens) {
        wanted &= *token != id;
    }
    if (wanted) {
        VEC_PUSH(tokens, (int32_t)id);
    }
}

/* `*declared` turns true if the file has the key at all. */
static status read_stop_tokens(int32_vec *tokens, bool *declared, const model_config *config, arena *pool,
                               const char *path) {
    const json *root = NULL;
    status error = json_parse_file(&root, pool, path);
    if (error && error->code != STATUS_NOT_FOUND) {
        return error;
    }
    status_free(error);
    const json *ids = json_member(root, STR("eos_token_id"));
    *declared |= ids != NULL;
    if (!ids || ids->type == JSON_NULL) {
        return STATUS_OK;
    }
    const json list = ids->type == JSON_ARRAY ? *ids : (json){.items = ids, .count = 1};
    JSON_EACH (id, &list) {
        if (!json_is_number(id) || json_number(id) != floor(json_number(id)) || list.count > MAX_STOP_TOKENS) {
            error = field_refuse(STATUS_INVALID, "eos_token_id", ids, "must be a token id or a list of up to %d",
                                 MAX_STOP_TOKENS);
            return status_context(error, "%s", path);
        }
        add_stop_token(tokens, config, json_number(id));
    }
    return STATUS_OK;
}

status model_config_stop_tokens(int32_vec *out, const model_config *config, const char *folder) {
    static const char *const files[] = {"config.json", "generation_config.json"};
    arena pool = {0};
    bool declared = false;
    status error = STATUS_OK;
    for (size_t i = 0; i < COUNT_OF(files) && !error; i++) {
        error = read_stop_tokens(out, &declared, config, &pool, arena_format(&pool, "%s/%s", folder, files[i]));
    }
    arena_free(&pool);
    for (size_t i = 0; i < COUNT_OF(families) && !declared; i++) {
        if (families[i].stop_token && strcmp(families[i].name, config->family) == 0) {
            add_stop_token(out, config, families[i].stop_token);
        }
    }
    return error;
}
