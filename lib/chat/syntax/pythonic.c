/* Calls as Python writes them, with keyword arguments. */
#include "lib/chat/syntax/family.h"

/* Llama 3.2 and 4, and ToolACE. */
const call_family family_pythonic = {
    .name = "pythonic",
    .style = CALL_PYTHON,
    .section = "<|python_tag|>",
    .separator = ", ",
    .listed = true,
    .bare = true,
    .stops = {"<|eom_id|>", "<|eom|>"},
};

const call_family family_lfm2 = {
    .name = "lfm2",
    .style = CALL_PYTHON,
    .section = "<|tool_call_start|>",
    .section_end = "<|tool_call_end|>",
    .separator = ", ",
    .listed = true,
    .telltale = "<|tool_call_start|>",
};

const call_family family_olmo3 = {
    .name = "olmo3",
    .style = CALL_PYTHON,
    .section = "<function_calls>",
    .section_end = "</function_calls>",
    .separator = "\n",
};
