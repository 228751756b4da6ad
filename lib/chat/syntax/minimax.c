/* MiniMax's lines of JSON in M1, and its XML from M2 on, where only the tool's schema types a value. */
#include "lib/chat/syntax/family.h"

const call_family family_minimax_m1 = {
    .name = "minimax_m1",
    .style = CALL_OBJECT,
    .section = "<tool_calls>\n",
    .section_end = "\n</tool_calls>",
    .separator = "\n",
};

const call_family family_minimax_m2 = {
    .name = "minimax_m2",
    .style = CALL_PARAMETERS,
    .section = "<minimax:tool_call>\n",
    .section_end = "\n</minimax:tool_call>",
    .separator = "\n",
    .head = "<invoke name=\"",
    .middle = "\">\n",
    .tail = "</invoke>",
    .head_opens = true,
    .key = "<parameter name=\"",
    .before_text = "\">",
    .before_value = "\">",
    .after_value = "</parameter>\n",
};
