#include "lib/arch/drafter.h"

#include <stdlib.h>
#include <string.h>

#include "lib/arch/drafters/readers.h"
#include "lib/base/json_fields.h"

/* Models with one tokenizer pad its vocabulary differently, such as Qwen2.5 to 151,936 or 152,064 rows. */
enum { MAX_VOCABULARY_PADDING = 1024 };

#define SUPPORTED_KINDS "EAGLE-3, DFlash, Medusa, ReDrafter, a small model, and the MTP layer in the model's own files"

static const drafter_layout *const layouts[LAYOUT_COUNT] = {
    [LAYOUT_MTP_DEEPSEEK] = &mtp_deepseek_layout,
    [LAYOUT_MTP_QWEN] = &mtp_qwen_layout,
    [LAYOUT_EAGLE3] = &eagle3_layout,
    [LAYOUT_EAGLE3_NUMBERED] = &eagle3_numbered_layout,
    [LAYOUT_DFLASH] = &dflash_layout,
    [LAYOUT_MEDUSA] = &medusa_layout,
    [LAYOUT_MEDUSA_VLLM] = &medusa_vllm_layout,
    [LAYOUT_MEDUSA_VLLM_SHARED] = &medusa_vllm_shared_layout,
    [LAYOUT_REDRAFTER] = &redrafter_layout,
};

/* The class's name in `architectures` or the algorithm's in speculators_model_type contains one of these, in any case.
 * The first row that matches decides, so a variant stands before what it is derived from. */
static const struct {
    const char *word;
    drafter_kind kind;
    const char *unsupported; /* what it is, if `kind` is DRAFTER_NONE */
} known_names[] = {
    {"DFlash2", DRAFTER_NONE, "DFlash 2"},
    {"DSpark", DRAFTER_NONE, "DSpark"},
    {"DFlash", DRAFTER_DFLASH, NULL},
    {"PEagle", DRAFTER_NONE, "P-EAGLE"},
    {"Eagle3", DRAFTER_EAGLE3, NULL},
    {"Eagle", DRAFTER_NONE, "EAGLE-1 or EAGLE-2"},
    {"Medusa", DRAFTER_MEDUSA, NULL},
    {"NextN", DRAFTER_NONE, "an MTP layer in a checkpoint of its own"},
    {"MTP", DRAFTER_NONE, "an MTP layer in a checkpoint of its own"},
    {"Assistant", DRAFTER_NONE, "Gemma 4's assistant"},
    {"MLPSpeculator", DRAFTER_NONE, "an MLP speculator"},
};

const drafter_layout *drafter_layout_at(drafter_layout_index index) {
    return layouts[index];
}

const char *drafter_kind_name(drafter_kind kind) {
    static const char *const names[] = {
        [DRAFTER_NONE] = "none",           [DRAFTER_MODEL] = "small model", [DRAFTER_MTP] = "MTP",
        [DRAFTER_EAGLE3] = "EAGLE-3",      [DRAFTER_DFLASH] = "DFlash",     [DRAFTER_MEDUSA] = "Medusa",
        [DRAFTER_REDRAFTER] = "ReDrafter",
    };
    return names[kind];
}

/* Leaves `*kind` alone if the name says nothing. */
static status recognize_name(drafter_kind *kind, const char *key, const json *name) {
    for (size_t i = 0; i < COUNT_OF(known_names) && json_is(name, JSON_STRING); i++) {
        if (strcasestr(name->text.ptr, known_names[i].word)) {
            *kind = known_names[i].kind;
            return *kind ? STATUS_OK
                         : field_refuse(STATUS_UNSUPPORTED, key, name,
                                        "that is %s. The supported drafters are " SUPPORTED_KINDS,
                                        known_names[i].unsupported);
        }
    }
    return STATUS_OK;
}

