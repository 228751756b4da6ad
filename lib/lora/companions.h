/* The files that a trainer may save beside an adapter, which say how its text becomes tokens and when its turn ends.
 * They are read with the adapter, but understood elsewhere. The texts are their caller's. */
#pragma once

#include "lib/base/str.h"

/* The state file's hashes depend on this order. */
typedef enum {
    COMPANION_TOOL_TEMPLATE,
    COMPANION_TEMPLATE,
    COMPANION_PROCESSOR_TEMPLATE,
    COMPANION_GENERATION_CONFIG,
    COMPANION_SPECIAL_TOKENS,
    COMPANION_TOKENIZER,
    COMPANION_TOKENIZER_CONFIG,
    COMPANION_COUNT,
} companion_file;

typedef struct {
    bool exists[COMPANION_COUNT];
    strbuf texts[COMPANION_COUNT]; /* as file_read_text gives them, but the tokenizer may not be UTF-8 */
} companions;

static inline const char *companion_name(companion_file file) {
    static const char *const names[COMPANION_COUNT] = {
        [COMPANION_TOOL_TEMPLATE] = "additional_chat_templates/tool_use.jinja",
        [COMPANION_TEMPLATE] = "chat_template.jinja",
        [COMPANION_PROCESSOR_TEMPLATE] = "chat_template.json",
        [COMPANION_GENERATION_CONFIG] = "generation_config.json",
        [COMPANION_SPECIAL_TOKENS] = "special_tokens_map.json",
        [COMPANION_TOKENIZER] = "tokenizer.json",
        [COMPANION_TOKENIZER_CONFIG] = "tokenizer_config.json",
    };
    return names[file];
}

/* The largest tokenizers take 33 MiB, and a configuration that lists thousands of added tokens a few. */
static inline size_t companion_max_bytes(companion_file file) {
    return file == COMPANION_TOKENIZER ? 128 << 20 : 16 << 20;
}

static inline void companions_free(companions *self) {
    for (companion_file file = 0; file < COMPANION_COUNT; file++) {
        strbuf_free(&self->texts[file]);
    }
}
