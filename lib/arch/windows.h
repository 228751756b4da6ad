/* Which layers attend through a sliding window, by the keys that families use for that. Each reader is called after
 * transformer_repeat_layer, and lets layer_types decide where config.json has it. `usual` is the family's default for
 * sliding_window, or 0 for null. Pure: any thread may call these. */
#pragma once

#include "lib/arch/family.h"

/* sliding_window applies to every layer. */
MUST_USE status windows_read_everywhere(model_spec *spec, const json *text, int32_t usual);
/* The same, for a family whose model in transformers has one mask for all layers. It refuses layer_types that say
 * otherwise, since the file's author and transformers then disagree. */
MUST_USE status windows_read_uniform(model_spec *spec, const json *text, int32_t usual);
/* Only with use_sliding_window, and then to the layers after the first max_window_layers. */
MUST_USE status windows_read_on_request(model_spec *spec, const json *text, int32_t usual);
/* To all layers but the last of each `period`. */
MUST_USE status windows_read_in_turns(model_spec *spec, const json *text, int32_t usual, int32_t period);

/* For a family with a rule of its own. `window` is 0 if none is in use. Without layer_types, it applies to the layers
 * for which `slides` is set. */
MUST_USE status windows_read_size(int32_t *window, const json *text, int32_t usual);
MUST_USE status windows_apply(model_spec *spec, const json *text, int32_t window, const bool slides[MODEL_MAX_LAYERS]);
