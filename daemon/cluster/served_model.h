/* A model's open files and parsed settings, as both serving and `lockstepd check` need it. The caller owns the struct
 * and closes it; in between it does not change, so any thread may read it.
 *
 * Each version of the weights is one served_model. All later versions borrow the tokenizer and the chat template of the
 * first, which therefore outlives them, though it may give up its weights. */
#pragma once

#include <stdatomic.h>

#include "daemon/cluster/served_drafter.h"
#include "daemon/config/config.h"
#include "daemon/rank/model_files.h"
#include "lib/api/model.h"
#include "lib/chat/format.h"
#include "lib/checkpoint/digest.h"

/* What weight_check.h remembers of a version from one check to the next. Only the loop's thread may touch it. */
typedef struct {
    bool is_announced;
    bool is_spent; /* `digest` was read for an earlier start of ranks, or for none, and proves nothing of the next */
} reading_notes;

typedef struct served_model {
    const struct served_model *first; /* NULL if this is the first version */
    uint64_t number;                  /* 0 for the first version */
    char *folder;                     /* on this machine: the configured one, or a snapshot in the hub's cache */
    architecture *architecture;       /* from config.json, and corrected from the weight files if they are at hand */
    checkpoint *checkpoint;           /* with its drafter's */
    served_drafter drafter;
    /* The first reading of the weights, which says what they must be from then on. served_model_open starts it, and
     * does not wait for it. NULL after served_model_inspect. */
    digest *digest;
    reading_notes *notes;
    /* What the operator is shown, in hexadecimal. Both are set by the time that the ranks are first ready. */
    char commit[41];          /* of the hub's repository; empty for a folder */
    const char *content_hash; /* of the checkpoint's bytes; `digest` fills it in when it is over */
    model_files rank_files;   /* none after served_model_inspect */
    tokenizer *tokenizer;
    uint64_t tokenizer_hash;       /* of files that are known to give it */
    chat_template *chat_template;  /* also if the model has none: then rendering says so */
    chat_format chat;              /* what was learnt from those two; only in the first version */
    int32_vec stop_tokens;         /* the checkpoint's end-of-sequence ids, and the tokenizer's eos_token */
    const json *generation_config; /* the model's, the settings' replacement, or NULL */
    strbuf sampling_defaults;      /* what requests take from it, in words; empty if nothing */
    api_embedder embedder;
    arena pool;
} served_model;

/* Blocks while a hub id downloads. A configuration, tokenizer or template that cannot be used is refused before any
 * weights are fetched. An error leaves nothing to close. */
MUST_USE status served_model_open(served_model *out, const config *settings);
/* As served_model_open, but fetches no weights. If they are not at hand, there is no checkpoint and no stop token. */
MUST_USE status served_model_inspect(served_model *out, const config *settings);

typedef struct {
    const served_model *first;
    const char *path, *revision; /* as model.path and model.revision */
    uint64_t number;
    uint64_t tokenizer_hash;      /* optional: of an earlier update, whose tokenizer files need no second parsing */
    const atomic_bool *cancelled; /* optional: it ends a download */
} model_update;

/* As served_model_open, for a later version. It refuses one that requests for the first would not suit, and names the
 * difference. The folder needs no tokenizer, template or generation config. */
MUST_USE status served_model_open_update(served_model *out, const config *settings, const model_update *update);
/* Closes the weight files and frees the digest, with `content_hash`. Other threads may go on reading the rest. */
void served_model_close_weights(served_model *self);
void served_model_close(served_model *self);

/* A hub_watcher that tells systemd of the progress. Its context is NULL, or an atomic_bool that ends the download. */
MUST_USE status served_model_watch_download(const void *cancelled, int64_t done_bytes, int64_t total_bytes);
