/* The frequencies are rounded to float at the same steps as transformers', since a position multiplies any difference.
 */
#include "lib/arch/rope.h"

#include <math.h>

#include "lib/base/json_fields.h"

#define ORIGINAL_CONTEXT_KEY "original_max_position_embeddings"

enum { MAX_TYPE_KEYS = 8 };

typedef struct {
    const json *scaling;  /* NULL for none */
    double theta, factor; /* a factor of 0 is absent */
    double rotary_share;
    int32_t original_context;
    bool extends; /* max_position_embeddings does not count the scaling yet */
    rope_table *table;
} rope_options;

static float theta_power(const model_config *config, const rope_options *rope, int32_t pair) {
    float exponent = (float)(2 * pair) / (float)config->rotary_dim;
    return (float)pow((double)(float)rope->theta, (double)exponent);
}

static void extend_context(model_config *config, const rope_options *rope) {
    double reach = fmin(round(rope->original_context * rope->factor), ROPE_MAX_POSITIONS);
    config->max_context = MAX_OF(config->max_context, rope->extends ? (int32_t)reach : 0);
}

static status need_factor(const rope_options *rope) {
    return rope->factor > 0 ? STATUS_OK : status_fail(STATUS_INVALID, "this rope type needs a factor above 0");
}

static status scale_linear(model_config *config, rope_options *rope) {
    TRY(need_factor(rope));
    for (int32_t pair = 0; pair < config->rotary_dim / 2; pair++) {
        rope->table->frequencies[pair] /= (float)rope->factor;
    }
    extend_context(config, rope);
    return STATUS_OK;
}

/* Slows the long wavelengths, keeps the short ones, and blends those between. */
static status scale_llama3(model_config *config, rope_options *rope) {
    double low = 0, high = 0;
    TRY(need_factor(rope));
    TRY(field_number(&low, rope->scaling, "low_freq_factor"));
    TRY(field_number(&high, rope->scaling, "high_freq_factor"));
    if (low == 0 || high < low) {
        return status_fail(STATUS_INVALID, "llama3 rope needs 0 < low_freq_factor <= high_freq_factor");
    }
    float factor = (float)rope->factor;
    for (int32_t pair = 0; pair < config->rotary_dim / 2; pair++) {
        float *frequency = &rope->table->frequencies[pair];
        float wavelength = 1.0f / *frequency * (float)(2 * M_PI);
        if (wavelength > (float)(rope->original_context / low)) {
            *frequency /= factor;
        } else if (wavelength >= (float)(rope->original_context / high)) {
            float blend = (1.0f / wavelength * (float)rope->original_context - (float)low) / (float)(high - low);
            *frequency = (1 - blend) * *frequency / factor + blend * *frequency;
        }
    }
    return STATUS_OK;
}

static double yarn_gain(double factor, double mscale) {
    return factor <= 1 ? 1 : 0.1 * mscale * log(factor) + 1;
}

static status set_yarn_scale(const rope_options *rope) {
    double mscale = 0, mscale_all_dim = 0;
    TRY(field_number(&mscale, rope->scaling, "mscale"));
    TRY(field_number(&mscale_all_dim, rope->scaling, "mscale_all_dim"));
    double scale = mscale > 0 && mscale_all_dim > 0
                       ? yarn_gain(rope->factor, mscale) / yarn_gain(rope->factor, mscale_all_dim)
                       : yarn_gain(rope->factor, 1);
    TRY(field_number(&scale, rope->scaling, "attention_factor"));
    rope->table->scale = (float)scale;
    return STATUS_OK;
}

/* The pair that turns so many times over the original context. */
static double pair_of_turns(const model_config *config, const rope_options *rope, double turns) {
    return config->rotary_dim * log(rope->original_context / (turns * 2 * M_PI)) / (2 * log(rope->theta));
}

static status scale_yarn(model_config *config, rope_options *rope) {
    if (json_is(json_member(rope->scaling, STR("factor")), JSON_NULL)) {
        rope->factor = (double)config->max_context / rope->original_context;
    }
    double fast = 0, slow = 0;
    bool truncate = true;
    TRY(need_factor(rope));
    TRY(field_number(&fast, rope->scaling, "beta_fast"));
    TRY(field_number(&slow, rope->scaling, "beta_slow"));
    TRY(field_bool(&truncate, rope->scaling, "truncate"));
    double low = pair_of_turns(config, rope, fast > 0 ? fast : 32);
    double high = pair_of_turns(config, rope, slow > 0 ? slow : 1);
    low = fmax(truncate ? floor(low) : low, 0);
    high = fmin(truncate ? ceil(high) : high, config->rotary_dim - 1);
    high += low == high ? 0.001 : 0;
    for (int32_t pair = 0; pair < config->rotary_dim / 2; pair++) {
        float kept = 1 - fminf(fmaxf(((float)pair - (float)low) / (float)(high - low), 0), 1);
        float slowed = 1.0f / ((float)rope->factor * theta_power(config, rope, pair));
        rope->table->frequencies[pair] = slowed * (1 - kept) + rope->table->frequencies[pair] * kept;
    }
    extend_context(config, rope);
    return set_yarn_scale(rope);
}

