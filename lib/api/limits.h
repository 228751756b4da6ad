/* What one request may ask for. Each is above real use, and docs/api.md lists them. */
#pragma once

#include "lib/chat/limits.h"

enum {
    API_MAX_JSON_VALUES = CHAT_MAX_JSON_VALUES,
    API_MAX_ADAPTER_NAME_BYTES = 255,
    API_MAX_ADAPTER_PATH_BYTES = 4095,
    API_MAX_TOOLS = 1024,
    API_MAX_TOOL_NAME_BYTES = CHAT_MAX_TOOL_NAME_BYTES,
    API_MAX_N = 128,
    API_MAX_CHOICES = 2048, /* prompts times n */
    API_MAX_STOP_STRINGS = 128,
    API_MAX_STOP_BYTES = 4096, /* of each */
    API_MAX_STOP_TOKENS = 512,
    API_MAX_BAD_WORDS = 2048,
    API_MAX_BAD_WORD_BYTES = 1024,     /* of each */
    API_MAX_BAD_WORD_TOKENS = 1 << 15, /* of both spellings of all, and one more for each */
    API_MAX_TOKENS = 1 << 23,          /* prompt and max_tokens, summed over the choices */
    API_MAX_ALTERNATIVES = 1 << 24,    /* top logprobs, summed over the tokens of every choice */
    API_MAX_GRAMMAR_BYTES = 1 << 25,   /* of its source, summed over the choices */
    API_MAX_TOKENIZED = 1 << 22,       /* tokens in a reply of /tokenize */
    API_MAX_DETOKENIZED = 1 << 24,     /* bytes of text in a reply of /detokenize */
};
