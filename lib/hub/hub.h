/* Turns a model's name into a local folder. A hub id is downloaded into the Hugging Face cache, which huggingface_hub
 * shares, as the usual HF_* variables direct. It blocks, logs its progress and reads the environment: call it from the
 * main thread, before others start. Being killed at any point is harmless, and the next call resumes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/base/status.h"

/* Optional. Called whenever bytes of a batch of files arrive, also through another process that fetches the same.
 * During a pause before a retry, it is called a few times a second with zeros. Its error ends the download. */
typedef struct {
    status (*call)(const void *context, int64_t done_bytes, int64_t total_bytes);
    const void *context;
} hub_watcher;

typedef struct {
    const char *name;     /* a folder, or a hub id such as "owner/model" */
    const char *revision; /* a branch, tag or commit; NULL or empty for "main". A folder has none */
    const char
        *rope_scaling; /* as for model_folder_open, so that a bad one is refused before the weights are fetched */
    bool skip_weights; /* fetch the small files only, for a caller that plans and does not serve */
    /* Optional. Called only when weights are about to be fetched, once `folder` holds the configuration, tokenizer and
     * template. Its error ends the download, and after it no other folder is given. */
    status (*check_small_files)(void *context, const char *folder);
    void *context;
    hub_watcher watcher;
} hub_request;

typedef struct {
    char *folder;    /* absolute, and fixed to one commit; the caller frees it */
    char commit[41]; /* in hexadecimal; empty for a folder */
    /* False only with skip_weights, for a hub id whose weights are not all cached. Then model_folder_open would fail,
     * and model_folder_describe gives the architecture. */
    bool has_weights;
} hub_model;

MUST_USE status hub_resolve(hub_model *out, const hub_request *request);
/* The same for a drafter, which needs no tokenizer, and whose config.json only `check_small_files` checks. A hub id may
 * end in "@REVISION", and `revision` is not used. */
MUST_USE status hub_resolve_drafter(hub_model *out, const hub_request *request);
/* The same for a PEFT adapter, of which only the files that peft_read reads are fetched. A hub id may end in
 * "@REVISION". The caller frees `*folder`. */
MUST_USE status hub_resolve_adapter(char **folder, const char *name, hub_watcher watcher);
