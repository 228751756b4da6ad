/* The rotary position embeddings that a configuration describes. Each reader is called after transformer_read, since it
 * needs the head size, and raises the spec's max_context to what the scaling reaches. The operator's override replaces
 * the scaling of ROPE_MAIN, and keeps its rope_theta. Pure: any thread may call these. */
#pragma once

#include "lib/arch/family.h"

/* Positions become floats, which count no further. */
enum { ROPE_MAX_POSITIONS = 1 << 24 };

typedef struct {
    double theta;        /* the default for rope_theta */
    double rotary_share; /* that for partial_rotary_factor; 0 if the family always turns the whole head */
    /* If set, it is the default original context, and "su" and "yarn" in the file are old names of longrope. */
    int32_t longrope_context;
    /* The family's rope also has keys that share its pairs among time, height and width. A token of text has one
     * position on all three axes, so those keys change nothing, and an override may have them. */
    bool has_mrope;
    const json *parameters; /* the default for rope_parameters, if the file has no rope_scaling either; may be NULL */
} rope_defaults;

/* Fills ROPE_MAIN from rope_parameters, rope_scaling and the keys at the top level. */
MUST_USE status rope_read(model_spec *spec, const family_config *config, rope_defaults defaults);
/* After rope_read: by how much DeepSeek's attention multiplies its scores, to make up for the scaling. */
MUST_USE status rope_read_score_gain(double *gain, const model_spec *spec, const family_config *config);
/* The object in which the file has the scaling of its one rope, or NULL. */
const json *rope_file_scaling(const json *text);
/* Fills ROPE_MAIN without scaling, for a family that has none of those keys. `rotary_dim` is even, and fits a head. */
void rope_fill_unscaled(model_spec *spec, double theta, int32_t rotary_dim);
/* For a family whose rope_parameters has one rope for each type of layer, after its windows are read. It also fills
 * ROPE_LOCAL, and gives that to the layers with a window. The file's max_position_embeddings counts the scaling
 * already. Each rope has the head size of its layers, and may have the type "proportional". `usual_full` is NULL, or
 * the parameters of the layers without a window in a file that has no rope_parameters. */
MUST_USE status rope_read_by_layer_type(model_spec *spec, const family_config *config, double theta, double local_theta,
                                        const json *usual_full);
