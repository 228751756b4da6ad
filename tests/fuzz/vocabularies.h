/* Two tiny tokenizers that have a token for every byte, so that they lose no text. The caller frees the result. */
#pragma once

#include "lib/text/tokenizer.h"

typedef enum { VOCABULARY_BYTE_LEVEL, VOCABULARY_BYTE_FALLBACK, VOCABULARY_KINDS } vocabulary_kind;

/* Their special tokens are <|start|>, <|end|> and <|unused|>. It writes tokenizer.json into fuzz_folder(). */
tokenizer *fuzz_vocabulary(vocabulary_kind kind);
