/* The frequencies are rounded to float at the same steps as transformers', since a position multiplies any difference.
 */
#include "lib/checkpoint/rope.h"

#include <math.h>

#include "lib/checkpoint/fields.h"

#define DEFAULT_THETA 10000.0
#define ORIGINAL_CONTEXT_KEY "original_max_position_embeddings"

enum { MAX_TYPE_KEYS = 8 };

typedef struct {
    const json *scaling;  /* NULL for none */
    double theta, factor; /* a factor of 0 is absent */
    int32_t original_context;
} rope_options;

static float theta_power(const model_config *config, const rope_options *rope, int32_t pair) {
    float exponent = (float)(2 * pair) / (float)config->head_dim;
    return (float)pow((double)(float)rope->theta, (double)exponent);
}

static void extend_context(model_config *config, const rope_options *rope) {
    double reach = fmin(round(rope->original_context * rope->factor), ROPE_MAX_POSITIONS);
    config->max_context = MAX_OF(config->max_context, (int32_t)reach);
}

static status need_factor(const rope_options *rope) {
    return rope->factor > 0 ? STATUS_OK : status_fail(STATUS_INVALID, "this rope type needs a factor above 0");
}

static status scale_linear(model_config *config, rope_options *rope) {
    TRY(need_factor(rope));
    for (int32_t pair = 0; pair < config->head_dim / 2; pair++) {
        config->rope_frequencies[pair] /= (float)rope->factor;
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
    for (int32_t pair = 0; pair < config->head_dim / 2; pair++) {
        float *frequency = &config->rope_frequencies[pair];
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

static status set_yarn_scale(model_config *config, const rope_options *rope) {
    double mscale = 0, mscale_all_dim = 0;
    TRY(field_number(&mscale, rope->scaling, "mscale"));
    TRY(field_number(&mscale_all_dim, rope->scaling, "mscale_all_dim"));
    double scale = mscale > 0 && mscale_all_dim > 0
                       ? yarn_gain(rope->factor, mscale) / yarn_gain(rope->factor, mscale_all_dim)
                       : yarn_gain(rope->factor, 1);
    TRY(field_number(&scale, rope->scaling, "attention_factor"));
    config->rope_scale = (float)scale;
    return STATUS_OK;
}

/* The pair that turns so many times over the original context. */
static double pair_of_turns(const model_config *config, const rope_options *rope, double turns) {
    return config->head_dim * log(rope->original_context / (turns * 2 * M_PI)) / (2 * log(rope->theta));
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
    high = fmin(truncate ? ceil(high) : high, config->head_dim - 1);
    high += low == high ? 0.001 : 0;
    for (int32_t pair = 0; pair < config->head_dim / 2; pair++) {
        float kept = 1 - fminf(fmaxf(((float)pair - (float)low) / (float)(high - low), 0), 1);
        float slowed = 1.0f / ((float)rope->factor * theta_power(config, rope, pair));
        config->rope_frequencies[pair] = slowed * (1 - kept) + config->rope_frequencies[pair] * kept;
    }
    extend_context(config, rope);
    return set_yarn_scale(config, rope);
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
};

static status find_type(const rope_type **out, const json *scaling) {
    const json *name = json_get(scaling, "rope_type");
    name = name ? name : json_get(scaling, "type");
    for (size_t i = 0; i < COUNT_OF(rope_types); i++) {
        if (!name || json_is_text(name, rope_types[i].name)) {
            *out = &rope_types[i];
            return STATUS_OK;
        }
    }
    return field_refuse(STATUS_UNSUPPORTED, "the rope type", name,
                        "only default, linear, llama3 and yarn are supported");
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
static status read_shared_keys(rope_options *rope, const json *place) {
    if (place && place->type != JSON_OBJECT) {
        return field_refuse(STATUS_INVALID, place->key.ptr, place, "must be an object");
    }
    const json *partial = json_get(place, "partial_rotary_factor");
    if (partial && !(json_is_number(partial) && json_number(partial) == 1)) {
        return field_refuse(STATUS_UNSUPPORTED, "partial_rotary_factor", partial, "only 1 is supported");
    }
    TRY(field_number(&rope->theta, place, "rope_theta"));
    return rope->theta > 1 ? STATUS_OK : status_fail(STATUS_INVALID, "rope_theta must be above 1");
}

static status read_options(rope_options *rope, const json *root, const json *override) {
    const json *parameters = json_get(root, "rope_parameters"), *legacy = json_get(root, "rope_scaling");
    const json *places[] = {root, parameters, legacy, override};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        TRY(read_shared_keys(rope, places[i]));
    }
    rope->scaling = override ? override : legacy && legacy->count ? legacy : parameters;
    TRY(field_number(&rope->factor, rope->scaling, "factor"));
    /* In the file, the top level's wins, as in transformers. */
    const json *first = override ? root : rope->scaling, *last = override ? override : root;
    TRY(field_integer(&rope->original_context, first, ORIGINAL_CONTEXT_KEY, 1, ROPE_MAX_POSITIONS));
    return field_integer(&rope->original_context, last, ORIGINAL_CONTEXT_KEY, 1, ROPE_MAX_POSITIONS);
}

status rope_configure(model_config *config, const json *root, const json *override) {
    rope_options rope = {.theta = DEFAULT_THETA, .original_context = config->max_context};
    const rope_type *type = rope_types;
    TRY(read_options(&rope, root, override));
    TRY(find_type(&type, rope.scaling));
    if (rope.scaling) {
        TRY(check_keys(rope.scaling, type, override != NULL));
    }
    config->rope_scale = 1;
    for (int32_t pair = 0; pair < config->head_dim / 2; pair++) {
        config->rope_frequencies[pair] = 1.0f / theta_power(config, &rope, pair);
    }
    return type->scale ? type->scale(config, &rope) : STATUS_OK;
}
