/* IBM's Granite 3 and Granite 20B for function calling. Granite 4 has Hermes's syntax. */
#include "lib/chat/syntax/family.h"

const call_family family_granite = {
    .name = "granite",
    .style = CALL_OBJECT,
    .section = "<|tool_call|>",
    .other_section = "<tool_call>", /* Granite 3.1, in ordinary tokens, although its template asks for the first */
    .separator = ", ",
    .listed = true,
    .telltale = "<|tool_call|>",
};

const call_family family_granite_20b = {
    .name = "granite_20b",
    .style = CALL_OBJECT,
    .open = "<function_call> ",
    .separator = "\n",
};
