/* Reads a LoRA adapter as PEFT saves it, proves that it fits the base model, and packs it. It blocks, and with DoRA
 * reads the base's matrices on several threads of its own. Any number of threads may call it at once. */
#pragma once

#include <stdatomic.h>

#include "lib/checkpoint/digest.h"
#include "lib/lora/companions.h"
#include "lib/lora/packed.h"

#define PEFT_CONFIG_FILE "adapter_config.json"
#define PEFT_WEIGHTS_FILE "adapter_model.safetensors"
#define PEFT_PICKLE_FILE "adapter_model.bin"
#define PEFT_PICKLE_COMPLAINT                                                                                          \
    "is a PyTorch pickle, which is not supported; load the adapter with PEFT and call save_pretrained, which writes "  \
    "safetensors"

/* What the file system says of a file. While it stays the same, nobody has replaced the file or written to it. */
typedef struct {
    uint64_t device, inode, size, changed_ns;
} peft_file_stamp;

typedef struct {
    peft_file_stamp config, weights, companions[COMPANION_COUNT];
} peft_stamp;

/* BLAKE2b of the two files. The packed adapter's hash also depends on the release and, with DoRA, on the processor, so
 * only these may be stored. */
typedef struct {
    uint8_t config[PACKED_HASH_BYTES], weights[PACKED_HASH_BYTES];
    uint8_t companions[PACKED_HASH_BYTES]; /* peft_read leaves this one to whoever understands those files */
} peft_hashes;

/* DoRA's gains and an adapter's own token rows are worked out from the base's weights, so they suit no others. */
typedef struct {
    bool is_bound;
    peft_hashes hashes; /* only if it is: by these a reading for other weights knows that it has found the same files */
} peft_binding;

typedef struct {
    const char *path; /* the adapter's folder */
    /* If set, nothing outside this folder is read, through ".." or a link either. `path` is then relative to it, or
     * absolute and starts with it. */
    const char *confined_to;
    const architecture *model;
    /* NULL if the base's weights are not at hand. What depends on them is then skipped, and the result is only good for
     * its size. */
    const checkpoint *base;
    digest *base_digest;     /* optional: of the weights that the ranks have, which `base` may no longer hold */
    const char *base_name;   /* for messages */
    const char *base_folder; /* optional: despite `confined_to`, a companion may be a link to its namesake in here */
    bool hides_paths;        /* errors show no path but `path`, and leave the others to the log */
    int32_t max_rank;
    int32_t added_tokens;         /* how many it may have beyond the model's */
    bool rows_in_bf16;            /* the ranks hold whole rows no more exactly, so a wider type would only take room */
    size_t max_bytes;             /* of the result, judged before it is allocated; 0 for PACKED_MAX_BYTES */
    const atomic_bool *cancelled; /* optional: once it is set, the call soon fails */
    /* Optional results, all of the version that was read. The hashes cost a second pass over the files. */
    peft_stamp *stamp;
    peft_hashes *hashes;
    peft_binding *binding;
    companions *companions; /* zeroed; the caller frees them, also after an error */
} peft_request;

/* STATUS_NOT_FOUND means that the folder or its PEFT_CONFIG_FILE does not exist. Errors name files by `path` as it was
 * given, and leave the adapter's name to the caller. A folder that changes meanwhile gives one version or an error. */
MUST_USE status peft_read(packed_adapter *out, const peft_request *request);

/* Opens the files, and reads none. Only `path`, `confined_to` and `base_folder` count. */
peft_stamp peft_stamp_now(const peft_request *request);
bool peft_stamps_equal(const peft_stamp *one, const peft_stamp *other);
