/* Nous Research's syntax, which Qwen 2.5 and 3, Granite 4 and many others took over. */
#include "lib/chat/syntax/family.h"

const call_family family_hermes = {
    .name = "hermes",
    .style = CALL_OBJECT,
    .open = "<tool_call>\n",
    .close = "\n</tool_call>",
    .separator = "\n",
};
