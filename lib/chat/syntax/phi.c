/* Phi-4-mini's own tokens, and the word that vLLM's template for it and FireFunction's ask for instead. */
#include "lib/chat/syntax/family.h"

const call_family family_phi4 = {
    .name = "phi4_mini",
    .style = CALL_OBJECT,
    .section = "<|tool_call|>",
    .section_end = "<|/tool_call|>",
    .separator = ", ",
    .listed = true,
    .telltale = "<|/tool_call|>",
};

/* The bracket is part of the marker, since the word alone is common in Python. */
const call_family family_functools = {
    .name = "functools",
    .style = CALL_OBJECT,
    .section = "functools[",
    .section_end = "]",
    .separator = ", ",
};
