/* An adapter's tensors by their names. The index borrows from the file, and belongs to the thread that made it. */
#pragma once

#include "lib/arch/tensors.h"
#include "lib/base/map.h"
#include "lib/checkpoint/safetensors.h"

/* PEFT puts this before the name that a module has in the model. */
#define PEFT_PREFIX "base_model.model."

typedef struct {
    const safetensors *file;
    /* Those that the model's modules had when the adapter was trained, which need not be the checkpoint's. */
    const name_prefixes *prefixes;
    map unclaimed;
    strbuf name; /* the last that was looked up */
} peft_names;

/* The caller frees the index, also after an error. */
MUST_USE status peft_names_init(peft_names *self, const safetensors *file, const architecture *model);
/* Accepts a zeroed index. */
void peft_names_free(peft_names *self);

/* Whether the tensor `module`.`suffix` is there and not yet claimed. */
bool peft_names_has(peft_names *self, const module_name *module, const char *suffix);
/* Whether either factor of a linear module is there and not yet claimed. */
bool peft_names_has_factor(peft_names *self, const module_name *module);
/* The tensor `module`.`suffix`, or NULL. Each can be claimed once. */
const safetensor *peft_names_claim(peft_names *self, const module_name *module, const char *suffix);
/* The first tensor of the text model that nobody has claimed, or NULL. */
const safetensor *peft_names_stray(const peft_names *self, const architecture *model);

/* Of a claimed tensor, without PEFT_PREFIX: for messages. */
const char *peft_tensor_name(const safetensor *tensor);
