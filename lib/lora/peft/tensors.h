/* Finds each module's tensors in an adapter's file, from its header alone. Any thread may call it. */
#pragma once

#include "lib/checkpoint/safetensors.h"
#include "lib/lora/packed.h"

typedef struct {
    const safetensor *a, *b, *magnitudes; /* the last only with DoRA */
    int32_t first_output;                 /* in b and magnitudes, which the parts of a fused matrix share */
} module_tensors;

/* It borrows from the file. The caller frees `modules`, also after an error. */
typedef struct {
    VEC(module_tensors) modules;
    const safetensor *base_copies[TENSOR_HEAD + 1]; /* of the whole embedding and head; NULL where there is none */
} peft_tensors;

/* The names that the model's modules had when the adapter was trained. */
module_naming peft_naming(const safetensors *file, const model_config *config);

/* Fails unless the file holds exactly these modules' tensors, in their shapes. Gives the modules their types. */
MUST_USE status peft_tensors_find(peft_tensors *out, packed_modules *modules, const safetensors *file,
                                  const model_config *config);

/* Without the prefix that PEFT puts before all names: for messages. */
const char *peft_tensor_name(const safetensor *tensor);
