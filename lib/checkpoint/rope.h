/* The rotary position embedding that a configuration describes. Pure: any thread may call it. */
#pragma once

#include "lib/base/json.h"
#include "lib/checkpoint/model_config.h"

/* Positions become floats, which count no further. */
enum { ROPE_MAX_POSITIONS = 1 << 24 };

/* Fills rope_frequencies and rope_scale from head_dim, and raises max_context to what the scaling reaches. `root` is
 * config.json. `override` replaces its scaling but keeps its rope_theta, and may be NULL. */
MUST_USE status rope_configure(model_config *config, const json *root, const json *override);
