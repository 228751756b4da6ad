/* Each kind's reader and layouts, for the tables in drafter.c, and what the readers share. A reader fills a spec that
 * is zeroed but for its kind. Pure: any thread may call these. */
#pragma once

#include "lib/arch/drafter.h"

MUST_USE status mtp_read(model_spec *spec, const model_spec *target);
MUST_USE status eagle3_read(model_spec *spec, const json *root, const model_spec *target);
MUST_USE status dflash_read(model_spec *spec, const json *root, const model_spec *target);
MUST_USE status medusa_read(model_spec *spec, const json *root, const model_spec *target);
MUST_USE status redrafter_read(model_spec *spec, const json *root, const model_spec *target);

extern const drafter_layout mtp_deepseek_layout, mtp_qwen_layout, eagle3_layout, eagle3_numbered_layout, dflash_layout,
    medusa_layout, medusa_vllm_layout, medusa_vllm_shared_layout, redrafter_layout;

/* For EAGLE-3's and DFlash's layouts. */
extern const name_prefixes drafter_prefixes[];
extern const char *const drafter_training_tensors[];

/* The first of `architectures`, or NULL. */
const json *drafter_class(const json *root);
/* Where the keys of the layers are. The library speculators nests them, and other files are flat. */
const json *drafter_layer_keys(const json *root);

/* Fails if `keys` has `key`, and that is not the model's value. `what` names it, such as "hidden size". */
MUST_USE status drafter_expect(const json *keys, const char *key, int32_t of_target, const char *what);
/* Fails if `keys` has the switch `key`, and that is not `supported`. */
MUST_USE status drafter_expect_switch(const json *keys, const char *key, bool supported);
/* For a kind without layers: the sizes are the target's, and config.json may only repeat them. */
MUST_USE status drafter_take_sizes(model_spec *spec, const json *root, const model_spec *target);
/* How many of the target's tokens its head has, by `key`. */
MUST_USE status drafter_read_head_tokens(model_spec *spec, const json *root, const char *key);

/* Llama's layers, with Qwen3's norms of queries and keys if `has_head_norms`, and all else that EAGLE-3 and DFlash
 * share: the sizes, the reduced vocabulary and the recommended number of drafts. */
MUST_USE status drafter_read_layers(model_spec *spec, const json *root, const model_spec *target, bool has_head_norms);

/* How a list of taps counts the target's layers. */
typedef enum { TAPS_ENTER, TAPS_LEAVE } tap_counting;

/* `list` is a member of an object. */
MUST_USE status drafter_read_taps(model_spec *spec, const json *list, tap_counting counting, const model_spec *target);
/* The residuals that enter layers 2, L/2 and L-3, as in EAGLE-3's paper. `key` is the one that would name others. */
MUST_USE status drafter_usual_taps(model_spec *spec, const char *key, const model_spec *target);