static status divide_by_list(rope_table *out, const model_config *config, const rope_options *rope, const char *key) {
    const json *factors = json_get(rope->scaling, key);
    int32_t pairs = config->rotary_dim / 2;
    bool is_valid = json_is(factors, JSON_ARRAY) && factors->count == (size_t)pairs;
    for (int32_t pair = 0; is_valid && pair < pairs; pair++) {
        float factor = json_is_number(&factors->items[pair]) ? (float)json_number(&factors->items[pair]) : 0;
        out->frequencies[pair] = 1.0f / (factor * theta_power(config, rope, pair));
        is_valid = factor > 0 && isfinite(factor) && isfinite(out->frequencies[pair]);
    }
    return is_valid ? STATUS_OK
                    : status_fail(STATUS_INVALID, "rope type \"longrope\" needs %s, a list of %d numbers above 0", key,
                                  pairs);
}

static status scale_longrope(model_config *config, rope_options *rope) {
    TRY(divide_by_list(&config->short_rope, config, rope, "short_factor"));
    TRY(divide_by_list(rope->table, config, rope, "long_factor"));
    if (rope->original_context == 1) {
        return status_fail(STATUS_INVALID, "longrope needs an " ORIGINAL_CONTEXT_KEY " above 1");
    }
    double factor = rope->factor > 0 ? rope->factor : (double)config->max_context / rope->original_context;
    double scale = factor <= 1 ? 1 : sqrt(1 + log(factor) / log(rope->original_context));
    TRY(field_number(&scale, rope->scaling, "attention_factor"));
    rope->table->scale = config->short_rope.scale = (float)scale;
    config->short_context = rope->original_context;
    return STATUS_OK;
}

typedef struct {
    const char *name;
    status (*scale)(model_config *config, rope_options *rope); /* NULL for none */
    const char *keys[MAX_TYPE_KEYS];                           /* besides common_keys */
} rope_type;

static const char *const common_keys[MAX_TYPE_KEYS] = {"rope_type", "type", "rope_theta", "partial_rotary_factor"};

static const rope_type rope_types[] = {
    {"default", NULL, {NULL}},
    {"linear", scale_linear, {"factor", ORIGINAL_CONTEXT_KEY}},
    {"llama3", scale_llama3, {"factor", ORIGINAL_CONTEXT_KEY, "low_freq_factor", "high_freq_factor"}},
    {"yarn",
     scale_yarn,
     {"factor", ORIGINAL_CONTEXT_KEY, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
      "truncate"}},
    {"longrope", scale_longrope, {"factor", ORIGINAL_CONTEXT_KEY, "attention_factor", "short_factor", "long_factor"}},
};

static status find_type(const rope_type **out, const json *scaling, bool has_old_names) {
    const json *name = json_get(scaling, "rope_type");
    name = name ? name : json_get(scaling, "type");
    bool is_old_name = has_old_names && (json_is_text(name, "su") || json_is_text(name, "yarn"));
    for (size_t i = 0; i < COUNT_OF(rope_types); i++) {
        if (is_old_name ? rope_types[i].scale == scale_longrope : !name || json_is_text(name, rope_types[i].name)) {
            *out = &rope_types[i];
            return STATUS_OK;
        }
    }
    return field_refuse(STATUS_UNSUPPORTED, "the rope type", name,
                        "only default, linear, llama3, yarn and longrope are supported");
}

static bool is_listed(const char *const keys[MAX_TYPE_KEYS], str key) {
    for (size_t i = 0; i < MAX_TYPE_KEYS && keys[i]; i++) {
        if (str_is(key, keys[i])) {
            return true;
        }
    }
    return false;
}

/* Published files carry keys that transformers ignores. In an operator's override, such a key is a mistake. */
static status check_keys(const json *scaling, const rope_type *type, bool strict) {
    JSON_EACH (member, scaling) {
        if (member->type == JSON_OBJECT) {
            return field_refuse(STATUS_UNSUPPORTED, member->key.ptr, member, "a rope for each layer is not supported");
        }
        if (strict && !is_listed(common_keys, member->key) && !is_listed(type->keys, member->key)) {
            return field_refuse(STATUS_INVALID, member->key.ptr, member, "rope_type %s has no such key", type->name);
        }
    }
    return STATUS_OK;
}

