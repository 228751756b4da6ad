/* The operator's settings that the ranks work by. The config holds this struct, the front sends it to every rank as it
 * lies in memory, and the model and the scheduler read it directly. So a new setting takes a field here, a row in
 * daemon/config/keys.c and a new PROTOCOL_VERSION. The nodes of a world must agree on it, unless its row says
 * otherwise.
 *
 * Plain data without pointers, which never changes once the config is loaded: any thread may read it. The config has
 * checked every value against the range in its row. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The values of each enum are in the order of its key's choices. */
typedef enum { PRECISION_FULL, PRECISION_FP8 } precision_choice;
typedef enum { SPECULATION_OFF, SPECULATION_NGRAM, SPECULATION_DRAFTER, SPECULATION_AUTO } speculation_choice;

typedef struct {
    /* [model] */
    int32_t max_context; /* 0: the model's, lowered to what the KV cache holds */
    precision_choice quantization, kv_dtype;

    /* [world] */
    int32_t pipeline_parallel;
    int32_t expert_parallel; /* 0: chosen from the model's shapes */
    uint32_t collectives;    /* a collectives_choice of lib/backend, which proto may not include */
    int32_t join_timeout_seconds, step_timeout_seconds;
    float memory_share; /* of a device's whole memory, for all the ranks on it; 0: what is free */

    /* [scheduler] */
    int32_t max_sequences, max_batch_tokens, kv_cache_mb; /* 0: the backend's default */
    speculation_choice speculation;
    bool prefix_cache;

    /* [lora] */
    bool has_adapters;        /* the ranks keep a pool, since lora.directory is set or an [adapter.NAME] exists */
    uint8_t unused[2];        /* in place of padding, whose bytes would be sent with any value */
    int32_t max_adapter_rank; /* lora.max_rank */
    int32_t max_added_tokens; /* 0: the default for the model's vocabulary */
    int32_t adapter_mb;       /* lora.memory_mb; 0: the backend's default */
} engine_settings;
