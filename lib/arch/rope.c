/* A position multiplies any error in a frequency, so frequencies are rounded to float at the same steps as in
 * transformers. */
#include "lib/arch/rope.h"

#include <math.h>

#include "lib/arch/transformer.h"
#include "lib/base/json_fields.h"

#define ORIGINAL_CONTEXT_KEY "original_max_position_embeddings"

enum { MAX_TYPE_KEYS = 8 };

typedef struct {
    const json *scaling;  /* NULL for none */
    double theta, factor; /* a factor of 0 is absent */
    double rotary_share;
    int32_t head_dim, original_context;
    bool extends; /* max_position_embeddings does not count the scaling yet */
    model_spec *spec;
    rope_spec *table; /* one of its ropes */
} rope_options;

static float theta_power(const rope_options *rope, int32_t pair) {
    float exponent = (float)(2 * pair) / (float)rope->table->rotary_dim;
    return (float)pow((double)(float)rope->theta, (double)exponent);
}

static void fill_unscaled(const rope_options *rope) {
    rope->table->scale = 1;
    for (int32_t pair = 0; pair < rope->table->rotary_dim / 2; pair++) {
        rope->table->frequencies[pair] = 1.0f / theta_power(rope, pair);
    }
}

static void extend_context(const rope_options *rope) {
    double reach = fmin(round(rope->original_context * rope->factor), ROPE_MAX_POSITIONS);
    rope->spec->max_context = MAX_OF(rope->spec->max_context, rope->extends ? (int32_t)reach : 0);
}

static status need_factor(const rope_options *rope) {
    return rope->factor > 0 ? STATUS_OK : status_fail(STATUS_INVALID, "this rope type needs a factor above 0");
}

static status scale_linear(rope_options *rope) {
    TRY(need_factor(rope));
    for (int32_t pair = 0; pair < rope->table->rotary_dim / 2; pair++) {
        rope->table->frequencies[pair] /= (float)rope->factor;
    }
    extend_context(rope);
    return STATUS_OK;
}

