/* A family is one `model_type` of transformers: how its config.json becomes a spec, and what its checkpoints call their
 * tensors. Each has a file in families/ and a row in families/table.h. All of this is static, for any thread. */
#pragma once

#include "lib/arch/spec.h"
#include "lib/base/json.h"

enum { FAMILY_MAX_STOP_TOKENS = 4 };

typedef struct {
    const json *root; /* config.json */
    /* The keys of the text model. They are `root` itself, unless the checkpoint holds other models too; then they are
     * its text_config, which may be NULL. */
    const json *text;
    const json *rope_override; /* the operator's replacement for the rope's scaling, or NULL */
} family_config;

typedef struct {
    const char *role;   /* as a block declares it, or "layers" for the list of layers */
    const char *module; /* its name within the layer, or within the model */
} module_alias;

/* What stands before the modules' names. */
typedef struct {
    const char *body; /* before all but the head's, such as "model." */
    const char *head;
} name_prefixes;

/* How a tensor that holds an unquantized matrix for every expert is stored. */
typedef enum {
    EXPERTS_PLAIN,      /* [experts, outputs, inputs] */
    EXPERTS_TRANSPOSED, /* [experts, inputs, outputs] */
    EXPERTS_BY_SHAPE,   /* either, as the shapes of the checkpoint's experts show */
} experts_layout;

/* Each list ends with a zeroed entry, and may be NULL. */
typedef struct {
    const char *model_type;
    const char *architecture;       /* the class that config.json's `architectures` may name */
    const char *other_architecture; /* another name of that class, or NULL */
    /* Fills a zeroed spec, with transformers' defaults for what the file leaves out. A key that would change the result
     * is either applied or refused by name. */
    status (*read)(model_spec *spec, const family_config *config);
    int32_t stop_tokens[FAMILY_MAX_STOP_TOKENS]; /* transformers' default for eos_token_id */
    const char *const *stop_names;               /* of tokens that end a reply even where the files do not list them */

    const module_alias *modules; /* where the names differ from Llama's; roles that have one name are fused */
    /* `modules` has the names of transformers' model in memory, which adapters use. These are the names that files may
     * have instead, since transformers converts them as it loads. A `*` stands for an expert's number. */
    const module_alias *file_modules;
    const name_prefixes *prefixes; /* each form that files have, the usual one first; by default Llama's */
    /* The prefixes of other models in the same files, such as one for images, whose tensors are not read. A family that
     * has such models keeps the keys of the text model in text_config. */
    const char *const *foreign_prefixes;
    const char *const *unread_prefixes; /* more such prefixes, which say nothing of where the keys are */
    const char *const *buffer_suffixes; /* of stored tensors that follow from config.json, and are not read */
    const char *const *lora_targets;    /* PEFT's default for target_modules; by default q_proj and v_proj */
    drafter_layout_index mtp_layout;    /* of the MTP layer that its files may hold; 0 if none is read */
    experts_layout fused_experts;
    bool alternates_gate_and_up; /* a module that fuses an expert's gate and up has their rows in turn */
    bool transposes_layers;      /* the layers' matrices are stored as [inputs, outputs] */
    bool norms_add_one;          /* a norm multiplies by one plus its stored weight */
} model_family;

/* For a family that holds its text model beside one for images, as transformers' LLaVA does. transformers has saved
 * both models under two different prefixes, and an adapter may also have been made for the text model alone. */
extern const name_prefixes family_llava_prefixes[];
extern const char *const family_llava_image_prefixes[];
/* The same for Qwen's models that see images. */
extern const name_prefixes family_qwen_vl_prefixes[];
extern const char *const family_qwen_vl_image_prefixes[];
/* The `file_modules` of Mixtral, and of families that have kept its names. */
extern const module_alias family_mixtral_file_modules[];

/* NULL for an unknown model_type. */
const model_family *family_named(str model_type);
/* Finds the family of a config.json, and has it fill a spec that is zeroed but for `head.optional`. `rope_override` may
 * be NULL. */
MUST_USE status family_read(model_spec *spec, const json *root, const json *rope_override);
/* Whether config.json's `architectures` names the family's class without the head. */
bool family_is_bare(const model_family *self, const json *root);

/* The module that has a role in one such list, or NULL. */
const char *family_find_module(const module_alias *modules, const char *role);
/* The name of the module that has a role. A role that Llama and Qwen lack must be among the family's `modules`. */
const char *family_module(const model_family *self, const char *role);
/* Counting `form` from 0, each other name under which files may have that role, and then NULL. */
const char *family_file_module(const model_family *self, const char *role, int32_t form);
const name_prefixes *family_prefixes(const model_family *self);
