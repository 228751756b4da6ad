#include "lib/arch/model_config.h"

#include <float.h>
#include <math.h>

#include "lib/arch/family.h"
#include "lib/arch/roles.h"
#include "lib/arch/rope.h"
#include "lib/base/json_fields.h"
#include "lib/checkpoint/schemes/scheme.h"

enum {
    MAX_WIDTH = 1 << 20, /* of the hidden state and the MLP */
    MAX_VOCAB = 1 << 22,
    MAX_HEADS = 1024,
    MAX_OVERRIDE_VALUES = 1024,
    MAX_STOP_TOKENS = 1024,
    HIDDEN_MULTIPLE = 8, /* kernels load 16 bytes at a time */
    DEFAULT_FULL_LAYERS = 28,
};

static bool is_explicit_null(const json *root, const char *key) {
    return json_is(json_member(root, str_of(key)), JSON_NULL);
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

static status read_sizes(model_config *config, const json *root, const model_family *kind) {
    config->layers = kind->layers;
    config->hidden_size = kind->hidden_size;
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

static status read_heads(model_config *config, const json *root, const model_family *kind) {
    config->q_heads = kind->q_heads;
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

static status read_activation(model_config *config, const json *root, const model_family *kind) {
    const char *key = kind->activation_key ? kind->activation_key : "hidden_act";
    const json *name = json_get(root, key);
    config->gates_by_gelu = name ? json_is_text(name, "gelu_pytorch_tanh") : kind->gates_by_gelu;
    if (name && !config->gates_by_gelu && !json_is_text(name, "silu") && !json_is_text(name, "swish")) {
        return field_refuse(STATUS_UNSUPPORTED, key, name, "only silu and gelu_pytorch_tanh are supported");
    }
    return STATUS_OK;
}

/* `*value` holds the default. `root` is NULL for a family that ignores the key. */
static status read_positive(double *value, const json *root, const char *key) {
    TRY(field_number(value, root, key));
    const json *given = json_get(root, key);
    return given && (float)*value < FLT_MIN ? field_refuse(STATUS_INVALID, key, given, "must be above 0") : STATUS_OK;
}

static status read_cap(float *out, const json *root, const char *key, double cap) {
    TRY(read_positive(&cap, root, key));
    *out = is_explicit_null(root, key) ? 0 : (float)cap;
    return STATUS_OK;
}

static status read_scales(model_config *config, const json *root, const model_family *kind) {
    double divisor = kind->score_divisor ? kind->score_divisor : config->head_dim;
    TRY(read_positive(&divisor, kind->score_divisor ? root : NULL, "query_pre_attn_scalar"));
    config->score_scale = 1 / sqrtf((float)divisor);
    config->embedding_scale = kind->scales_embedding ? sqrtf((float)config->hidden_size) : 0;
    TRY(read_cap(&config->score_cap, kind->reads_score_cap ? root : NULL, "attn_logit_softcapping", kind->score_cap));
    return read_cap(&config->logit_cap, kind->reads_logit_cap ? root : NULL, "final_logit_softcapping",
                    kind->logit_cap);
}

static status read_layer_options(model_config *config, const json *root, const model_family *kind) {
    bool bidirectional = false;
    TRY(field_bool(&bidirectional, kind->reads_bidirectional ? root : NULL, "use_bidirectional_attention"));
    if (bidirectional) {
        return status_fail(STATUS_UNSUPPORTED,
                           "use_bidirectional_attention is true, but only causal models are supported");
    }
    double epsilon = kind->norm_epsilon;
    TRY(field_number(&epsilon, root, "rms_norm_eps"));
    TRY(field_bool(&config->o_bias, kind->reads_attention_bias ? root : NULL, "attention_bias"));
    TRY(field_bool(&config->mlp_bias, kind->reads_mlp_bias ? root : NULL, "mlp_bias"));
    config->norm_epsilon = (float)epsilon;
    config->qkv_bias = kind->qkv_bias || config->o_bias;
    config->qk_norm = kind->qk_norm;
    config->fused_matrices = kind->fused_matrices;
    config->output_norms = kind->output_norms;
    config->norms_add_one = kind->norms_add_one;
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

static status take_turns(model_config *config, const json *root, const model_family *kind, int32_t window) {
    int32_t period = kind->window_period;
    TRY(kind->period_key ? field_integer(&period, root, kind->period_key, 1, INT32_MAX) : STATUS_OK);
    if (period > 1 && window == 0) {
        return status_fail(STATUS_INVALID, "sliding_window is null, but some layers of %s have a window", kind->name);
    }
    for (int32_t layer = 0; layer < config->layers; layer++) {
        config->windows[layer] = (layer + 1) % period ? window : 0;
    }
    return STATUS_OK;
}

static status read_windows(model_config *config, const json *root, const model_family *kind) {
    if (kind->windows == WINDOW_NEVER) {
        return STATUS_OK;
    }
    bool in_use = kind->windows != WINDOW_ON_REQUEST;
    int32_t window = 0, full_layers = 0;
    if (kind->windows == WINDOW_ON_REQUEST) {
        full_layers = DEFAULT_FULL_LAYERS;
        TRY(field_bool(&in_use, root, "use_sliding_window"));
        TRY(field_integer(&full_layers, root, "max_window_layers", 0, INT32_MAX));
    }
    if (in_use && !is_explicit_null(root, "sliding_window")) {
        window = kind->window;
        TRY(field_integer(&window, root, "sliding_window", 1, ROPE_MAX_POSITIONS));
    }
    const json *types = json_get(root, "layer_types");
    if (types) {
        return read_layer_types(config, types, window);
    }
    if (kind->windows == WINDOW_IN_TURNS) {
        return take_turns(config, root, kind, window);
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

/* `text` holds the keys of the text model. It is `root` itself, unless the checkpoint has other models too. */
static status read_architecture(model_config *config, const json *root, const json *text, const model_family *kind) {
    *config = (model_config){.family = kind->name,
                             .has_vision = kind->has_vision,
                             .tied_head = kind->tied_head,
                             .weight_type = declared_type(root)};
    if (text && text != root && text->type != JSON_OBJECT) {
        return field_refuse(STATUS_INVALID, "text_config", text, "must be an object");
    }
    TRY(read_quantization(config, root));
    TRY(read_sizes(config, text, kind));
    TRY(read_heads(config, text, kind));
    TRY(read_activation(config, text, kind));
    TRY(read_scales(config, text, kind));
    TRY(read_layer_options(config, text, kind));
    TRY(field_bool(&config->tied_head, root, "tie_word_embeddings"));
    config->declares_tied_head = config->tied_head;
    return read_windows(config, text, kind);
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
    const model_family *kind = NULL;
    TRY(status_context(family_of(&kind, root), "%s", path));
    const json *text = kind->has_vision ? json_get(root, "text_config") : root;
    TRY(status_context(read_architecture(config, root, text, kind), "%s", path));
    return status_context(rope_configure(config, kind, text, override), "%s%s", path,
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
    int32_t usual = family_named(str_of(config->family))->stop_token;
    if (usual && !declared) {
        add_stop_token(out, config, usual);
    }
    return error;
}