/* The keys that may stand at the top level or among the rope's own. `place` may be NULL. */
static status read_shared_keys(rope_options *rope, const model_family *kind, const json *place) {
    if (place && place->type != JSON_OBJECT) {
        return field_refuse(STATUS_INVALID, place->key.ptr, place, "must be an object");
    }
    TRY(field_number(&rope->rotary_share, place, "partial_rotary_factor"));
    if (rope->rotary_share != 1 && !kind->reads_partial_rotary) {
        return status_fail(STATUS_UNSUPPORTED, "partial_rotary_factor is %g, but only 1 is supported for %s",
                           rope->rotary_share, kind->name);
    }
    TRY(field_number(&rope->theta, place, "rope_theta"));
    return rope->theta > 1 ? STATUS_OK : status_fail(STATUS_INVALID, "rope_theta must be above 1");
}

/* Where one rope's keys stand. Each may be NULL, and a later one wins. */
typedef struct {
    const json *root, *parameters, *legacy, *override;
} rope_places;

static status read_options(rope_options *rope, const model_family *kind, const rope_places *in) {
    const json *places[] = {in->root, in->parameters, in->legacy, in->override};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        TRY(read_shared_keys(rope, kind, places[i]));
    }
    rope->scaling = in->override ? in->override : in->legacy && in->legacy->count ? in->legacy : in->parameters;
    TRY(field_number(&rope->factor, rope->scaling, "factor"));
    /* In the file, the top level's wins, as in transformers, and so does a family's default for it. */
    const json *file_own = in->override || kind->longrope_context ? NULL : rope->scaling;
    const json *contexts[] = {file_own, in->root, in->override};
    for (size_t i = 0; i < COUNT_OF(contexts); i++) {
        TRY(field_integer(&rope->original_context, contexts[i], ORIGINAL_CONTEXT_KEY, 1, ROPE_MAX_POSITIONS));
    }
    return STATUS_OK;
}

static status set_rotary_dim(model_config *config, double share) {
    config->rotary_dim = share <= 1 ? (int32_t)(config->head_dim * share) : 0;
    if (config->rotary_dim == 0 || config->rotary_dim % 2 != 0) {
        return status_fail(STATUS_UNSUPPORTED,
                           "partial_rotary_factor is %g, but must choose an even number of a head's %d elements", share,
                           config->head_dim);
    }
    return STATUS_OK;
}

static bool is_finite(const rope_table *table) {
    bool finite = isfinite(table->scale);
    for (size_t pair = 0; pair < COUNT_OF(table->frequencies); pair++) {
        finite &= isfinite(table->frequencies[pair]) != 0;
    }
    return finite;
}

static status fill_table(rope_table *table, model_config *config, const model_family *kind, const rope_places *in,
                         double theta) {
    /* Gemma 3's files count their scaling in max_position_embeddings. */
    rope_options rope = {.theta = theta,
                         .rotary_share = 1,
                         .original_context = kind->longrope_context ? kind->longrope_context : config->max_context,
                         .extends = !kind->window_rope_theta || in->override,
                         .table = table};
    const rope_type *type = rope_types;
    TRY(read_options(&rope, kind, in));
    TRY(find_type(&type, rope.scaling, kind->longrope_context && !in->override));
    if (rope.scaling) {
        TRY(check_keys(rope.scaling, type, in->override != NULL));
    }
    if (kind->window_rope_theta && type->scale == scale_longrope) {
        return status_fail(STATUS_UNSUPPORTED, "longrope is not supported for %s", kind->name);
    }
    TRY(set_rotary_dim(config, rope.rotary_share));
    table->scale = 1;
    for (int32_t pair = 0; pair < config->rotary_dim / 2; pair++) {
        table->frequencies[pair] = 1.0f / theta_power(config, &rope, pair);
    }
    TRY(type->scale ? type->scale(config, &rope) : STATUS_OK);
    return is_finite(table) && is_finite(&config->short_rope)
               ? STATUS_OK
               : status_fail(STATUS_INVALID, "the %s rope's factors are so small or large that it overflows",
                             type->name);
}

status rope_configure(model_config *config, const model_family *kind, const json *root, const json *override) {
    const json *parameters = json_get(root, "rope_parameters");
    rope_places full = {root, parameters, json_get(root, "rope_scaling"), override};
    if (!kind->window_rope_theta) {
        TRY(fill_table(&config->rope, config, kind, &full, kind->rope_theta));
        config->window_rope = config->rope;
        return STATUS_OK;
    }
    full.parameters = json_get(parameters, "full_attention");
    rope_places sliding = {.parameters = json_get(parameters, "sliding_attention")};
    if (parameters && !full.parameters && !sliding.parameters) {
        return field_refuse(STATUS_INVALID, "rope_parameters", parameters,
                            "%s needs it for full_attention and sliding_attention", kind->name);
    }
    double window_theta = kind->window_rope_theta;
    TRY(field_number(&window_theta, root, "rope_local_base_freq"));
    TRY(status_context(fill_table(&config->window_rope, config, kind, &sliding, window_theta),
                       "the rope of layers with a window"));
    return fill_table(&config->rope, config, kind, &full, kind->rope_theta);
}
