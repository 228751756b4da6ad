/* Finds each module's tensors in an adapter's file, from its header alone. Any thread may call it. */
#pragma once

#include "lib/lora/peft/targets.h"

/* PEFT saves the base's embedding or head whole beside an adapter on it. */
typedef struct {
    const safetensor *stored;
    int32_t tensor; /* an index among the architecture's */
    bool bias;
} base_copy;

/* It borrows from the file. The caller frees the list, also after an error. */
typedef struct {
    VEC(base_copy) base_copies;
    bool transposes_stacks; /* see stacked.h */
} peft_tensors;

/* Fails unless the file holds exactly the selected modules' tensors, in their shapes. Gives the modules their types,
 * and their sources their tensors. */
MUST_USE status peft_tensors_find(peft_tensors *out, peft_selection *selection, peft_names *names,
                                  const peft_options *options, const architecture *model);
