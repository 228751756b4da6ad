/* An adapter's own tokenizer, chat template, stop tokens and sampling defaults, made from the files beside it and, for
 * whatever those leave out, from the base's.
 *
 * Trainers copy the same files into every folder, so a library keeps one of each that is in use: adapters with equal
 * files share their settings, and settings with equal tokenizer files share the tokenizer. Settings never change, and
 * last while anyone holds them. Any thread may call these; only tokenizer_library_find blocks. */
#pragma once

#include "daemon/cluster/served_model.h"
#include "lib/lora/peft.h"

typedef struct tokenizer_library tokenizer_library;
typedef struct tokenizer_settings tokenizer_settings;

/* The settings and the model outlive it and all that it gives. `max_bytes` bounds the memory of those. */
__attribute__((returns_nonnull)) tokenizer_library *
tokenizer_library_create(const config *settings, const served_model *model, size_t max_bytes);
/* It is freed once its last settings are released. Accepts NULL. */
void tokenizer_library_close(tokenizer_library *self);

typedef struct {
    tokenizer_settings *settings;    /* held; NULL where they come to the base's */
    size_t new_bytes;                /* about how much memory was taken for what the library did not have yet */
    uint8_t hash[PACKED_HASH_BYTES]; /* of the files, as docs/state.md defines it */
    bool has_files;
} found_settings;

/* `folder` is for messages, and `vocab_size` is that of the adapter's weights. */
MUST_USE status tokenizer_library_find(found_settings *out, tokenizer_library *self, const companions *files,
                                       const char *folder, int32_t vocab_size);

/* These accept NULL, which stands for the base's. */
tokenizer_settings *tokenizer_settings_hold(tokenizer_settings *self);
void tokenizer_settings_release(tokenizer_settings *self);
/* Makes a copy of the base's model into the adapter's. It then borrows from the settings. */
void tokenizer_settings_apply(const tokenizer_settings *self, api_model *model);
/* For a generation with a grammar. */
str tokenizer_settings_lexicon_changes(const tokenizer_settings *self);
