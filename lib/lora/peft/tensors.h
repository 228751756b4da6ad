/* Finds each module's tensors in an adapter's file, from its header alone. Any thread may call it. */
#pragma once

#include "lib/checkpoint/safetensors.h"
#include "lib/lora/packed.h"

/* One module's tensors in the file. The parts of a fused module share them. */
typedef struct {
    const safetensor *a, *b, *magnitudes; /* the last only with DoRA */
} module_tensors;

/* PEFT saves the base's embedding or head whole beside an adapter on it. */
typedef struct {
    const safetensor *stored;
    int32_t tensor; /* an index among the architecture's */
    bool bias;
} base_copy;

/* It borrows from the file. The caller frees both lists, also after an error. */
typedef struct {
    VEC(module_tensors) modules;
    VEC(base_copy) base_copies;
} peft_tensors;

/* The prefixes that the model's modules had when the adapter was trained, which need not be the checkpoint's. */
const name_prefixes *peft_prefixes(const safetensors *file, const architecture *model);

/* Whether the file has factors for the model's head. */
bool peft_stores_head(const safetensors *file, const architecture *model);

/* Fails unless the file holds exactly these modules' tensors, in their shapes. Gives the modules their types. */
MUST_USE status peft_tensors_find(peft_tensors *out, packed_modules *modules, const safetensors *file,
                                  const architecture *model);

/* Without the prefix that PEFT puts before all names: for messages. */
const char *peft_tensor_name(const safetensor *tensor);
