/* Finds each module's tensors in an adapter's file, from its header alone. Any thread may call it. */
#pragma once

#include "lib/lora/peft/targets.h"

/* What the file has of the embedding or the head, besides LoRA's factors. Each may be NULL. PEFT saves a matrix whole
 * if it was trained, but also if it was only resized or has LoRA on it, so its rows may well be the base's. */
typedef struct {
    const safetensor *matrix, *bias;
    const safetensor *untrained; /* the matrix from before the training, beside one in modules_to_save */
    const safetensor *trained;   /* a row for each of the options' trained tokens */
} end_tensors;

/* It borrows from the file. */
typedef struct {
    int32_t vocab_size; /* that the adapter was trained with */
    end_tensors ends[END_COUNT];
    bool transposes_stacks; /* see stacked.h */
} peft_tensors;

/* Fails unless the file holds exactly the selected modules' tensors, in their shapes. Gives the modules their types,
 * and their sources their tensors. `added_tokens` is as in peft_request. */
MUST_USE status peft_tensors_find(peft_tensors *out, peft_selection *selection, peft_names *names,
                                  const peft_options *options, const architecture *model, int32_t added_tokens);
