/* The XML of Qwen3-Coder and Qwen 3.5, also used by Nemotron 3 and StepFun. Only the tool's schema types a value. */
#include "lib/chat/syntax/family.h"

#define FUNCTION                                                                                                       \
    .style = CALL_PARAMETERS, .separator = "\n", .head = "<function=", .middle = ">\n", .tail = "</function>",         \
    .head_opens = true, .key = "<parameter="

const call_family family_qwen = {
    .name = "qwen_xml",
    FUNCTION,
    .open = "<tool_call>\n",
    .close = "\n</tool_call>",
    .before_text = ">\n",
    .before_value = ">\n",
    .after_value = "\n</parameter>\n",
};

const call_family family_seed = {
    .name = "seed_oss",
    FUNCTION,
    .open = "<seed:tool_call>\n",
    .close = "\n</seed:tool_call>",
    .before_text = ">",
    .before_value = ">",
    .after_value = "</parameter>\n",
};
