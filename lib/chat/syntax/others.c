/* Makers who have one syntax each, which is JSON between markers of their own. */
#include "lib/chat/syntax/family.h"

/* What a model without a syntax is held to when a call is required. */
const call_family family_plain = {.name = "json", .style = CALL_OBJECT, .separator = "\n", .bare = true};

/* Also Hunyuan's. */
const call_family family_apriel = {
    .name = "apriel",
    .style = CALL_OBJECT,
    .section = "<tool_calls>",
    .section_end = "</tool_calls>",
    .separator = ", ",
    .listed = true,
};

const call_family family_nemotron = {
    .name = "nemotron_v2",
    .style = CALL_OBJECT,
    .section = "<TOOLCALL>",
    .section_end = "</TOOLCALL>",
    .separator = ", ",
    .listed = true,
};

const call_family family_cohere = {
    .name = "cohere",
    .style = CALL_OBJECT,
    .section = "<|START_ACTION|>",
    .section_end = "<|END_ACTION|>",
    .separator = ",",
    .before_name = "\n    {\"tool_call_id\": \"" CALL_NUMBER "\", \"tool_name\": ",
    .arguments_key = "parameters",
    .listed = true,
};

const call_family family_apertus = {
    .name = "apertus",
    .style = CALL_JSON,
    .section = "<|tools_prefix|>",
    .section_end = "<|tools_suffix|>",
    .separator = ", ",
    .head = "{\"",
    .middle = "\": ",
    .tail = "}",
    .listed = true,
    .think = "<|inner_prefix|>",
    .think_end = "<|inner_suffix|>",
    .stops = {"<|tools_suffix|>"},
};

const call_family family_solar = {
    .name = "solar",
    .style = CALL_JSON,
    .section = "<|tool_calls|>",
    .open = "<|tool_call:begin|>",
    .close = "<|tool_call:end|>",
    .head = CALL_NUMBER "<|tool_call:name|>",
    .middle = "<|tool_call:args|>",
    .stops = {"<|calls|>", "<|flush|>"},
};

const call_family family_internlm = {
    .name = "internlm",
    .style = CALL_OBJECT,
    .open = "<|action_start|><|plugin|>\n",
    .close = "<|action_end|>",
};

const call_family family_gigachat = {
    .name = "gigachat3",
    .style = CALL_OBJECT,
    .open = "<|function_call|>",
    .one_call = true,
};
