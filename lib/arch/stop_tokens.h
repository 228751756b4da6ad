/* The tokens with which a model ends its turn, by the files in its folder. Any thread may call these. */
#pragma once

#include "lib/arch/family.h"
#include "lib/base/vec.h"

/* Adds the end-of-sequence ids of config.json and generation_config.json. If neither has the key, those of
 * config.json's text_config stand in, and then the family's. Ids outside the vocabulary are left out. The caller frees
 * `out`, also after an error. */
MUST_USE status stop_tokens_read(int32_vec *out, const model_family *family, int32_t vocab_size, const char *folder);
/* Adds one id, unless it is there already, or is outside the vocabulary, where the model cannot sample it. */
void stop_tokens_add(int32_vec *tokens, int32_t vocab_size, double id);
