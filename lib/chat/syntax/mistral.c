/* Mistral's two syntaxes: a JSON list up to its tokenizer's version 7, and one marker for each call from version 11. */
#include "lib/chat/syntax/family.h"

const call_family family_mistral = {
    .name = "mistral",
    .style = CALL_OBJECT,
    .section = "[TOOL_CALLS]",
    .separator = ", ",
    .listed = true,
    .short_ids = true,
};

const call_family family_mistral_args = {
    .name = "mistral_args",
    .style = CALL_JSON,
    .open = "[TOOL_CALLS]",
    .id = "[CALL_ID]",
    .middle = "[ARGS]",
    .short_ids = true,
};
