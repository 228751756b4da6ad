/* Whether new weights can stand in for those that the daemon started with. A request may be parsed before an update and
 * run after it, so all that the front has made of the model's files must hold for both versions. Each error names the
 * difference and the remedy. Internal to served_model.c; any thread may call these. */
#pragma once

#include "daemon/cluster/served_model.h"

MUST_USE status update_check_spec(const model_spec *next, const model_spec *served);

/* Of the files that tokenizer_load reads. It takes milliseconds, where parsing them takes tenths of a second. */
uint64_t update_check_hash_tokenizer(const char *folder);
/* These two pass a folder that lacks such files. Files that are spelt differently pass if they mean the same. */
MUST_USE status update_check_tokenizer(const tokenizer *served, const char *folder);
MUST_USE status update_check_template(const chat_template *served, const char *folder);

/* The rest, once `next` has its checkpoint, stop tokens and embedder. */
MUST_USE status update_check_opened(const served_model *next, const config *settings);
