/* Reads a LoRA adapter as PEFT saves it, proves that it fits the base model, and packs it. It blocks, and with DoRA
 * reads the base's matrices on several threads of its own. Any number of threads may call it at once. */
#pragma once

#include <stdatomic.h>

#include "lib/checkpoint/packed.h"

#define PEFT_CONFIG_FILE "adapter_config.json"
#define PEFT_WEIGHTS_FILE "adapter_model.safetensors"
#define PEFT_PICKLE_FILE "adapter_model.bin"
#define PEFT_PICKLE_COMPLAINT                                                                                          \
    "is a PyTorch pickle, which is not supported; load the adapter with PEFT and call save_pretrained, which writes "  \
    "safetensors"

typedef struct {
    const char *path; /* the adapter's folder */
    /* If set, nothing outside this folder is read, through ".." or a link either. `path` is then relative to it, or
     * absolute and starts with it. */
    const char *confined_to;
    const model_config *config;
    /* NULL if the base's weights are not at hand. What depends on them is then skipped, and the result is only good for
     * its size. */
    const checkpoint *base;
    const uint8_t *base_fingerprint; /* optional: what `base` had when its weights were loaded */
    const char *base_name;           /* for messages */
    int32_t max_rank;
    size_t max_bytes;             /* of the result, judged before any tensor is read; 0 for PACKED_MAX_BYTES */
    const atomic_bool *cancelled; /* optional: once it is set, the call soon fails */
} peft_request;

/* STATUS_NOT_FOUND means that the folder or its PEFT_CONFIG_FILE does not exist. Errors name files by `path` as it was
 * given, and leave the adapter's name to the caller. A folder that changes meanwhile gives one version or an error. */
MUST_USE status peft_read(packed_adapter *out, const peft_request *request);