/* The authors of EAGLE-3 name the class LlamaForCausalLM, and those of Medusa none, so there only the keys tell. */
static drafter_kind recognize_keys(const json *root) {
    const json *type = json_get(root, "model_type");
    if (json_get(root, "dflash_config")) {
        return DRAFTER_DFLASH;
    }
    if (json_get(root, "draft_vocab_size") || json_get(root, "eagle_config")) {
        return DRAFTER_EAGLE3;
    }
    if (json_get(root, "medusa_num_heads") || json_is_text(type, "medusa")) {
        return DRAFTER_MEDUSA;
    }
    return json_is_text(type, "recurrent_drafting_drafter") ? DRAFTER_REDRAFTER : DRAFTER_MODEL;
}

static status recognize(drafter_kind *kind, const json *root) {
    const json *algorithm = json_get(root, "speculators_model_type");
    *kind = algorithm ? DRAFTER_NONE : recognize_keys(root);
    TRY(algorithm ? recognize_name(kind, "speculators_model_type", algorithm)
                  : recognize_name(kind, "architectures", drafter_class(root)));
    if (algorithm && *kind != DRAFTER_EAGLE3 && *kind != DRAFTER_DFLASH) {
        return field_refuse(STATUS_UNSUPPORTED, "speculators_model_type", algorithm,
                            "only eagle3 and dflash are supported");
    }
    return STATUS_OK;
}

static status read_small_model(model_spec *spec, const json *root, const model_spec *target) {
    TRY(family_read(spec, root, NULL));
    if (abs(spec->vocab_size - target->vocab_size) > MAX_VOCABULARY_PADDING) {
        return status_fail(STATUS_INVALID,
                           "its vocabulary has %d tokens, but the model's has %d; a small model must have the model's "
                           "tokenizer",
                           spec->vocab_size, target->vocab_size);
    }
    if (spec->embedding.positions && spec->embedding.positions < target->max_context) {
        return status_fail(STATUS_UNSUPPORTED, "it has learned only %d positions, but the model's context has %d",
                           spec->embedding.positions, target->max_context);
    }
    spec->drafter.head_tokens = spec->vocab_size;
    return STATUS_OK;
}

/* A drafter follows its target to the end of the context. Beyond its own, its drafts only get worse. The scheduler
 * heeds only the target's switch of longrope's frequencies, so a drafter with another switch keeps the short ones. */
static status adapt_to_target(model_spec *spec, const model_spec *target) {
    spec->drafter.target_size = target->hidden_size;
    spec->max_context = target->max_context;
    if (spec->short_context && spec->short_context != target->short_context) {
        rope_spec *rope = &spec->ropes[ROPE_MAIN];
        memcpy(rope->frequencies, rope->short_frequencies, sizeof rope->frequencies);
        spec->short_context = 0;
    }
    if (spec->layer_count + target->layer_count > MODEL_MAX_LAYERS) {
        return status_fail(STATUS_LIMIT, "its %d layers and the model's %d are more than %d in all", spec->layer_count,
                           target->layer_count, MODEL_MAX_LAYERS);
    }
    return STATUS_OK;
}

static status read_kind(model_spec *spec, const json *root, const model_spec *target) {
    switch (spec->drafter.kind) {
    case DRAFTER_EAGLE3:
        return eagle3_read(spec, root, target);
    case DRAFTER_DFLASH:
        return dflash_read(spec, root, target);
    case DRAFTER_MEDUSA:
        return medusa_read(spec, root, target);
    case DRAFTER_REDRAFTER:
        return redrafter_read(spec, root, target);
    default:
        return read_small_model(spec, root, target);
    }
}

status drafter_read(model_spec *spec, const json *root, const model_spec *target) {
    TRY(recognize(&spec->drafter.kind, root));
    TRY(read_kind(spec, root, target));
    return adapt_to_target(spec, target);
}

status drafter_read_mtp(model_spec *spec, const model_spec *target) {
    spec->drafter.kind = DRAFTER_MTP;
    TRY(mtp_read(spec, target));
    return adapt_to_target(spec, target);
}

const json *drafter_trained_for(const json *root) {
    const json *name = json_get(json_get(json_get(root, "speculators_config"), "verifier"), "name_or_path");
    name = name ? name : json_get(root, "base_model_name_or_path");
    return json_is(name, JSON_STRING) ? name : NULL;
}