/* Slows the long wavelengths, keeps the short ones, and blends those between. */
static status scale_llama3(rope_options *rope) {
    double low = 0, high = 0;
    TRY(need_factor(rope));
    TRY(field_number(&low, rope->scaling, "low_freq_factor"));
    TRY(field_number(&high, rope->scaling, "high_freq_factor"));
    if (low == 0 || high < low) {
        return status_fail(STATUS_INVALID, "llama3 rope needs 0 < low_freq_factor <= high_freq_factor");
    }
    float factor = (float)rope->factor;
    for (int32_t pair = 0; pair < rope->table->rotary_dim / 2; pair++) {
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
static double pair_of_turns(const rope_options *rope, double turns) {
    return rope->table->rotary_dim * log(rope->original_context / (turns * 2 * M_PI)) / (2 * log(rope->theta));
}

static status scale_yarn(rope_options *rope) {
    if (json_is(json_member(rope->scaling, STR("factor")), JSON_NULL)) {
        rope->factor = (double)rope->spec->max_context / rope->original_context;
    }
    double fast = 0, slow = 0;
    bool truncate = true;
    TRY(need_factor(rope));
    TRY(field_number(&fast, rope->scaling, "beta_fast"));
    TRY(field_number(&slow, rope->scaling, "beta_slow"));
    TRY(field_bool(&truncate, rope->scaling, "truncate"));
    double low = pair_of_turns(rope, fast > 0 ? fast : 32);
    double high = pair_of_turns(rope, slow > 0 ? slow : 1);
    low = fmax(truncate ? floor(low) : low, 0);
    high = fmin(truncate ? ceil(high) : high, rope->table->rotary_dim - 1);
    high += low == high ? 0.001 : 0;
    for (int32_t pair = 0; pair < rope->table->rotary_dim / 2; pair++) {
        float kept = 1 - fminf(fmaxf(((float)pair - (float)low) / (float)(high - low), 0), 1);
        float slowed = 1.0f / ((float)rope->factor * theta_power(rope, pair));
        rope->table->frequencies[pair] = slowed * (1 - kept) + rope->table->frequencies[pair] * kept;
    }
    extend_context(rope);
    return set_yarn_scale(rope);
}

static status divide_by_list(float *out, const rope_options *rope, const char *key) {
    const json *factors = json_get(rope->scaling, key);
    int32_t pairs = rope->table->rotary_dim / 2;
    bool is_valid = json_is(factors, JSON_ARRAY) && factors->count == (size_t)pairs;
    for (int32_t pair = 0; is_valid && pair < pairs; pair++) {
        float factor = json_is_number(&factors->items[pair]) ? (float)json_number(&factors->items[pair]) : 0;
        out[pair] = 1.0f / (factor * theta_power(rope, pair));
        is_valid = factor > 0 && isfinite(factor) && isfinite(out[pair]);
    }
    return is_valid ? STATUS_OK
                    : status_fail(STATUS_INVALID, "rope type \"longrope\" needs %s, a list of %d numbers above 0", key,
                                  pairs);
}

static status scale_longrope(rope_options *rope) {
    TRY(divide_by_list(rope->table->short_frequencies, rope, "short_factor"));
    TRY(divide_by_list(rope->table->frequencies, rope, "long_factor"));
    if (rope->original_context == 1) {
        return status_fail(STATUS_INVALID, "longrope needs an " ORIGINAL_CONTEXT_KEY " above 1");
    }
    double factor = rope->factor > 0 ? rope->factor : (double)rope->spec->max_context / rope->original_context;
    double scale = factor <= 1 ? 1 : sqrt(1 + log(factor) / log(rope->original_context));
    TRY(field_number(&scale, rope->scaling, "attention_factor"));
    rope->table->scale = (float)scale;
    rope->spec->short_context = rope->original_context;
    return STATUS_OK;
}

/* Unlike a partial rope, it pairs the two halves of the whole head, and takes its frequencies from that size. Only the
 * first pairs turn. */
static status scale_proportional(rope_options *rope) {
    rope->factor = json_get(rope->scaling, "factor") ? rope->factor : 1;
    TRY(need_factor(rope));
    int32_t turning = (int32_t)(rope->rotary_share * rope->head_dim / 2);
    for (int32_t pair = 0; pair < rope->head_dim / 2; pair++) {
        rope->table->frequencies[pair] = pair < turning ? rope->table->frequencies[pair] / (float)rope->factor : 0;
    }
    return STATUS_OK;
}

typedef struct {
    const char *name;
    status (*scale)(rope_options *rope); /* NULL for none */
    const char *keys[MAX_TYPE_KEYS];     /* besides common_keys */
} rope_type;

static const char *const common_keys[MAX_TYPE_KEYS] = {"rope_type", "type", "rope_theta", "partial_rotary_factor"};
static const char *const mrope_keys[MAX_TYPE_KEYS] = {"mrope_section", "mrope_interleaved"};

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

/* Only a rope for one type of layer may have it. */
static const rope_type proportional_type = {"proportional", scale_proportional, {"factor"}};

static const json *type_name(const json *scaling) {
    const json *name = json_get(scaling, "rope_type");
    return name ? name : json_get(scaling, "type");
}

static status find_type(const rope_type **out, const json *scaling, bool has_old_names) {
    const json *name = type_name(scaling);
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
static status check_keys(const json *scaling, const rope_type *type, bool strict, bool has_mrope) {
    JSON_EACH (member, scaling) {
        if (member->type == JSON_OBJECT) {
            return field_refuse(STATUS_UNSUPPORTED, member->key.ptr, member, "a rope for each layer is not supported");
        }
        bool is_known = is_listed(common_keys, member->key) || is_listed(type->keys, member->key) ||
                        (has_mrope && is_listed(mrope_keys, member->key));
        if (strict && !is_known) {
            return field_refuse(STATUS_INVALID, member->key.ptr, member, "rope_type %s has no such key", type->name);
        }
    }
    return STATUS_OK;
}

/* The keys that may stand at the top level or among the rope's own. `place` may be NULL. */
static status read_shared_keys(rope_options *rope, const rope_defaults *defaults, const json *place) {
    if (place && place->type != JSON_OBJECT) {
        return field_refuse(STATUS_INVALID, place->key.ptr, place, "must be an object");
    }
    TRY(field_number(&rope->rotary_share, place, "partial_rotary_factor"));
    if (rope->rotary_share != 1 && !defaults->rotary_share) {
        return status_fail(STATUS_UNSUPPORTED, "partial_rotary_factor is %g, but only 1 is supported for %s",
                           rope->rotary_share, rope->spec->model_type);
    }
    TRY(field_number(&rope->theta, place, "rope_theta"));
    return rope->theta > 1 ? STATUS_OK : status_fail(STATUS_INVALID, "rope_theta must be above 1");
}

/* Where one rope's keys stand. Each may be NULL, and a later one wins. */
typedef struct {
    const json *root, *parameters, *legacy, *override;
} rope_places;

static const json *scaling_in_file(const rope_places *in) {
    return in->legacy && in->legacy->count ? in->legacy : in->parameters;
}

static status read_options(rope_options *rope, const rope_defaults *defaults, const rope_places *in) {
    const json *places[] = {in->root, in->parameters, in->legacy, in->override};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        TRY(read_shared_keys(rope, defaults, places[i]));
    }
    rope->scaling = in->override ? in->override : scaling_in_file(in);
    TRY(field_number(&rope->factor, rope->scaling, "factor"));
    /* In the file, the top level's wins, as in transformers, and so does a family's default for it. */
    const json *file_own = in->override || defaults->longrope_context ? NULL : rope->scaling;
    const json *contexts[] = {file_own, in->root, in->override};
    for (size_t i = 0; i < COUNT_OF(contexts); i++) {
        TRY(field_integer(&rope->original_context, contexts[i], ORIGINAL_CONTEXT_KEY, 1, ROPE_MAX_POSITIONS));
    }
    return STATUS_OK;
}

/* That of the first layer of the rope's type, or else of the model's first. */
static int32_t head_dim_of(model_spec *spec, rope_index index, bool by_layer_type) {
    for (int32_t layer = 0; by_layer_type && layer < spec->layer_count; layer++) {
        if ((transformer_attention(spec, layer)->window > 0) == (index == ROPE_LOCAL)) {
            return transformer_attention(spec, layer)->head_dim;
        }
    }
    return transformer_attention(spec, 0)->head_dim;
}

static status set_rotary_dim(rope_options *rope, bool is_proportional) {
    int32_t head_dim = rope->head_dim;
    double share = is_proportional ? 1 : rope->rotary_share;
    rope->table->rotary_dim = rope->rotary_share <= 1 ? (int32_t)(head_dim * share) : 0;
    if (rope->table->rotary_dim == 0 || rope->table->rotary_dim % 2 != 0) {
        return status_fail(STATUS_UNSUPPORTED,
                           "partial_rotary_factor is %g, but must choose an even number of a head's %d elements",
                           rope->rotary_share, head_dim);
    }
    return STATUS_OK;
}

static bool is_finite(const rope_spec *table) {
    bool finite = isfinite(table->scale);
    for (size_t pair = 0; pair < COUNT_OF(table->frequencies); pair++) {
        finite &= isfinite(table->frequencies[pair]) && isfinite(table->short_frequencies[pair]);
    }
    return finite;
}

static status fill_table(model_spec *spec, rope_index index, rope_defaults defaults, const rope_places *in,
                         bool by_layer_type) {
    bool is_proportional = by_layer_type && json_is_text(type_name(scaling_in_file(in)), proportional_type.name);
    if (is_proportional && in->override) {
        return status_fail(STATUS_UNSUPPORTED, "the model's rope is proportional, which cannot be scaled otherwise");
    }
    defaults.rotary_share = is_proportional ? 1 : defaults.rotary_share;
    rope_options rope = {.theta = defaults.theta,
                         .rotary_share = defaults.rotary_share ? defaults.rotary_share : 1,
                         .original_context = defaults.longrope_context ? defaults.longrope_context : spec->max_context,
                         .head_dim = head_dim_of(spec, index, by_layer_type),
                         .extends = !by_layer_type || in->override,
                         .spec = spec,
                         .table = &spec->ropes[index]};
    const rope_type *type = &proportional_type;
    TRY(read_options(&rope, &defaults, in));
    TRY(is_proportional ? STATUS_OK : find_type(&type, rope.scaling, defaults.longrope_context && !in->override));
    if (rope.scaling) {
        TRY(check_keys(rope.scaling, type, in->override != NULL, defaults.has_mrope));
    }
    TRY(set_rotary_dim(&rope, is_proportional));
    fill_unscaled(&rope);
    TRY(type->scale ? type->scale(&rope) : STATUS_OK);
    return is_finite(rope.table)
               ? STATUS_OK
               : status_fail(STATUS_INVALID, "the %s rope's factors are so small or large that it overflows",
                             type->name);
}

/* The main rope, whose parameters stand in `parameters`. */
static status fill_main_table(model_spec *spec, const family_config *config, rope_defaults defaults,
                              const json *parameters, bool by_layer_type) {
    const json *override = config->rope_override;
    rope_places places = {config->text, parameters, json_get(config->text, "rope_scaling"), override};
    status error = fill_table(spec, ROPE_MAIN, defaults, &places, by_layer_type);
    return override ? status_context(error, "with the rope_scaling override") : error;
}

status rope_read(model_spec *spec, const family_config *config, rope_defaults defaults) {
    const json *parameters =
        rope_file_scaling(config->text) ? json_get(config->text, "rope_parameters") : defaults.parameters;
    return fill_main_table(spec, config, defaults, parameters, false);
}

status rope_read_score_gain(double *gain, const model_spec *spec, const family_config *config) {
    const json *scaling = config->rope_override ? config->rope_override : rope_file_scaling(config->text);
    const rope_type *type = rope_types;
    double factor = 0, mscale_all_dim = 0;
    TRY(find_type(&type, scaling, false));
    TRY(field_number(&factor, scaling, "factor"));
    TRY(field_number(&mscale_all_dim, scaling, "mscale_all_dim"));
    if (type->scale && mscale_all_dim > 0 && factor == 0) {
        return status_fail(STATUS_INVALID, "%s needs the rope's factor beside its mscale_all_dim", spec->model_type);
    }
    *gain = type->scale ? pow(yarn_gain(factor, mscale_all_dim), 2) : 1;
    return STATUS_OK;
}

const json *rope_file_scaling(const json *text) {
    const json *legacy = json_get(text, "rope_scaling");
    return legacy && legacy->count ? legacy : json_get(text, "rope_parameters");
}

void rope_fill_unscaled(model_spec *spec, double theta, int32_t rotary_dim) {
    spec->ropes[ROPE_MAIN].rotary_dim = rotary_dim;
    fill_unscaled(&(rope_options){.theta = theta, .table = &spec->ropes[ROPE_MAIN]});
}

status rope_read_by_layer_type(model_spec *spec, const family_config *config, double theta, double local_theta,
                               const json *usual_full) {
    const json *parameters = json_get(config->text, "rope_parameters"), *full = json_get(parameters, "full_attention");
    rope_places local = {.parameters = json_get(parameters, "sliding_attention")};
    if (parameters && !full && !local.parameters) {
        return field_refuse(STATUS_INVALID, "rope_parameters", parameters,
                            "%s needs it for full_attention and sliding_attention", spec->model_type);
    }
    TRY(field_number(&local_theta, config->text, "rope_local_base_freq"));
    TRY(status_context(fill_table(spec, ROPE_LOCAL, (rope_defaults){.theta = local_theta}, &local, true),
                       "the rope of layers with a window"));
    TRY(fill_main_table(spec, config, (rope_defaults){.theta = theta}, parameters ? full : usual_full, true));
    /* A short sequence takes the short frequencies in every layer, and only one of these ropes would have any. */
    if (spec->short_context) {
        return status_fail(STATUS_UNSUPPORTED, "longrope is not supported for %s", spec->model_type);
    }
    for (int32_t layer = 0; layer < spec->layer_count; layer++) {
        attention_spec *attention = transformer_attention(spec, layer);
        attention->rope = attention->window ? ROPE_LOCAL : ROPE_MAIN;
    }
    return STATUS_OK;
}
