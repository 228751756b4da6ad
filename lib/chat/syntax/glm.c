/* GLM's XML. Up to 4.6 each tag has a line of its own. The model ends a turn by opening the next one. */
#include "lib/chat/syntax/family.h"

#define TOOL_CALL                                                                                                      \
    .style = CALL_PARAMETERS, .open = "<tool_call>", .close = "</tool_call>", .key = "<arg_key>",                      \
    .stops = {"<|observation|>", "<|user|>"}

const call_family family_glm45 = {
    .name = "glm45",
    TOOL_CALL,
    .separator = "\n",
    .middle = "\n",
    .before_text = "</arg_key>\n<arg_value>",
    .before_value = "</arg_key>\n<arg_value>",
    .after_value = "</arg_value>\n",
};

const call_family family_glm47 = {
    .name = "glm47",
    TOOL_CALL,
    .before_text = "</arg_key><arg_value>",
    .before_value = "</arg_key><arg_value>",
    .after_value = "</arg_value>",
};
