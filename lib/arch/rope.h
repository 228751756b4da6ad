/* The rotary position embedding that a configuration describes. Pure: any thread may call it. */
#pragma once

#include "lib/arch/family.h"
#include "lib/arch/model_config.h"

/* Positions become floats, which count no further. */
enum { ROPE_MAX_POSITIONS = 1 << 24 };

/* Fills rotary_dim and the ropes from head_dim, and raises max_context to what the scaling reaches. `root` holds the
 * text model's keys. `override` replaces its scaling but keeps its rope_theta, and may be NULL. */
MUST_USE status rope_configure(model_config *config, const model_family *kind, const json *root, const json *override);
