/* Which of a model's matrices an adapter's options select, and at what rank and scale, by PEFT's rules. Any thread may
 * call it.
 *
 * The same options select different things in different versions of transformers. In version 4, most routers and each
 * expert's projections are linear modules, which target_modules selects. In version 5 they are parameters, which only
 * target_parameters does, and all of a layer's experts are stacked in one. The options do not say which version it was,
 * so target_modules selects a router or an expert only if the file has factors for it. */
#pragma once

#include "lib/lora/packed.h"
#include "lib/lora/peft/names.h"
#include "lib/lora/peft/options.h"

typedef enum {
    FACTORS_OF_MODULE,     /* of one of the model's modules, which may be fused */
    FACTORS_OF_ONE_EXPERT, /* of a module that has one matrix of one expert */
    FACTORS_STACKED,       /* of a parameter that has all of a layer's experts; see stacked.h */
} factors_form;

/* Where a packed module comes from. The parts of a fused module, and stacked experts, all have the same. */
typedef struct {
    module_name name; /* in the file */
    factors_form form;
    /* peft_tensors_find fills in these. */
    const safetensor *a, *b, *magnitudes; /* the last only with DoRA */
} module_source;

/* Two lists of one length. The caller frees both, also after an error. */
typedef struct {
    packed_modules modules;
    VEC(module_source) sources;
} peft_selection;

/* Works out which of the embedding and the head are saved whole or have trained tokens. It comes first. */
MUST_USE status peft_settle_ends(peft_options *options, const architecture *model, peft_names *names);
/* Clears `ties_head` unless the embedding and the head were trained with the same factors. It comes before
 * peft_targets. */
MUST_USE status peft_settle_tie(peft_options *options, const architecture *model, peft_names *names);

/* The modules have their shapes and scales, but no types or offsets yet. There may be none. */
MUST_USE status peft_targets(peft_selection *out, const peft_options *options, const architecture *model,
                             peft_names *names, int32_t max_rank);
