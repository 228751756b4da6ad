/* Kimi K2 and later. The model writes no name but the call's id, functions.NAME:N. */
#include "lib/chat/syntax/family.h"

const call_family family_kimi = {
    .name = "kimi_k2",
    .style = CALL_JSON,
    .section = "<|tool_calls_section_begin|>",
    .section_end = "<|tool_calls_section_end|>",
    .open = "<|tool_call_begin|>",
    .close = "<|tool_call_end|>",
    .head = "functions.",
    .middle = ":" CALL_NUMBER "<|tool_call_argument_begin|>",
    .numbered = true,
};
