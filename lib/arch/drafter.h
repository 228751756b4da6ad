/* From a drafter's config.json to its spec, and what its files call their tensors. spec.h says what each kind computes,
 * and drafters/ has a reader for each.
 *
 * A drafter that is read wrongly changes no answer, and only has its drafts rejected, so nobody would notice the
 * mistake. Hence a key that would change the drafts is either applied or refused by name, as for a model. Pure: any
 * thread may call these. */
#pragma once

#include "lib/arch/family.h"

/* One way in which files name a drafter's tensors. In a name, `@` stands for the layer's number, and each `#` for the
 * next of the tensor's own `numbers`. */
typedef struct {
    drafter_kind kind;
    const name_prefixes *prefixes; /* each form that files have, the usual one first */
    const char *layer;             /* such as "layers.@"; NULL for a kind without layers */
    const module_alias *modules;   /* where the names differ from those of the spec's family */
    /* Of a drafter in its target's files: what the names of its tensors start with, after the prefix. */
    const char *within;
    const char *const *unread; /* patterns for fnmatch of stored tensors that serving does not need; may be NULL */
    const char *token_map;     /* the tensor that maps a reduced vocabulary to the target's, or NULL */
    bool maps_by_offset;       /* its entry i is the token less i */
} drafter_layout;

/* NULL for LAYOUT_FAMILY. */
const drafter_layout *drafter_layout_at(drafter_layout_index index);
/* Such as "EAGLE-3". */
const char *drafter_kind_name(drafter_kind kind);

/* Recognizes the kind from a config.json, fills a zeroed spec, and proves as far as that file can that it fits
 * `target`. Where a kind has several layouts, only the weight files show which one applies. */
MUST_USE status drafter_read(model_spec *spec, const json *root, const model_spec *target);
/* The same for the first MTP layer that the target's own files may hold. STATUS_NOT_FOUND if they cannot. */
MUST_USE status drafter_read_mtp(model_spec *spec, const model_spec *target);
/* The model that config.json says the drafter was trained for, as a string, or NULL. */
const json *drafter_trained_for(const json *root);
