/* Gemma's call:NAME{key:value}. A result goes into the model's own turn, so the model stops by opening one. */
#include "lib/chat/syntax/family.h"

const call_family family_gemma4 = {
    .name = "gemma4",
    .style = CALL_QUOTED,
    .open = "<|tool_call>",
    .close = "<tool_call|>",
    .head = "call:",
    .head_opens = true,
    .quote = "<|\"|>",
    .think = "<|channel>thought",
    .think_end = "<channel|>",
    .stops = {"<|tool_response>", "<turn|>"},
};

const call_family family_functiongemma = {
    .name = "functiongemma",
    .style = CALL_QUOTED,
    .open = "<start_function_call>",
    .close = "<end_function_call>",
    .head = "call:",
    .quote = "<escape>",
    .stops = {"<start_function_response>"},
};
