/* Reads adapters under the operator's settings, for serving and for `lockstepd check`: it finds the folder, has it
 * validated and packed, and refuses what the pool could never hold. A reader borrows the settings and the model and
 * does not change, so any number of threads may use it. Every call blocks. */
#pragma once

#include <stdatomic.h>

#include "daemon/cluster/adapters/tokenizer_settings.h"
#include "daemon/cluster/placement.h"
#include "daemon/cluster/served_model.h"
#include "lib/lora/peft.h"
#include "lib/model/budget.h"

typedef struct {
    const config *settings;
    const char *base_folder; /* of the first version, whose tokenizer is served */
    backend_kind backend;
    shard_grid grid;
    int32_t pool_units;
    size_t host_bytes;          /* lora.host_memory_mb, or its default */
    tokenizer_library *library; /* it changes, under its own lock */
    /* A copy of the reader may have its own of these three. */
    const served_model *model;    /* the version of the weights to read for */
    const atomic_bool *cancelled; /* optional: once it is set, reads soon fail */
    bool hides_paths;             /* errors show no path but the one that was asked for */
} adapter_reader;

/* What is kept of an adapter whose bytes suit only one version of the weights, to read it again for another. */
typedef struct {
    uint64_t version; /* the served_model's number */
    peft_hashes hashes;
    bool is_confined;
    char folder[];
} base_binding;

typedef struct {
    packed_adapter packed;
    base_binding *binding; /* NULL if it suits every version */
    int32_t units;         /* that it takes in each rank's pool */
    peft_stamp stamp;
    found_settings beside;
    uint8_t identity[PACKED_HASH_BYTES]; /* the packed hash, joined with that of the files beside it if there are any */
} adapter_content;

/* Keeps only the stamp and the identity. */
void adapter_content_free(adapter_content *self);

/* Fails if lora.directory is set and is no folder. */
MUST_USE status adapter_reader_init(adapter_reader *out, const config *settings, const served_model *model,
                                    const placement *ranks);
/* Once no thread uses it or a copy. Accepts a zeroed reader. */
void adapter_reader_free(adapter_reader *self);

/* Errors name the adapter, and are STATUS_NOT_FOUND if its folder holds none. This one may download. If its files still
 * have the stamp `known`, which may be NULL, they are not read, and `out` gets nothing but that stamp. */
MUST_USE status adapter_read_configured(adapter_content *out, const adapter_reader *self, const config_adapter *wanted,
                                        const peft_stamp *known);
/* Reads nothing outside lora.directory, where a relative `path` starts. `hashes` may be NULL. */
MUST_USE status adapter_read_confined(adapter_content *out, const adapter_reader *self, const char *name,
                                      const char *path, peft_hashes *hashes);
/* For the reader's version, the bytes of an adapter that was read for another. It fails unless the files are still the
 * same. `out` gets only `packed` and `units`. */
MUST_USE status adapter_read_again(adapter_content *out, const adapter_reader *self, const char *name,
                                   const base_binding *binding);
/* The stamp that reading it now would give. */
peft_stamp adapter_stamp_confined(const adapter_reader *self, const char *path);

/* Whether `name` is that of a folder directly in lora.directory which holds an adapter, good or bad. Hidden folders and
 * links that lead out do not count. */
bool adapter_is_in_directory(const adapter_reader *self, const char *name);
/* Where `path` leads, compared with the folder `name` in lora.directory. */
typedef enum { ADAPTER_IS_FOLDER, ADAPTER_INSIDE_FOLDER, ADAPTER_ELSEWHERE } adapter_place;
adapter_place adapter_place_of(const adapter_reader *self, const char *path, const char *name);
